groups:
  - name: clickloom-stream
    rules:
      - record: clickloom:freshness_seconds
        expr: time() - clickloom_newest_event_timestamp_seconds
      - record: clickloom:clicks_read:increase15m
        expr: >
          sum without (outcome) (increase(clickloom_events_total{outcome=~"clicks|late_clicks"}[15m]))
          + clamp_min(delta(clickloom_orphan_clicks[15m]), 0)
      - record: clickloom:join_rate
        expr: >
          sum without (outcome) (increase(clickloom_events_total{outcome="clicks"}[15m]))
          / clickloom:clicks_read:increase15m
      - record: clickloom:reject_rate
        expr: >
          sum without (outcome) (rate(clickloom_events_total{outcome="rejected"}[15m]))
          / sum without (outcome) (rate(clickloom_events_total[15m]))
      - record: clickloom:table_hit_rate
        expr: 1 - rate(clickloom_table_disk_reads_total[15m]) / rate(clickloom_table_lookups_total[15m])

      - alert: ClickloomDown
        expr: up{job=~"clickloom.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: The process cannot be scraped. Read its log.}
      - alert: ClickloomStateDamaged
        expr: clickloom_state_readable == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: The state cannot be read. `clickloom status` says why.}
      - alert: ClickloomWorkerStalled
        expr: time() - clickloom_worker_heartbeat_timestamp_seconds > 300
        labels: {severity: critical}
        annotations: {summary: The worker has taken no batch for five minutes. Read its log.}
      - alert: ClickloomBrokersSilent
        expr: clickloom_brokers_answer == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: The Kafka brokers do not answer.}
      - alert: ClickloomTransactionHanging
        expr: clickloom_open_transaction_seconds > 600
        labels: {severity: critical}
        annotations: {summary: An open Kafka transaction holds back a topic. `clickloom status` says what to do.}
      - alert: ClickloomInputLost
        expr: clickloom_lost_messages > 0
        labels: {severity: critical}
        annotations: {summary: Input never reached this replica. `clickloom status` says how to bring it back.}
      - alert: ClickloomClickStreamDown
        expr: clickloom_click_stream_down == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: Clicks have died or collapsed. Nothing is learned until they are back.}
      - alert: ClickloomWorkerBehind
        expr: clickloom:freshness_seconds > 600 and sum without (topic) (clickloom_lag_messages) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Features are stale, and events wait in Kafka."}
      - alert: ClickloomNoFreshEvents
        expr: clickloom:freshness_seconds > 600 unless sum without (topic) (clickloom_lag_messages) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: No new events reach the worker. Check the producers.}
      - alert: ClickloomClicksNotJoining
        expr: clickloom:join_rate < 0.9 and clickloom:clicks_read:increase15m >= 50
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Clicks miss their impressions. Check their ids, and join.window."}
      - alert: ClickloomRecordsRejected
        expr: clickloom:reject_rate > 0.01
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Over 1% of records are rejected. `clickloom dead-letters` shows why.}
      - alert: ClickloomTableTooSmall
        expr: clickloom:table_hit_rate < 0.8 and increase(clickloom_table_evictions_total[1h]) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: Many keys come from disk. Raise counters.memory or join.memory.}
      - alert: ClickloomDiskLow
        expr: clickloom_disk_free_bytes < 2^30 or predict_linear(clickloom_disk_free_bytes[6h], 86400) < 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "The disk is nearly full, or will be in a day. Shorten retention.log."}

  # Worker, trainer and server all report the model, so each of these alerts takes them together.
  - name: clickloom-model
    rules:
      - record: clickloom:model_age_seconds
        expr: time() - clickloom_model_published_timestamp_seconds

      - alert: ClickloomNoModel
        expr: min without (job, instance) (clickloom_model_version) == 0
        for: 3h
        labels: {severity: warning}
        annotations: {summary: No model is live. `clickloom status` says why.}
      - alert: ClickloomModelOld
        expr: max without (job, instance) (clickloom:model_age_seconds) > 14 * 86400
        labels: {severity: warning}
        annotations: {summary: The live model is two weeks old. It may be pinned.}
      - alert: ClickloomTrainingOverdue
        expr: time() - max without (job, instance) (clickloom_training_finished_timestamp_seconds) > 2 * 86400
        labels: {severity: warning}
        annotations: {summary: No training run has finished for two days.}
      - alert: ClickloomTrainingFails
        expr: max without (job, instance, outcome) (clickloom_training_outcome{outcome=~"failed|unfit"}) == 1
        for: 3h
        labels: {severity: warning}
        annotations: {summary: "Training fails, or finds the data unfit. `clickloom status` says why."}
      - alert: ClickloomModelMiscalibrated
        expr: max without (job, instance) (abs(clickloom_live_calibration - 1)) > 0.25
        for: 2m
        labels: {severity: critical}
        annotations: {summary: Predicted clicks are over 25% from those observed. Retrain or roll back.}
      - alert: ClickloomModelUseless
        expr: max without (job, instance) (clickloom_live_normalized_entropy) >= 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: The live model does not beat a constant rate. Retrain or roll back.}
      - alert: ClickloomScoringFails
        expr: >
          sum without (status) (rate(clickloom_score_request_seconds_count{status=~"5.."}[5m]))
          / sum without (status) (rate(clickloom_score_request_seconds_count[5m])) > 0.01
        for: 2m
        labels: {severity: critical}
        annotations: {summary: Over 1% of requests to /score fail. /ready says why.}
