# Alerts that a gateway cannot send about itself, and fleet-wide alerts. Seawall sends its other alerts directly.
groups:
  - name: seawall
    rules:
      - alert: SeawallGone
        # A target is a gateway if it has ever exported seawall_info, whatever its job is called.
        expr: up{job="seawall"} == 0 or (up == 0 and on (job, instance) last_over_time(seawall_info[1d]))
        for: 1m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.instance }} does not answer" }
      - alert: SeawallAllGone
        # A target that service discovery has removed has no `up` series.
        expr: absent(seawall_info)
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "no gateway is being scraped" }
      - alert: SeawallShedding
        expr: >
          sum by (route) (rate(seawall_requests_total{outcome="overloaded"}[5m]))
          / sum by (route) (rate(seawall_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "{{ $labels.route }} has been shedding for five minutes: see `seawall ctl status`" }
      - alert: SeawallReloadRefused
        expr: seawall_finding{cause="reload_rejected"}
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} refused a config, and runs the old one" }
      - alert: SeawallWritesWaiting
        expr: seawall_deferred_writes{state="waiting"} > 0
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.instance }} has held deferred writes for 15 minutes" }
      - alert: SeawallLeftDegraded
        expr: max by (route) (seawall_degraded_share) > 0
        for: 6h
        labels: { severity: warning }
        annotations: { summary: "{{ $labels.route }} has been degraded for six hours" }
      - record: upstream:instances_needed:avg
        expr: ceil(avg by (upstream) (seawall_instances_needed))
