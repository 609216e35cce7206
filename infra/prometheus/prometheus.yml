global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

# ClickloomDown watches every job whose name starts with "clickloom".
scrape_configs:
  - job_name: clickloom-worker
    static_configs:
      - targets: ["worker:9464"]
  - job_name: clickloom-trainer
    static_configs:
      - targets: ["trainer:9464"]
