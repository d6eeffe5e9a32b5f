# docs/monitoring.md says what to do about each alert.
groups:
  - name: ebb
    rules:
      - record: instance:ebb_saved_bytes:sum
        expr: sum without (vm) (ebb_guest_memory_bytes - ebb_guest_resident_bytes)

      - record: instance:ebb_room_bytes:sum
        expr: ebb_host_budget_bytes - ebb_host_charged_bytes

      - record: instance_vm:ebb_paging_back_offs:rate5m
        expr: |
          sum without (action, reason) (
            rate(ebb_reclaim_actions_total{action=~"back_off|protect", reason=~"refaults|stall"}[5m])
          )

      # Sustained pressure produces a back_off and then a protect every 10 s, so this rate means
      # pressure for more than half of the time. Unlike the refault and stall series, back-offs are
      # also counted for guests without a cgroup.
      - alert: EbbGuestThrashing
        expr: instance_vm:ebb_paging_back_offs:rate5m > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vm }} on {{ $labels.instance }} keeps waiting for the host's swap."

      # A target set by an operator stays in place, so the first clause compares it with the actual
      # size. The policy withdraws its own target after 5 s without progress, so the second clause
      # counts how often that happened. max_over_time is needed because each retry briefly clears
      # the shortfall.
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
          summary: "The balloon of {{ $labels.vm }} on {{ $labels.instance }} is stuck {{ $value | humanize1024 }}B from its target."

      # A sleeping guest is asked for statistics every 2 minutes, which ends this condition before it has held for long.
      - alert: EbbStatisticsStale
        expr: ebb_guest_stats_age_seconds > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.vm }} on {{ $labels.instance }} has sent no balloon statistics for {{ $value | humanizeDuration }}."

      # Page cache is left out, since the kernel drops that before the host runs short.
      - alert: EbbHostOverBudget
        expr: -instance:ebb_room_bytes:sum - sum without (vm) (ebb_guest_host_cache_bytes) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The guests on {{ $labels.instance }} use {{ $value | humanize1024 }}B more than the budget."

      - alert: EbbGuestOomKilled
        expr: increase(ebb_guest_oom_killed_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "The OOM killer on {{ $labels.instance }} has ended a guest."

      - alert: EbbGuestDiskFull
        expr: ebb_guest_disk_full == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.vm }} on {{ $labels.instance }} is waiting for room on the host's disk."

      - alert: EbbDiscardsFailing
        expr: sum without (reason) (increase(ebb_discard_skipped_bytes_total{reason="failed"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The kernel on {{ $labels.instance }} is failing to discard memory of {{ $labels.vm }}."

      # Offloading stops at 10% free, so this warns earlier. A host without swap never matches.
      - alert: EbbSwapNearlyFull
        expr: ebb_host_swap_free_bytes / ebb_host_swap_bytes < 0.15
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of the swap on {{ $labels.instance }} is free."

      # In the next two cases the series that the other alerts need are missing, so the absence of
      # those alerts would look like good health.
      - alert: EbbMonitorNotAnswering
        expr: ebb_guest_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The VMM of {{ $labels.vm }} on {{ $labels.instance }} is not responding."

      - alert: EbbServiceDown
        expr: up{job="ebb"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "ebb host on {{ $labels.instance }} cannot be scraped."
