# Prometheus's rules for haizen. Each expression ends in its threshold, which is yours to change.
groups:
  - name: haizen
    rules:
      - alert: HaizenDown
        expr: up{job="haizen"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"

      - alert: HaizenFailingRequests
        expr: |
          sum by (endpoint) (rate(haizen_requests_total{status=~"5.."}[5m]))
          / sum by (endpoint) (rate(haizen_requests_total[5m]))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.endpoint }} fails {{ $value | humanizePercentage }} of its requests"
          description: "`haizen logs {{ $labels.endpoint }}` has the cause. A 503 is a full queue or no worker."

      - alert: HaizenSlowRequests
        expr: |
          histogram_quantile(0.95, sum by (endpoint, le) (rate(haizen_request_seconds_bucket[5m])))
          > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in 20 requests to {{ $labels.endpoint }} takes over {{ $value | humanizeDuration }}"

      - alert: HaizenLongQueue
        expr: |
          histogram_quantile(0.5, sum by (endpoint, le) (rate(haizen_queue_seconds_bucket[5m])))
          > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.endpoint }} usually wait {{ $value | humanizeDuration }} for a worker"
          description: It needs more workers, more cores or a faster build.

      - alert: HaizenWorkersDying
        expr: sum by (endpoint) (increase(haizen_worker_restarts_total[15m])) > 2
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.endpoint }} keep dying or hanging"

      - alert: HaizenBuildFellBack
        expr: sum by (endpoint) (increase(haizen_build_fallbacks_total[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint }} gave up a learnt build that disagreed with the reference"
          description: Its answers are the reference's again, and it is slower. The traffic may have changed.

      - alert: HaizenInputsDrifted
        expr: max by (endpoint) (haizen_input_drift) > 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Inputs to {{ $labels.endpoint }} are unlike the samples that it was compiled with"
          description: haizen_feature_drift says in what. A reduced-precision build was judged on those samples.

      - alert: HaizenPredictionsDrifted
        expr: max by (endpoint) (haizen_prediction_drift) > 0.2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Predictions of {{ $labels.endpoint }} are unlike those for its samples"
          description: haizen_feature_drift says in what.
