# prometheus --config.file=monitoring/prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: haizen  # HaizenDown goes by this name.
    # For `haizen torchserve`, the port is 8082, with `metrics_path: /metrics/haizen`.
    static_configs:
      - targets: ["127.0.0.1:8080"]
