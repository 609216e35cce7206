# promtool test rules alerts_test.yml
# Each case lists every alert that fires, so any other would fail it.
rule_files: [alerts.yml]
evaluation_interval: 1m
group_eval_order: [clickloom-stream, clickloom-model]

tests:
  - name: a healthy project raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="clickloom-worker"}', values: 1x240}
      - {series: 'up{job="other"}', values: 0x240}
      - {series: 'clickloom_state_readable', values: 1x240}
      - {series: 'clickloom_worker_heartbeat_timestamp_seconds', values: 0+60x240}
      - {series: 'clickloom_newest_event_timestamp_seconds', values: 0+60x240}
      - {series: 'clickloom_brokers_answer', values: 1x240}
      - {series: 'clickloom_click_stream_down', values: 0x240}
      - {series: 'clickloom_lag_messages{topic="a"}', values: 500x240}
      - {series: 'clickloom_events_total{outcome="impressions"}', values: 0+2000x240}
      - {series: 'clickloom_events_total{outcome="clicks"}', values: 0+100x240}
      - {series: 'clickloom_events_total{outcome="late_clicks"}', values: 0+2x240}
      - {series: 'clickloom_events_total{outcome="rejected"}', values: 0+5x240}
      - {series: 'clickloom_orphan_clicks', values: 0+2x240}
      - {series: 'clickloom_table_lookups_total{table="counters"}', values: 0+1000x240}
      - {series: 'clickloom_table_disk_reads_total{table="counters"}', values: 0+50x240}
      - {series: 'clickloom_table_evictions_total{table="counters"}', values: 0+1x240}
      - {series: 'clickloom_disk_free_bytes', values: 90000000000-1000000x240}
      - {series: 'clickloom_model_version', values: 3x240}
      - {series: 'clickloom_model_published_timestamp_seconds', values: 0x240}
      - {series: 'clickloom_training_finished_timestamp_seconds', values: 0x240}
      - {series: 'clickloom_training_outcome{outcome="kept"}', values: 1x240}
      - {series: 'clickloom_training_outcome{outcome="unfit"}', values: 0x240}
      - {series: 'clickloom_live_calibration', values: 1.1x240}
      - {series: 'clickloom_live_normalized_entropy', values: 0.9x240}
      - {series: 'clickloom_score_request_seconds_count{status="200"}', values: 0+600x240}
      - {series: 'clickloom_score_request_seconds_count{status="400"}', values: 0+60x240}
      - {series: 'clickloom_score_request_seconds_count{status="503"}', values: 0+1x240}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 4h
        exp_samples: []

  - name: processes and brokers fail
    interval: 1m
    input_series:
      - {series: 'up{job="clickloom-trainer"}', values: 0x20}
      - {series: 'clickloom_state_readable', values: 0x20}
      - {series: 'clickloom_worker_heartbeat_timestamp_seconds', values: 60x20}
      - {series: 'clickloom_brokers_answer', values: 0x20}
      - {series: 'clickloom_score_request_seconds_count{status="200"}', values: 0+600x20}
      - {series: 'clickloom_score_request_seconds_count{status="503"}', values: 0+60x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="ClickloomDown"}', value: 1}
          - {labels: '{alertname="ClickloomStateDamaged"}', value: 1}
          - {labels: '{alertname="ClickloomWorkerStalled"}', value: 1}
          - {labels: '{alertname="ClickloomBrokersSilent"}', value: 1}
          - {labels: '{alertname="ClickloomScoringFails"}', value: 1}

  - name: clicks stop
    interval: 1m
    input_series:
      - {series: 'clickloom_click_stream_down', values: 0x10 1x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="ClickloomClickStreamDown"}', value: 1}

  - name: clicks stop and come back
    interval: 1m
    input_series:
      - {series: 'clickloom_click_stream_down', values: 1x10 0x10}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []

  - name: stale features with lag mean a slow worker
    interval: 1m
    input_series:
      - {series: 'clickloom_newest_event_timestamp_seconds', values: 0+10x30}
      - {series: 'clickloom_lag_messages{topic="a"}', values: 0+900x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="ClickloomWorkerBehind"}', value: 1}

  - name: stale features without lag mean silent producers
    interval: 1m
    input_series:
      - {series: 'clickloom_newest_event_timestamp_seconds', values: 10x30}
      - {series: 'clickloom_lag_messages{topic="a"}', values: 0x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="ClickloomNoFreshEvents"}', value: 1}

  - name: the input goes wrong
    interval: 1m
    input_series:
      - {series: 'clickloom_events_total{outcome="impressions"}', values: 0+2000x20}
      - {series: 'clickloom_events_total{outcome="clicks"}', values: 0+70x20}
      - {series: 'clickloom_events_total{outcome="late_clicks"}', values: 0x20}
      - {series: 'clickloom_events_total{outcome="rejected"}', values: 0+100x20}
      - {series: 'clickloom_orphan_clicks', values: 0+30x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="ClickloomClicksNotJoining"}', value: 1}
          - {labels: '{alertname="ClickloomRecordsRejected"}', value: 1}

  - name: a few stray clicks on a quiet stream raise nothing
    interval: 1m
    input_series:
      - {series: 'clickloom_events_total{outcome="clicks"}', values: 0+1x20}
      - {series: 'clickloom_orphan_clicks', values: 0+1x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: []

  - name: memory and disk run short
    interval: 1m
    input_series:
      - {series: 'clickloom_table_lookups_total{table="counters"}', values: 0+1000x60}
      - {series: 'clickloom_table_disk_reads_total{table="counters"}', values: 0+400x60}
      - {series: 'clickloom_table_evictions_total{table="counters"}', values: 0+1x60}
      - {series: 'clickloom_disk_free_bytes', values: 90000000000-200000000x60}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples:
          - {labels: '{alertname="ClickloomTableTooSmall"}', value: 1}
          - {labels: '{alertname="ClickloomDiskLow"}', value: 1}

  - name: a transaction hangs, and aborting it loses input
    interval: 1m
    input_series:
      - {series: 'clickloom_open_transaction_seconds{topic="clicks"}', values: 0+60x15 stale}
      - {series: 'clickloom_lost_messages', values: 0x15 40x5}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 12m
        exp_samples:
          - {labels: '{alertname="ClickloomTransactionHanging"}', value: 1}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="ClickloomInputLost"}', value: 1}

  - name: a bad model that two processes report alerts once
    interval: 1m
    input_series:
      - {series: 'clickloom_live_calibration{job="a"}', values: 0.7x20}
      - {series: 'clickloom_live_calibration{job="b"}', values: 0.7x20}
      - {series: 'clickloom_live_normalized_entropy', values: 1.02x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="ClickloomModelMiscalibrated"}', value: 1}
          - {labels: '{alertname="ClickloomModelUseless"}', value: 1}

  - name: training never succeeds
    interval: 1m
    input_series:
      - {series: 'clickloom_model_version', values: 0x200}
      - {series: 'clickloom_training_outcome{outcome="unfit"}', values: 1x200}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 190m
        exp_samples:
          - {labels: '{alertname="ClickloomNoModel"}', value: 1}
          - {labels: '{alertname="ClickloomTrainingFails"}', value: 1}

  - name: training stopped weeks ago
    interval: 1m
    input_series:
      - {series: 'clickloom_model_published_timestamp_seconds', values: -1300000x20}
      - {series: 'clickloom_training_finished_timestamp_seconds', values: -1300000x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="ClickloomModelOld"}', value: 1}
          - {labels: '{alertname="ClickloomTrainingOverdue"}', value: 1}
