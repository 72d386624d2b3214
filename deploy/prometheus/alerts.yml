# Over the metrics of /metrics. The thresholds are starting points: fit them to your traffic.
groups:
  - name: broker-availability
    rules:
      - alert: BrokerNodeDown
        expr: up{job="broker"} == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"
      - alert: BrokerUnavailable
        expr: max by (job) (broker_ready) == 0 or max by (job) (up{job="broker"}) == 0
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
        expr: max by (job) (broker_cluster_nodes - broker_cluster_nodes_reachable) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "A node has {{ $value }} of its peers out of reach"
      - alert: BrokerQueuesDown
        expr: max by (job) (broker_cluster_queues_down and broker_ready == 1) > 0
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
        expr: sum by (job) (broker_queue_degraded) > 0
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
        expr: >-
          sum by (job) (broker_queue_messages_lost)
          > max_over_time(sum by (job) (broker_queue_messages_lost)[1h:1m] offset 15m)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A promotion or a repair has given up messages"

  - name: broker-resources
    rules:
      - alert: BrokerMemoryAlarm
        expr: rabbitmq_alarms_memory_used_watermark == 1
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is low on memory, so publishers on every node are held"
      - alert: BrokerDiskAlarm
        expr: rabbitmq_alarms_free_disk_space_watermark == 1
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is low on disk, so publishers on every node are held"
      - alert: BrokerDiskFilling
        expr: >-
          predict_linear(rabbitmq_disk_space_available_bytes[1h], 4 * 3600)
          < rabbitmq_disk_space_available_limit_bytes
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

  - name: broker-traffic
    rules:
      - alert: BrokerPublishesRefused
        expr: sum by (job) (rate(broker_messages_unconfirmed_total[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Publishes are being refused, or are ending as unknown"
      - alert: BrokerMessagesUnroutable
        expr: sum by (job) (rate(rabbitmq_global_messages_unroutable_dropped_total[2m])) > 0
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
