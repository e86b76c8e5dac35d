# Unit tests of deploy/prometheus-rules.yml, for `promtool test rules`.
rule_files: [../../deploy/prometheus-rules.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="pods", instance="gateway"}', values: 1 1 0x10 }
      - { series: 'seawall_info{job="pods", instance="gateway"}', values: 1 1 stale }
      - { series: 'up{job="pods", instance="other"}', values: 1 1 0x10 }
    alert_rule_test:
      - { eval_time: 1m, alertname: SeawallGone, exp_alerts: [] }
      - eval_time: 4m
        alertname: SeawallGone
        exp_alerts:
          - exp_labels: { job: pods, instance: gateway, severity: critical }
            exp_annotations: { summary: gateway does not answer }
      - { eval_time: 4m, alertname: SeawallAllGone, exp_alerts: [] }
      - eval_time: 9m
        alertname: SeawallAllGone
        exp_alerts: [{ exp_labels: { severity: critical }, exp_annotations: { summary: no gateway is being scraped } }]
  - interval: 1m
    input_series:
      - { series: 'seawall_requests_total{route="web", outcome="served"}', values: 0+1000x20 }
      - { series: 'seawall_requests_total{route="web", outcome="overloaded"}', values: 0+100x20 }
      - { series: 'seawall_requests_total{route="api", outcome="served"}', values: 0+1000x20 }
      - { series: 'seawall_requests_total{route="api", outcome="overloaded"}', values: 0+1x20 }
      - { series: 'seawall_finding{instance="a", cause="reload_rejected", subject="config"}', values: 1x5 stale }
      - { series: 'seawall_deferred_writes{instance="a", state="waiting"}', values: 3x20 }
      - { series: 'seawall_degraded_share{route="web"}', values: 0.5x400 }
      - { series: 'seawall_instances_needed{instance="a", upstream="app"}', values: 4x20 }
      - { series: 'seawall_instances_needed{instance="b", upstream="app"}', values: 5x20 }
    alert_rule_test:
      - eval_time: 10m
        alertname: SeawallShedding
        exp_alerts:
          - exp_labels: { route: web, severity: critical }
            exp_annotations: { summary: "web has been shedding for five minutes: see `seawall ctl status`" }
      - eval_time: 2m
        alertname: SeawallReloadRefused
        exp_alerts:
          - exp_labels: { instance: a, cause: reload_rejected, subject: config, severity: warning }
            exp_annotations: { summary: "a refused a config, and runs the old one" }
      - { eval_time: 8m, alertname: SeawallReloadRefused, exp_alerts: [] }
      - { eval_time: 10m, alertname: SeawallWritesWaiting, exp_alerts: [] }
      - eval_time: 16m
        alertname: SeawallWritesWaiting
        exp_alerts:
          - exp_labels: { instance: a, state: waiting, severity: warning }
            exp_annotations: { summary: a has held deferred writes for 15 minutes }
      - eval_time: 370m
        alertname: SeawallLeftDegraded
        exp_alerts:
          - exp_labels: { route: web, severity: warning }
            exp_annotations: { summary: web has been degraded for six hours }
    promql_expr_test:
      - expr: upstream:instances_needed:avg
        eval_time: 5m
        exp_samples: [{ labels: 'upstream:instances_needed:avg{upstream="app"}', value: 5 }]
