# Over the metrics of /metrics. The thresholds are starting points: fit them to your traffic.
#
# No rule needs a certain job name. Under Kubernetes one job may hold several clusters and other
# programs, so clusters are told apart by their own id, `rabbitmq_cluster`. The labels `cluster`,
# `namespace` and `pod` are kept where Prometheus adds them.
groups:
  - name: broker-availability
    rules:
      # The nodes that answer, each with its cluster's id if it has one yet.
      - record: broker:node
        expr: >-
          group by (job, cluster, namespace, pod, instance, rabbitmq_cluster) (
            rabbitmq_identity_info and on (job, cluster, namespace, pod, instance) broker_ready
          )
          or on (job, cluster, namespace, pod, instance)
          group by (job, cluster, namespace, pod, instance) (broker_ready)
      # Those that should answer. A dead node exports nothing and a deleted pod is not even a target,
      # so nodes are remembered for a day. One that has never answered is known only by its labels.
      - record: broker:node:expected
        expr: >-
          broker:node
          or on (job, cluster, namespace, pod, instance) max_over_time(broker:node[1d])
          or on (job, cluster, namespace, pod, instance)
          group by (job, cluster, namespace, pod, instance) (
            up{job="broker"} or up{app_kubernetes_io_name="mini-broker"}
          )
      - record: broker:ready:max
        expr: >-
          max by (job, cluster, namespace, rabbitmq_cluster) (
            (broker_ready)
            * on (job, cluster, namespace, pod, instance) group_left (rabbitmq_cluster) broker:node
          )
      - record: broker:unreachable:max
        expr: >-
          max by (job, cluster, namespace, rabbitmq_cluster) (
            (broker_cluster_nodes - broker_cluster_nodes_reachable)
            * on (job, cluster, namespace, pod, instance) group_left (rabbitmq_cluster) broker:node
          )
      - record: broker:queues_down:max
        expr: >-
          max by (job, cluster, namespace, rabbitmq_cluster) (
            (broker_cluster_queues_down and broker_ready == 1)
            * on (job, cluster, namespace, pod, instance) group_left (rabbitmq_cluster) broker:node
          )
      - record: broker:queues_degraded:sum
        expr: >-
          sum by (job, cluster, namespace, rabbitmq_cluster) (
            (broker_queue_degraded)
            * on (job, cluster, namespace, pod, instance) group_left (rabbitmq_cluster) broker:node
          )
      - record: broker:messages_lost:sum
        expr: >-
          sum by (job, cluster, namespace, rabbitmq_cluster) (
            (broker_queue_messages_lost)
            * on (job, cluster, namespace, pod, instance) group_left (rabbitmq_cluster) broker:node
          )
      - record: broker:unconfirmed:rate2m
        expr: >-
          sum by (job, cluster, namespace, rabbitmq_cluster) (
            (rate(broker_messages_unconfirmed_total[2m]))
            * on (job, cluster, namespace, pod, instance) group_left (rabbitmq_cluster) broker:node
          )
      - record: broker:unroutable:rate2m
        expr: >-
          sum by (job, cluster, namespace, rabbitmq_cluster) (
            (rate(rabbitmq_global_messages_unroutable_dropped_total[2m]))
            * on (job, cluster, namespace, pod, instance) group_left (rabbitmq_cluster) broker:node
          )

      - alert: BrokerNodeDown
        expr: up == 0 and on (job, cluster, namespace, pod, instance) broker:node:expected
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"
      # Nodes with no id count as a cluster only where there is no other, since they may be joining.
      - alert: BrokerUnavailable
        expr: >-
          group by (job, cluster, namespace, rabbitmq_cluster) (
            broker:node:expected{rabbitmq_cluster!=""}
          )
          unless on (rabbitmq_cluster) broker:ready:max == 1
          or
          group by (job, cluster, namespace) (broker:node:expected{rabbitmq_cluster=""})
          unless on (job, cluster, namespace) (
            broker:ready:max == 1 or broker:node:expected{rabbitmq_cluster!=""}
          )
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "No node can serve clients; `broker status` says what they wait for"
      - alert: BrokerNodeNotReady
        expr: broker_ready == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is running but cannot serve clients"
      - alert: BrokerPeerUnreachable
        expr: broker:unreachable:max > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "A node has {{ $value }} of its peers out of reach"
      - alert: BrokerQueuesDown
        expr: broker:queues_down:max > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Queues with no leader: {{ $value }}. `broker queue show` gives the reason"
      - alert: BrokerLeadersFlapping
        expr: changes(broker_leader_takeovers_total[10m]) > 5
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps taking over queues; look for pauses or a poor network"

  - name: broker-safety
    rules:
      - alert: BrokerQueuesDegraded
        expr: broker:queues_degraded:sum > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Queues with a replica that is offline or unsynchronised: {{ $value }}"
      - alert: BrokerReplicaLagging
        expr: broker_queue_replica_lag_entries > 1000
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A replica of a queue led by {{ $labels.instance }} is {{ $value }} entries behind"
      - alert: BrokerReplicaFenced
        expr: broker_replicas_fenced > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has stopped a replica after a disk fault; its log names the file"
      # Against the earlier peak, since a queue's count drops out of the sum while it fails over.
      - alert: BrokerMessagesLost
        expr: broker:messages_lost:sum > max_over_time(broker:messages_lost:sum[1h] offset 15m)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A promotion or a repair has given up messages"

  # `and broker_ready` leaves out a RabbitMQ that the same Prometheus scrapes, whose names are alike.
  - name: broker-resources
    rules:
      - alert: BrokerMemoryAlarm
        expr: rabbitmq_alarms_memory_used_watermark == 1 and broker_ready
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is low on memory, so publishers on every node are held"
      - alert: BrokerDiskAlarm
        expr: rabbitmq_alarms_free_disk_space_watermark == 1 and broker_ready
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is low on disk, so publishers on every node are held"
      - alert: BrokerDiskFilling
        expr: >-
          predict_linear(rabbitmq_disk_space_available_bytes[1h], 4 * 3600)
          < rabbitmq_disk_space_available_limit_bytes and broker_ready
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "At this rate {{ $labels.instance }} raises its disk alarm within four hours"
      - alert: BrokerSlowDisk
        expr: histogram_quantile(0.99, rate(broker_fsync_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One fsync in a hundred on {{ $labels.instance }} takes over 100 ms"
      - alert: BrokerSlowCommits
        expr: histogram_quantile(0.99, rate(broker_commit_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "One commit in a hundred on {{ $labels.instance }} takes over 500 ms"
      - alert: BrokerEventLoopLagging
        expr: histogram_quantile(0.99, rate(broker_event_loop_lag_seconds_bucket[5m])) > 0.25
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is short of CPU, and its peers may take it for dead"

  - name: broker-certificates
    rules:
      - alert: BrokerCertificateExpiring
        expr: broker_tls_expiry_timestamp_seconds - time() < 14 * 86400
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.file }} of {{ $labels.instance }} has under two weeks left"
      - alert: BrokerCertificateExpiryImminent
        expr: broker_tls_expiry_timestamp_seconds - time() < 2 * 86400
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.file }} of {{ $labels.instance }} has under two days left"
      - alert: BrokerCertificateRefused
        expr: broker_tls_reload_refused == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refuses its new TLS files, and its log says why"

  - name: broker-traffic
    rules:
      - alert: BrokerPublishesRefused
        expr: broker:unconfirmed:rate2m > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Publishes are being refused, or are ending as unknown"
      - alert: BrokerMessagesUnroutable
        expr: broker:unroutable:rate2m > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Messages that match no binding are being dropped"
      - alert: BrokerMessagesWaiting
        expr: broker_queue_oldest_message_age_seconds > 3600
        for: 10m
        labels: { severity: info }
        annotations:
          summary: "A queue led by {{ $labels.instance }} holds a message that is over an hour old"
