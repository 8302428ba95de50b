# Leave this file out if Grafana already has your Prometheus: each dashboard lets you pick the source.
apiVersion: 1
datasources:
  - name: Prometheus for ohm
    uid: ohm-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      timeInterval: 15s
