apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - access.yaml
  - scheduler.yaml
# Its name carries a hash, so a change of the settings restarts the replicas.
configMapGenerator:
  - name: ohm
    namespace: ohm-system
    files: [ohm.toml]
images:
  - name: ohm
    newName: ohm # Where you pushed the image.
    newTag: 0.1.0
