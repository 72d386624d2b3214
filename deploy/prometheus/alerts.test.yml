# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
group_eval_order:
  [broker-availability, broker-safety, broker-resources, broker-certificates, broker-traffic]

tests:
  - name: a node that dies is a warning, and the last one is an outage
    interval: 1m
    input_series:
      - { series: 'up{job="broker", instance="a"}', values: "1 0x20" }
      - { series: 'up{job="broker", instance="b"}', values: "1x10 0x10" }
      - { series: 'broker_ready{job="broker", instance="b"}', values: "1x10 stale" }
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
      - { series: 'broker_ready{job="broker", instance="a"}', values: "1x70" }
      - { series: 'broker_ready{job="broker", instance="b"}', values: "1x70" }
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

  - name: a cluster whose pods stop answering is out, beside a sound one and another program
    interval: 1m
    input_series:
      - series: 'broker_ready{job="kubernetes-pods", namespace="shop", instance="a"}'
        values: 1x5 stale
      - series: 'rabbitmq_identity_info{job="kubernetes-pods", namespace="shop", instance="a", rabbitmq_cluster="one"}'
        values: 1x5 stale
      - series: 'up{job="kubernetes-pods", namespace="shop", instance="a"}'
        values: 1x5 0x20
      - series: 'broker_ready{job="kubernetes-pods", namespace="shop", instance="b"}'
        values: 1x25
      - series: 'rabbitmq_identity_info{job="kubernetes-pods", namespace="shop", instance="b", rabbitmq_cluster="two"}'
        values: 1x25
      - series: 'up{job="kubernetes-pods", namespace="shop", instance="b"}'
        values: 1x25
      - series: 'up{job="kubernetes-pods", namespace="shop", instance="web"}'
        values: 0x25
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count by (alertname, rabbitmq_cluster) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - { labels: '{alertname="BrokerNodeDown"}', value: 1 }
          - { labels: '{alertname="BrokerUnavailable", rabbitmq_cluster="one"}', value: 1 }

  - name: a cluster whose pods are no longer targets is out, until new pods serve
    interval: 1m
    input_series:
      - series: 'broker_ready{job="kubernetes-pods", namespace="shop", instance="a"}'
        values: 1x5 stale
      - series: 'rabbitmq_identity_info{job="kubernetes-pods", namespace="shop", instance="a", rabbitmq_cluster="one"}'
        values: 1x5 stale
      - series: 'up{job="kubernetes-pods", namespace="shop", instance="a"}'
        values: 1x5 stale
      - series: 'broker_ready{job="kubernetes-pods", namespace="shop", instance="b"}'
        values: _x120 1x10
      - series: 'rabbitmq_identity_info{job="kubernetes-pods", namespace="shop", instance="b", rabbitmq_cluster="one"}'
        values: _x120 1x10
    promql_expr_test:
      - expr: count by (alertname, rabbitmq_cluster) (ALERTS{alertstate="firing"})
        eval_time: 8m
        exp_samples:
          - { labels: '{alertname="BrokerUnavailable", rabbitmq_cluster="one"}', value: 1 }
      - expr: count by (alertname, rabbitmq_cluster) (ALERTS{alertstate="firing"})
        eval_time: 115m
        exp_samples:
          - { labels: '{alertname="BrokerUnavailable", rabbitmq_cluster="one"}', value: 1 }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 125m
        exp_samples: []

  - name: pods that have never answered are out, whatever another namespace does
    interval: 1m
    input_series:
      - series: 'up{job="kubernetes-pods", namespace="shop", instance="a", app_kubernetes_io_name="mini-broker"}'
        values: 0x10
      - series: 'broker_ready{job="kubernetes-pods", namespace="lab", instance="b"}'
        values: 1x10
      - series: 'rabbitmq_identity_info{job="kubernetes-pods", namespace="lab", instance="b", rabbitmq_cluster="two"}'
        values: 1x10
    promql_expr_test:
      - expr: count by (alertname, namespace) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - { labels: '{alertname="BrokerNodeDown", namespace="shop"}', value: 1 }
          - { labels: '{alertname="BrokerUnavailable", namespace="shop"}', value: 1 }

  - name: nodes that answer but cannot serve are an outage, and one that waits to join is not
    interval: 1m
    input_series:
      - series: 'broker_ready{job="kubernetes-pods", namespace="shop", instance="a"}'
        values: 0x10
      - series: 'rabbitmq_identity_info{job="kubernetes-pods", namespace="shop", instance="a", rabbitmq_cluster="one"}'
        values: 1x10
      - series: 'broker_ready{job="kubernetes-pods", namespace="lab", instance="b"}'
        values: 1x10
      - series: 'rabbitmq_identity_info{job="kubernetes-pods", namespace="lab", instance="b", rabbitmq_cluster="two"}'
        values: 1x10
      - series: 'broker_ready{job="kubernetes-pods", namespace="lab", instance="c"}'
        values: 0x10
      - series: 'rabbitmq_identity_info{job="kubernetes-pods", namespace="lab", instance="c", rabbitmq_cluster=""}'
        values: 1x10
    promql_expr_test:
      - expr: count by (alertname, rabbitmq_cluster) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - { labels: '{alertname="BrokerUnavailable", rabbitmq_cluster="one"}', value: 1 }

  - name: a cluster that is founded anew on the same nodes is not missed
    interval: 1m
    input_series:
      - series: 'broker_ready{job="kubernetes-pods", namespace="shop", instance="a"}'
        values: 1x20
      - series: 'rabbitmq_identity_info{job="kubernetes-pods", namespace="shop", instance="a", rabbitmq_cluster="one"}'
        values: 1x5 stale
      - series: 'rabbitmq_identity_info{job="kubernetes-pods", namespace="shop", instance="a", rabbitmq_cluster="two"}'
        values: _x6 1x14
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: []

  - name: each alert about a whole cluster names the one that is in trouble
    interval: 1m
    input_series:
      - series: 'broker_ready{job="kubernetes-pods", namespace="shop", instance="a"}'
        values: 1x40
      - series: 'rabbitmq_identity_info{job="kubernetes-pods", namespace="shop", instance="a", rabbitmq_cluster="one"}'
        values: 1x40
      - series: 'broker_ready{job="kubernetes-pods", namespace="shop", instance="b"}'
        values: 1x40
      - series: 'rabbitmq_identity_info{job="kubernetes-pods", namespace="shop", instance="b", rabbitmq_cluster="two"}'
        values: 1x40
      - series: 'broker_cluster_nodes{job="kubernetes-pods", namespace="shop", instance="a"}'
        values: 3x40
      - series: 'broker_cluster_nodes{job="kubernetes-pods", namespace="shop", instance="b"}'
        values: 3x40
      - series: 'broker_cluster_nodes_reachable{job="kubernetes-pods", namespace="shop", instance="a"}'
        values: 3x20 2x19
      - series: 'broker_cluster_nodes_reachable{job="kubernetes-pods", namespace="shop", instance="b"}'
        values: 3x40
      - series: 'broker_cluster_queues_down{job="kubernetes-pods", namespace="shop", instance="a"}'
        values: 0x20 1x19
      - series: 'broker_cluster_queues_down{job="kubernetes-pods", namespace="shop", instance="b"}'
        values: 0x40
      - series: 'broker_queue_degraded{job="kubernetes-pods", namespace="shop", instance="a"}'
        values: 0x20 1x19
      - series: 'broker_queue_degraded{job="kubernetes-pods", namespace="shop", instance="b"}'
        values: 0x40
      - series: 'broker_queue_messages_lost{job="kubernetes-pods", namespace="shop", instance="a"}'
        values: 0x30 2x9
      - series: 'broker_queue_messages_lost{job="kubernetes-pods", namespace="shop", instance="b"}'
        values: 9x30 0x9
      - series: 'broker_messages_unconfirmed_total{job="kubernetes-pods", namespace="shop", instance="a"}'
        values: 0x20 1+1x19
      - series: 'broker_messages_unconfirmed_total{job="kubernetes-pods", namespace="shop", instance="b"}'
        values: 5x40
      - series: 'rabbitmq_global_messages_unroutable_dropped_total{job="kubernetes-pods", namespace="shop", instance="a"}'
        values: 0x20 1+1x19
      - series: 'rabbitmq_global_messages_unroutable_dropped_total{job="kubernetes-pods", namespace="shop", instance="b"}'
        values: 5x40
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: count by (alertname, rabbitmq_cluster) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - { labels: '{alertname="BrokerPeerUnreachable", rabbitmq_cluster="one"}', value: 1 }
          - { labels: '{alertname="BrokerQueuesDown", rabbitmq_cluster="one"}', value: 1 }
          - { labels: '{alertname="BrokerQueuesDegraded", rabbitmq_cluster="one"}', value: 1 }
          - { labels: '{alertname="BrokerMessagesLost", rabbitmq_cluster="one"}', value: 1 }
          - { labels: '{alertname="BrokerPublishesRefused", rabbitmq_cluster="one"}', value: 1 }
          - { labels: '{alertname="BrokerMessagesUnroutable", rabbitmq_cluster="one"}', value: 1 }

  - name: each figure of a node alerts only beyond its threshold
    interval: 1m
    input_series:
      - series: 'broker_ready{job="broker", instance="a"}'
        values: 1x60
      - series: 'broker_leader_takeovers_total{job="broker", instance="a"}'
        values: 0x20 1+1x39
      - series: 'broker_queue_replica_lag_entries{job="broker", instance="a"}'
        values: 1000x20 1001x39
      - series: 'broker_replicas_fenced{job="broker", instance="a"}'
        values: 0x20 1x39
      - series: 'rabbitmq_alarms_memory_used_watermark{job="broker", instance="a"}'
        values: 0x20 1x39
      - series: 'rabbitmq_alarms_free_disk_space_watermark{job="broker", instance="a"}'
        values: 0x20 1x39
      - series: 'broker_queue_oldest_message_age_seconds{job="broker", instance="a"}'
        values: 3600x20 3601x39
      - series: 'broker_tls_reload_refused{job="broker", instance="a"}'
        values: 0x20 1x39
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="BrokerLeadersFlapping"}', value: 1 }
          - { labels: '{alertname="BrokerReplicaLagging"}', value: 1 }
          - { labels: '{alertname="BrokerReplicaFenced"}', value: 1 }
          - { labels: '{alertname="BrokerMemoryAlarm"}', value: 1 }
          - { labels: '{alertname="BrokerDiskAlarm"}', value: 1 }
          - { labels: '{alertname="BrokerMessagesWaiting"}', value: 1 }
          - { labels: '{alertname="BrokerCertificateRefused"}', value: 1 }

  - name: latencies alert once over one in a hundred is slow
    interval: 1m
    input_series:
      - series: 'broker_fsync_seconds_bucket{job="broker", instance="a", le="0.1"}'
        values: 0+100x20 2090+90x19
      - series: 'broker_fsync_seconds_bucket{job="broker", instance="a", le="0.25"}'
        values: 0+100x40
      - series: 'broker_fsync_seconds_bucket{job="broker", instance="a", le="+Inf"}'
        values: 0+100x40
      - series: 'broker_commit_seconds_bucket{job="broker", instance="a", le="0.5"}'
        values: 0+100x20 2090+90x19
      - series: 'broker_commit_seconds_bucket{job="broker", instance="a", le="1.0"}'
        values: 0+100x40
      - series: 'broker_commit_seconds_bucket{job="broker", instance="a", le="+Inf"}'
        values: 0+100x40
      - series: 'broker_event_loop_lag_seconds_bucket{job="broker", instance="a", le="0.25"}'
        values: 0+100x20 2090+90x19
      - series: 'broker_event_loop_lag_seconds_bucket{job="broker", instance="a", le="0.5"}'
        values: 0+100x40
      - series: 'broker_event_loop_lag_seconds_bucket{job="broker", instance="a", le="+Inf"}'
        values: 0+100x40
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 38m
        exp_samples:
          - { labels: '{alertname="BrokerSlowDisk"}', value: 1 }
          - { labels: '{alertname="BrokerSlowCommits"}', value: 1 }
          - { labels: '{alertname="BrokerEventLoopLagging"}', value: 1 }

  - name: a disk that fills fast alerts, but not a slow one or anything of RabbitMQ's
    interval: 1m
    input_series:
      - series: 'rabbitmq_disk_space_available_bytes{job="broker", instance="a"}'
        values: 10000-50x60
      - series: 'rabbitmq_disk_space_available_limit_bytes{job="broker", instance="a"}'
        values: 1000x60
      - series: 'broker_ready{job="broker", instance="a"}'
        values: 1x60
      - series: 'rabbitmq_disk_space_available_bytes{job="broker", instance="b"}'
        values: 10000-5x60
      - series: 'rabbitmq_disk_space_available_limit_bytes{job="broker", instance="b"}'
        values: 1000x60
      - series: 'broker_ready{job="broker", instance="b"}'
        values: 1x60
      - series: 'rabbitmq_disk_space_available_bytes{job="rabbitmq", instance="r"}'
        values: 10000-50x60
      - series: 'rabbitmq_disk_space_available_limit_bytes{job="rabbitmq", instance="r"}'
        values: 1000x60
      - series: 'rabbitmq_alarms_memory_used_watermark{job="rabbitmq", instance="r"}'
        values: 1x60
      - series: 'rabbitmq_alarms_free_disk_space_watermark{job="rabbitmq", instance="r"}'
        values: 1x60
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="BrokerDiskFilling", instance="a"}', value: 1 }

  - name: a certificate warns at two weeks and is critical at two days, until it is renewed
    interval: 1m
    input_series:
      - series: 'broker_tls_expiry_timestamp_seconds{job="broker", instance="a", file="tls_ca"}'
        values: 1210800x50 9999999x10
      - series: 'broker_tls_expiry_timestamp_seconds{job="broker", instance="a", file="tls_cert"}'
        values: 175200x50 9999999x10
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="BrokerCertificateExpiring"}', value: 1 }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - { labels: '{alertname="BrokerCertificateExpiring"}', value: 2 }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 45m
        exp_samples:
          - { labels: '{alertname="BrokerCertificateExpiring"}', value: 2 }
          - { labels: '{alertname="BrokerCertificateExpiryImminent"}', value: 1 }
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 55m
        exp_samples: []
