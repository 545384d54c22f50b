# Alerts for one cluster, scraped by jobs whose names start with "newsreel".
# docs/reference/metrics.md says what to do about each.
groups:
  - name: newsreel-brokers
    rules:
      - alert: NewsreelDown
        expr: up{job=~"newsreel.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: NewsreelNoBrokers
        expr: absent(newsreel_broker_info)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No broker can be scraped.

      - alert: NewsreelEtcdUnreachable
        expr: newsreel_keyspace_reachable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach etcd, so its journals cannot fail over."

      # A broker with no etcd is alone by design.
      - alert: NewsreelUnderReplicated
        expr: >-
          max(
            (gazette_allocator_desired_replication_slots - newsreel_allocator_assigned_slots)
            and on (job, instance) newsreel_broker_info{keyspace="etcd"}
          ) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} replicas of journals have no broker."

      - alert: NewsreelBrokerSick
        expr: max by (broker) (newsreel_broker_sick) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Broker {{ $labels.broker }} has a bad disk, or is cut off from its peers."

      - alert: NewsreelAppendsRefused
        expr: newsreel_stalled_journals > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} journals at {{ $labels.instance }} take no appends."

      - alert: NewsreelReplicationStalled
        expr: newsreel_commit_wait_seconds > 15
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Appends at {{ $labels.instance }} wait for a replica that does not answer."

      - alert: NewsreelTransactionsUnfinished
        expr: newsreel_transaction_wait_seconds > 60
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A transaction committed at {{ $labels.instance }} shows in only some journals."

      - alert: NewsreelCoordinatorFailing
        expr: newsreel_failing_journals{reason="coordinator"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use {{ $value }} logs of transactions or groups."

      - alert: NewsreelUploadsFailing
        expr: newsreel_failing_journals{reason="upload"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot store {{ $value }} journals."

      # An open fragment alone may take half of the limit.
      - alert: NewsreelBacklogNearLimit
        expr: newsreel_unstored_ratio > 0.8
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A journal at {{ $labels.instance }} is about to refuse appends until its store catches up."

      - alert: NewsreelStoreErrors
        expr: >-
          sum by (store) (rate(gazette_store_operation_total{job=~"newsreel.*", status="error"}[5m]))
          / sum by (store) (rate(gazette_store_operation_total{job=~"newsreel.*"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over a tenth of the operations on {{ $labels.store }} fail."

      - alert: NewsreelBytesLost
        expr: max(newsreel_lost_ranges) > min(min_over_time(newsreel_lost_ranges[1h]))
        labels: {severity: critical}
        annotations:
          summary: A range of a journal was given up as lost within the last hour.

      - alert: NewsreelDiskFilling
        expr: newsreel_disk_free_bytes / newsreel_disk_size_bytes < 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Less than a tenth of the disk of {{ $labels.instance }} is free."

      - alert: NewsreelSaturated
        expr: rate(newsreel_event_loop_cpu_seconds_total[5m]) > 0.85
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has used up its one core."

      - alert: NewsreelConnectionsRefused
        expr: increase(newsreel_connections_refused_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} turns callers away, as it has too many connections."

  # Whichever broker is oldest reports these, so `instance` is aggregated away.
  - name: newsreel-lag
    rules:
      # Without it, the other rules of this group would fall silent just when things are worst.
      - alert: NewsreelLagUnknown
        expr: max(newsreel_lag_known) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The lag of shards, groups and pipelines cannot be measured.

      - alert: NewsreelShardsStopped
        expr: sum by (application) (newsreel_shards{state=~"failed|unassigned|recovering"}) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} shards of {{ $labels.application }} are not running."

      - alert: NewsreelShardFallingBehind
        expr: >-
          max by (application, shard) (newsreel_shard_lag_bytes) > 64 * 2^20
          and max by (application, shard) (deriv(newsreel_shard_lag_bytes[10m])) >= 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.application }} is far behind, and not catching up."

      # With no member at work, the oldest record ages by a second a second.
      - alert: NewsreelGroupFallingBehind
        expr: >-
          max by (group) (newsreel_group_lag_seconds) > 3600
          and max by (group) (deriv(newsreel_group_lag_seconds[10m])) >= 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Group {{ $labels.group }} is over an hour behind, and not catching up."

      - alert: NewsreelPipelineFailed
        expr: max by (table) (newsreel_pipeline_failed) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The last run of table {{ $labels.table }} ended with an error."

      - alert: NewsreelPipelineStale
        expr: >-
          max by (table) (newsreel_pipeline_lag_bytes) > 0
          and time() - max by (table) (newsreel_pipeline_commit_timestamp_seconds) > 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Table {{ $labels.table }} has input waiting, and no batch for an hour."

      - alert: NewsreelPipelineSilent
        expr: max by (table) (newsreel_pipeline_silent) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The run of table {{ $labels.table }} was killed, or cannot reach the brokers."

      - alert: NewsreelPipelineLeavingRowsOut
        expr: >-
          (
            max by (table) (newsreel_pipeline_late_rows_total)
            + max by (table) (newsreel_pipeline_future_rows_total)
            + max by (table) (newsreel_pipeline_bad_rows_total)
          ) - (
            max by (table) (newsreel_pipeline_late_rows_total offset 15m)
            + max by (table) (newsreel_pipeline_future_rows_total offset 15m)
            + max by (table) (newsreel_pipeline_bad_rows_total offset 15m)
          ) > 0.01 * (
            max by (table) (newsreel_pipeline_rows_in_total)
            - max by (table) (newsreel_pipeline_rows_in_total offset 15m) > 0
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the input of table {{ $labels.table }} is late, far in the future or bad."
