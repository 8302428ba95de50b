# A leader and a standby. The cluster's default scheduler places them.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ohm
  namespace: ohm-system
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: ohm}
  template:
    metadata:
      labels: {app.kubernetes.io/name: ohm}
    spec:
      serviceAccountName: ohm
      priorityClassName: system-cluster-critical
      # Links would set variables such as OHM_PORT for a Service named ohm.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: ohm}
      containers:
        - name: ohm
          image: ohm
          args: [serve, --kubernetes, --config, /etc/ohm/ohm.toml, --probes, "0.0.0.0:7461"]
          env:
            - {name: OHM_DIR, value: /var/lib/ohm/state}
            - {name: TMPDIR, value: /var/lib/ohm}
          ports:
            - {name: metrics, containerPort: 7461}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 200m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/ohm, readOnly: true}
            - {name: scratch, mountPath: /var/lib/ohm}
      volumes:
        - {name: settings, configMap: {name: ohm-settings}}
        - {name: scratch, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ohm
  namespace: ohm-system
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: ohm}
