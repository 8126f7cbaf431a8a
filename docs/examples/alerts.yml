# Prometheus alert rules for the project's server. docs/production.md says what to do about each.
groups:
  - name: endpoint-handlers
    rules:
      - alert: EndpointDown
        expr: up{job="endpoint"} == 0
        for: 10m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} has not answered for ten minutes"

      - alert: EndpointFailing
        expr: >
          sum by (instance) (rate(endpoint_requests_total{status=~"5.."}[5m]))
          / sum by (instance) (rate(endpoint_requests_total[5m])) > 0.02
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.instance }} fail"

      - alert: EndpointQueueFull
        expr: sum by (instance) (rate(endpoint_requests_total{status="429"}[5m])) > 0
        for: 10m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} turns requests away"

      - alert: EndpointBacklog
        expr: min_over_time(endpoint_sequences_waiting[15m]) > 0
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "Work has been waiting for the model on {{ $labels.instance }} without a break"

      # Set the bound to what your callers accept. A recording's time grows with its length.
      - alert: EndpointSlow
        expr: >
          histogram_quantile(0.95,
            sum by (instance, route, le) (rate(endpoint_request_seconds_bucket[10m]))) > 30
        for: 15m
        labels: { severity: ticket }
        annotations:
          summary: "The 95th percentile of {{ $labels.route }} is {{ $value | humanizeDuration }}"

      - alert: EndpointFallback
        expr: max_over_time(endpoint_fallback[15m]) == 1
        labels: { severity: ticket }
        annotations:
          summary: "{{ $labels.instance }} has given up {{ $labels.part }}, and runs more slowly"
