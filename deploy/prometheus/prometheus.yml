# Scrape each node by its own address, not through a load balancer: a node reports only on itself
# and the queues that it leads.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: broker
    static_configs:
      - targets: ["node1:15672", "node2:15672", "node3:15672"]
