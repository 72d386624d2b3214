# prometheus.yml for nodes that use TLS. Their certificates must name these targets.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: broker
    scheme: https
    tls_config:
      ca_file: ca.crt # Beside this file.
    static_configs:
      - targets: ["node1:15672", "node2:15672", "node3:15672"]
