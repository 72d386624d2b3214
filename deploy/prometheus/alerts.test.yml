# promtool test rules alerts.test.yml
rule_files: [alerts.yml]

tests:
  - name: a node that dies is a warning, and the last one is an outage
    interval: 1m
    input_series:
      - { series: 'up{job="broker", instance="a"}', values: "1 0x20" }
      - { series: 'up{job="broker", instance="b"}', values: "1x10 0x10" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="BrokerNodeDown"}', value: 1 }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="BrokerNodeDown"}', value: 2 }
          - { labels: '{alertname="BrokerUnavailable"}', value: 1 }

  - name: an old loss that moves with its queue's leader is no news, but a new one is
    interval: 1m
    input_series:
      - { series: 'broker_queue_messages_lost{job="broker", instance="a"}', values: "7x30 0x40" }
      - { series: 'broker_queue_messages_lost{job="broker", instance="b"}', values: "0x32 7x27 9x10" }
    alert_rule_test:
      - { alertname: BrokerMessagesLost, eval_time: 47m, exp_alerts: [] }
      - alertname: BrokerMessagesLost
        eval_time: 65m
        exp_alerts:
          - exp_labels: { job: broker, severity: critical }
            exp_annotations: { summary: A promotion or a repair has given up messages }

  - name: queues that only a node cut off from the rest cannot see are not down
    interval: 1m
    input_series:
      - { series: 'broker_ready{job="broker", instance="a"}', values: "1x10" }
      - { series: 'broker_ready{job="broker", instance="b"}', values: "0x10" }
      - { series: 'broker_cluster_queues_down{job="broker", instance="a"}', values: "0x10" }
      - { series: 'broker_cluster_queues_down{job="broker", instance="b"}', values: "4x10" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - { labels: '{alertname="BrokerNodeNotReady"}', value: 1 }
