global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - ohm-alerts.yml

scrape_configs:
  # A job for each cell. The alert for a server that is down needs its name to start with "ohm".
  - job_name: ohm
    static_configs:
      - targets: ["127.0.0.1:7460"]
