apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - access.yaml
  - scheduler.yaml
# Its name gains a hash, so a change of the settings restarts the replicas.
# Were it named like the lease, the hash would also be put into the role's `resourceNames`.
configMapGenerator:
  - name: ohm-settings
    namespace: ohm-system
    files: [ohm.toml]
images:
  - name: ohm
    newName: ohm # Where you pushed the image.
    newTag: 0.1.0
