# promtool test rules deploy/prometheus/alerts_test.yaml
# Each case has a series that must alert beside one that must not.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a restart is no outage
    interval: 1m
    input_series:
      - {series: 'up{job="newsreel", instance="dead"}', values: 1 0x5}
      - {series: 'up{job="newsreel", instance="restarted"}', values: 1 1 1 0 0 1}
      - {series: 'up{job="other", instance="dead"}', values: 0x5}
      - {series: 'newsreel_broker_info{instance="dead"}', values: 1 stale}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="NewsreelDown", instance="dead"}', value: 1}
          - {labels: '{alertname="NewsreelNoBrokers"}', value: 1}

  - name: a sole broker, and a consumer, lack no replicas of journals
    interval: 1m
    input_series:
      - {series: 'newsreel_broker_info{instance="sole", keyspace="sqlite"}', values: 1x15}
      - {series: 'gazette_allocator_desired_replication_slots{instance="sole"}', values: 30x15}
      - {series: 'newsreel_allocator_assigned_slots{instance="sole"}', values: 10x15}
      - {series: 'gazette_allocator_desired_replication_slots{instance="consumer"}', values: 16x15}
      - {series: 'newsreel_allocator_assigned_slots{instance="consumer"}', values: 8x15}
      - {series: 'newsreel_broker_info{instance="a", keyspace="etcd"}', values: 1x15}
      - {series: 'gazette_allocator_desired_replication_slots{instance="a"}', values: 9x15}
      - {series: 'newsreel_allocator_assigned_slots{instance="a"}', values: 9 6x14}
    alert_rule_test:
      - {alertname: NewsreelUnderReplicated, eval_time: 9m}
      - alertname: NewsreelUnderReplicated
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: 3 replicas of journals have no broker.}

  - name: a broker that is sick for a moment is no alarm
    interval: 1m
    input_series:
      - {series: 'newsreel_broker_sick{instance="a", broker="full"}', values: 1x5}
      - {series: 'newsreel_broker_sick{instance="b", broker="full"}', values: 1x5}
      - {series: 'newsreel_broker_sick{instance="a", broker="healed"}', values: 0 0 0 1 0 0}
    alert_rule_test:
      - alertname: NewsreelBrokerSick
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, broker: full}
            exp_annotations: {summary: "Broker full has a bad disk, or is cut off from its peers."}

  - name: only the sick broker alerts
    interval: 1m
    input_series:
      - {series: 'newsreel_broker_info{instance="well"}', values: 1x25}
      - {series: 'newsreel_keyspace_reachable{instance="well"}', values: 1x24 0}
      - {series: 'newsreel_keyspace_reachable{instance="sick"}', values: 0x25}
      - {series: 'newsreel_stalled_journals{instance="well"}', values: 0x24 9}
      - {series: 'newsreel_stalled_journals{instance="sick"}', values: 1x25}
      - {series: 'newsreel_failing_journals{instance="well", reason="upload"}', values: 0x22 1x2}
      - {series: 'newsreel_failing_journals{instance="sick", reason="upload"}', values: 1x25}
      - {series: 'newsreel_commit_wait_seconds{instance="well"}', values: 3x25}
      - {series: 'newsreel_commit_wait_seconds{instance="sick"}', values: 0+60x25}
      - {series: 'newsreel_transaction_wait_seconds{instance="well"}', values: 9x25}
      - {series: 'newsreel_transaction_wait_seconds{instance="sick"}', values: 0+60x25}
      - {series: 'newsreel_failing_journals{instance="well", reason="coordinator"}', values: 0x24 1}
      - {series: 'newsreel_failing_journals{instance="sick", reason="coordinator"}', values: 1x25}
      - {series: 'newsreel_unstored_ratio{instance="well"}', values: 0.55x25}
      - {series: 'newsreel_unstored_ratio{instance="sick"}', values: 0.9x25}
      - {series: 'newsreel_disk_free_bytes{instance="well"}', values: 11x25}
      - {series: 'newsreel_disk_size_bytes{instance="well"}', values: 100x25}
      - {series: 'newsreel_disk_free_bytes{instance="sick"}', values: 9x25}
      - {series: 'newsreel_disk_size_bytes{instance="sick"}', values: 100x25}
      - {series: 'newsreel_event_loop_cpu_seconds_total{instance="well"}', values: 0+40x25}
      - {series: 'newsreel_event_loop_cpu_seconds_total{instance="sick"}', values: 0+58x25}
      - {series: 'newsreel_connections_refused_total{instance="well"}', values: 0 7x24}
      - {series: 'newsreel_connections_refused_total{instance="sick"}', values: 0+1x25}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="NewsreelEtcdUnreachable", instance="sick"}', value: 1}
          - {labels: '{alertname="NewsreelAppendsRefused", instance="sick"}', value: 1}
          - {labels: '{alertname="NewsreelUploadsFailing", instance="sick"}', value: 1}
          - {labels: '{alertname="NewsreelReplicationStalled", instance="sick"}', value: 1}
          - {labels: '{alertname="NewsreelTransactionsUnfinished", instance="sick"}', value: 1}
          - {labels: '{alertname="NewsreelCoordinatorFailing", instance="sick"}', value: 1}
          - {labels: '{alertname="NewsreelBacklogNearLimit", instance="sick"}', value: 1}
          - {labels: '{alertname="NewsreelDiskFilling", instance="sick"}', value: 1}
          - {labels: '{alertname="NewsreelSaturated", instance="sick"}', value: 1}
          - {labels: '{alertname="NewsreelConnectionsRefused", instance="sick"}', value: 1}

  - name: a few errors of a store are routine
    interval: 1m
    input_series:
      - {series: 'gazette_store_operation_total{job="newsreel", store="well", status="success"}', values: 0+99x20}
      - {series: 'gazette_store_operation_total{job="newsreel", store="well", status="error"}', values: 0+1x20}
      - {series: 'gazette_store_operation_total{job="newsreel", store="sick", status="success"}', values: 0+5x20}
      - {series: 'gazette_store_operation_total{job="newsreel", store="sick", status="error"}', values: 0+5x20}
    alert_rule_test:
      - alertname: NewsreelStoreErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, store: sick}
            exp_annotations: {summary: Over a tenth of the operations on sick fail.}

  - name: a loss alerts for an hour, and an old one does not
    interval: 1m
    input_series:
      - {series: 'newsreel_lost_ranges{instance="a"}', values: 2x10 3x80}
      - {series: 'newsreel_lost_ranges{instance="new"}', values: _x5 2x5 3x80}
    alert_rule_test:
      - {alertname: NewsreelBytesLost, eval_time: 9m}
      - alertname: NewsreelBytesLost
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: A range of a journal was given up as lost within the last hour.}
      - {alertname: NewsreelBytesLost, eval_time: 80m}

  - name: one slow scrape does not make lag unknown
    interval: 1m
    input_series:
      - {series: 'newsreel_lag_known{instance="a"}', values: 1 0 0 1x9 0x15}
    alert_rule_test:
      - {alertname: NewsreelLagUnknown, eval_time: 12m}
      - alertname: NewsreelLagUnknown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "The lag of shards, groups and pipelines cannot be measured."}

  - name: shards that catch up do not alert, and a change of reporter resets nothing
    interval: 1m
    input_series:
      - {series: 'newsreel_broker_info{instance="a"}', values: 1x30}
      - {series: 'newsreel_shards{instance="a", application="sick", state="failed"}', values: 1x25 stale}
      - {series: 'newsreel_shards{instance="b", application="sick", state="recovering"}', values: _x26 1x4}
      - {series: 'newsreel_shards{instance="a", application="well", state="running"}', values: 4x30}
      - {series: 'newsreel_shards{instance="a", application="well", state="disabled"}', values: 1x30}
      - {series: 'newsreel_shard_lag_bytes{application="well", shard="backfill"}', values: 9000000000-100000000x30}
      - {series: 'newsreel_shard_lag_bytes{application="well", shard="small"}', values: 1000+10x30}
      - {series: 'newsreel_shard_lag_bytes{application="sick", shard="slow"}', values: 100000000+1000000x30}
    promql_expr_test:
      - expr: count by (alertname, application, shard) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="NewsreelShardsStopped", application="sick"}', value: 1}
          - {labels: '{alertname="NewsreelShardFallingBehind", application="sick", shard="slow"}', value: 1}

  - name: a group that is replaying, or only a little behind, does not alert
    interval: 1m
    input_series:
      - {series: 'newsreel_broker_info{instance="a"}', values: 1x30}
      - {series: 'newsreel_group_lag_seconds{group="replaying"}', values: 90000-600x30}
      - {series: 'newsreel_group_lag_seconds{group="steady"}', values: 2x30}
      - {series: 'newsreel_group_lag_seconds{group="stopped"}', values: 3300+60x30}
    promql_expr_test:
      - expr: count by (alertname, group) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="NewsreelGroupFallingBehind", group="stopped"}', value: 1}

  - name: a table with no input, or with recent batches, is not stale
    interval: 1m
    input_series:
      - {series: 'newsreel_broker_info{instance="a"}', values: 1x80}
      - {series: 'newsreel_pipeline_lag_bytes{table="quiet"}', values: 0x80}
      - {series: 'newsreel_pipeline_commit_timestamp_seconds{table="quiet"}', values: 1x80}
      - {series: 'newsreel_pipeline_lag_bytes{table="busy"}', values: 500x80}
      - {series: 'newsreel_pipeline_commit_timestamp_seconds{table="busy"}', values: 0+60x80}
      - {series: 'newsreel_pipeline_failed{table="busy"}', values: 0x80}
      - {series: 'newsreel_pipeline_lag_bytes{table="sick"}', values: 500x80}
      - {series: 'newsreel_pipeline_commit_timestamp_seconds{table="sick"}', values: 1x80}
      - {series: 'newsreel_pipeline_failed{table="sick"}', values: 1x80}
      - {series: 'newsreel_pipeline_silent{table="busy"}', values: 0x80}
      - {series: 'newsreel_pipeline_silent{table="killed"}', values: 1x80}
      - {series: 'newsreel_pipeline_rows_in_total{table="busy"}', values: 0+1000x80}
      - {series: 'newsreel_pipeline_late_rows_total{table="busy"}', values: 5000+5x80}
      - {series: 'newsreel_pipeline_future_rows_total{table="busy"}', values: 0x80}
      - {series: 'newsreel_pipeline_bad_rows_total{table="busy"}', values: 0x80}
      - {series: 'newsreel_pipeline_rows_in_total{table="lossy"}', values: 0+1000x80}
      - {series: 'newsreel_pipeline_late_rows_total{table="lossy"}', values: 0+4x80}
      - {series: 'newsreel_pipeline_future_rows_total{table="lossy"}', values: 0+4x80}
      - {series: 'newsreel_pipeline_bad_rows_total{table="lossy"}', values: 0+4x80}
    promql_expr_test:
      - expr: count by (alertname, table) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples:
          - {labels: '{alertname="NewsreelPipelineFailed", table="sick"}', value: 1}
          - {labels: '{alertname="NewsreelPipelineStale", table="sick"}', value: 1}
          - {labels: '{alertname="NewsreelPipelineSilent", table="killed"}', value: 1}
          - {labels: '{alertname="NewsreelPipelineLeavingRowsOut", table="lossy"}', value: 1}
