apiVersion: 1
providers:
  - name: ohm
    folder: ohm
    type: file
    options:
      path: /etc/grafana/dashboards/ohm
