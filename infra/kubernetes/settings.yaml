apiVersion: v1
kind: ConfigMap
metadata:
  name: clickloom
data:
  # Credentials go in a Secret named clickloom, as CLICKLOOM_KAFKA__CLIENT__SASL_PASSWORD.
  clickloom.toml: |
    [kafka]
    bootstrap_servers = "kafka:9092"
    impressions_topic = "impressions"
    clicks_topic = "clicks"
