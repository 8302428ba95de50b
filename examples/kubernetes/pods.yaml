# For `ohm serve --kubernetes`: a job whose pods keep apart where they can, and a pod that fits nowhere.
apiVersion: batch/v1
kind: Job
metadata:
  name: naps
spec:
  completions: 4
  parallelism: 4
  template:
    metadata:
      labels: {app: naps}
    spec:
      schedulerName: ohm
      restartPolicy: Never
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: naps}
      containers:
        - name: nap
          image: busybox
          command: [sleep, "30"]
          resources:
            requests: {cpu: 100m, memory: 16Mi}
---
apiVersion: v1
kind: Pod
metadata:
  name: huge
spec:
  schedulerName: ohm
  containers:
    - name: nap
      image: busybox
      command: [sleep, "30"]
      resources:
        requests: {cpu: "5000"}
