# docs/monitoring.md says what to do about each alert.
groups:
  - name: ebb
    rules:
      - record: instance:ebb_saved_bytes:sum
        expr: sum without (vm) (ebb_guest_memory_bytes - ebb_guest_resident_bytes)

      - record: instance:ebb_room_bytes:sum
        expr: ebb_host_budget_bytes - ebb_host_resident_bytes

      - record: instance_vm:ebb_paging_back_offs:rate5m
        expr: |
          sum without (action, reason) (
            rate(ebb_reclaim_actions_total{action=~"back_off|protect", reason=~"refaults|stall"}[5m])
          )

      # Unbroken harm is a back_off and then a protect every 10 s, so this is harm for more than half of the time.
      # Unlike the refault and stall series, back-offs exist for guests without a cgroup too.
      - alert: EbbGuestThrashing
        expr: instance_vm:ebb_paging_back_offs:rate5m > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vm }} on {{ $labels.instance }} keeps waiting for the host's swap."

      # An operator's target stands, so the first half can watch it. The policy withdraws its own
      # after 5 s, so the second half counts how often it gave up. Each retry clears the shortfall
      # for a moment.
      - alert: EbbBalloonStuck
        expr: |
          (
            abs(ebb_balloon_target_bytes - ebb_balloon_actual_bytes) > 8 * 1024 * 1024
            and changes(ebb_balloon_actual_bytes[2m]) == 0
          ) or (
            max_over_time(ebb_balloon_shortfall_bytes[2m]) > 0
            and ignoring (action, reason)
            increase(ebb_reclaim_actions_total{action="release", reason="no_progress"}[1h]) > 1.5
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The balloon of {{ $labels.vm }} on {{ $labels.instance }} stops {{ $value | humanize1024 }}B from its target."

      # An idle guest's statistics are up to about 20 s old, and the policy ignores them from 30 s.
      - alert: EbbStatisticsStale
        expr: ebb_guest_stats_age_seconds > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.vm }} on {{ $labels.instance }} has given no statistics for {{ $value | humanizeDuration }}."

      - alert: EbbHostOverBudget
        expr: -instance:ebb_room_bytes:sum > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The guests on {{ $labels.instance }} hold {{ $value | humanize1024 }}B more than the budget."

      - alert: EbbDiscardsFailing
        expr: sum without (reason) (increase(ebb_discard_skipped_bytes_total{reason="failed"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The kernel of {{ $labels.instance }} refuses to take memory back from {{ $labels.vm }}."

      # Offloading stops at a tenth, and this warns before then. A host without swap never matches.
      - alert: EbbSwapNearlyFull
        expr: ebb_host_swap_free_bytes / ebb_host_swap_bytes < 0.15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of the swap on {{ $labels.instance }} is free."

      # These two take away series that the other alerts need, which would pass for good health.
      - alert: EbbMonitorNotAnswering
        expr: ebb_guest_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The monitor of {{ $labels.vm }} on {{ $labels.instance }} does not answer."

      - alert: EbbServiceDown
        expr: up{job="ebb"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "ebb host on {{ $labels.instance }} cannot be scraped."
