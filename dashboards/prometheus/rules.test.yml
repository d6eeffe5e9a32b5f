# promtool test rules rules.test.yml
# Each check lists every alert that fires, so it also asserts that the other series raise none.
rule_files: [rules.yml]

tests:
  - name: saved memory and headroom
    interval: 1m
    input_series:
      - {series: 'ebb_guest_memory_bytes{instance="h", vm="a"}', values: 1000}
      - {series: 'ebb_guest_resident_bytes{instance="h", vm="a"}', values: 300}
      - {series: 'ebb_guest_memory_bytes{instance="h", vm="b"}', values: 500}
      - {series: 'ebb_guest_resident_bytes{instance="h", vm="b"}', values: 400}
      - {series: 'ebb_guest_memory_bytes{instance="h", vm="unmeasured"}', values: 9000}
      - {series: 'ebb_host_budget_bytes{instance="h"}', values: 900}
      - {series: 'ebb_host_charged_bytes{instance="h"}', values: 720}
    promql_expr_test:
      - expr: instance:ebb_saved_bytes:sum
        exp_samples: [{labels: 'instance:ebb_saved_bytes:sum{instance="h"}', value: 800}]
      - expr: instance:ebb_room_bytes:sum
        exp_samples: [{labels: 'instance:ebb_room_bytes:sum{instance="h"}', value: 180}]

  - name: thrashing means sustained pressure, not the back-offs of the first offloads
    interval: 1m
    input_series:
      - {series: 'ebb_reclaim_actions_total{instance="h", vm="a", action="protect", reason="refaults"}', values: 0+3x15 45x15}
      - {series: 'ebb_reclaim_actions_total{instance="h", vm="a", action="back_off", reason="stall"}', values: 0+2x15 30x15}
      - {series: 'ebb_reclaim_actions_total{instance="h", vm="first", action="back_off", reason="refaults"}', values: 0 4 8 10x27}
      - {series: 'ebb_reclaim_actions_total{instance="h", vm="slowed", action="slow", reason="refaults"}', values: 0+6x30}
    alert_rule_test:
      - {alertname: EbbGuestThrashing, eval_time: 7m}
      - alertname: EbbGuestThrashing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, instance: h, vm: a}
            exp_annotations: {summary: "a on h keeps waiting for the host's swap."}
      - {alertname: EbbGuestThrashing, eval_time: 20m}

  - name: a balloon is stuck if it does not move, above or below its target
    interval: 1m
    input_series:
      - {series: 'ebb_balloon_target_bytes{instance="h", vm="short"}', values: 104857600x10}
      - {series: 'ebb_balloon_actual_bytes{instance="h", vm="short"}', values: 0x10}
      - {series: 'ebb_balloon_target_bytes{instance="h", vm="full"}', values: 0x10}
      - {series: 'ebb_balloon_actual_bytes{instance="h", vm="full"}', values: 52428800x10}
      - {series: 'ebb_balloon_target_bytes{instance="h", vm="moving"}', values: 104857600x10}
      - {series: 'ebb_balloon_actual_bytes{instance="h", vm="moving"}', values: 0+1048576x10}
      - {series: 'ebb_balloon_target_bytes{instance="h", vm="near"}', values: 104857600x10}
      - {series: 'ebb_balloon_actual_bytes{instance="h", vm="near"}', values: 102760448x10}
    alert_rule_test:
      - {alertname: EbbBalloonStuck, eval_time: 4m}
      - alertname: EbbBalloonStuck
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h, vm: short}
            exp_annotations: {summary: The balloon of short on h is stuck 100MiB from its target.}
          - exp_labels: {severity: warning, instance: h, vm: full}
            exp_annotations: {summary: The balloon of full on h is stuck 50MiB from its target.}

  - name: a balloon is stuck if the policy abandons its target repeatedly
    interval: 1m
    input_series:
      - {series: 'ebb_balloon_shortfall_bytes{instance="h", vm="a"}', values: 0 33554432x19 0 33554432x70}
      - {series: 'ebb_reclaim_actions_total{instance="h", vm="a", action="release", reason="no_progress"}', values: _ 1x2 2x5 3x11 4x70}
      - {series: 'ebb_balloon_shortfall_bytes{instance="h", vm="once"}', values: 0 33554432x90}
      - {series: 'ebb_reclaim_actions_total{instance="h", vm="once", action="release", reason="no_progress"}', values: 0 1x90}
      - {series: 'ebb_balloon_shortfall_bytes{instance="h", vm="cured"}', values: 0 33554432x15 0x75}
      - {series: 'ebb_reclaim_actions_total{instance="h", vm="cured", action="release", reason="no_progress"}', values: _ 1x2 2x5 3x82}
    alert_rule_test:
      - {alertname: EbbBalloonStuck, eval_time: 8m}
      - alertname: EbbBalloonStuck
        eval_time: 23m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h, vm: a}
            exp_annotations: {summary: The balloon of a on h is stuck 32MiB from its target.}
      - {alertname: EbbBalloonStuck, eval_time: 90m}

  - name: statistics are stale only when much older than an idle guest's
    interval: 1m
    input_series:
      - {series: 'ebb_guest_stats_age_seconds{instance="h", vm="a"}', values: 0+60x10}
      - {series: 'ebb_guest_stats_age_seconds{instance="h", vm="idle"}', values: 22x10}
    alert_rule_test:
      - {alertname: EbbStatisticsStale, eval_time: 5m}
      - alertname: EbbStatisticsStale
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h, vm: a}
            exp_annotations: {summary: a on h has sent no balloon statistics for 10m 0s.}

  - name: over budget, but not for a burst or for page cache
    interval: 1m
    input_series:
      - {series: 'ebb_host_budget_bytes{instance="h"}', values: 1073741824x10}
      - {series: 'ebb_host_charged_bytes{instance="h"}', values: 1342177280x10}
      - {series: 'ebb_host_budget_bytes{instance="burst"}', values: 1000x10}
      - {series: 'ebb_host_charged_bytes{instance="burst"}', values: 950x7 1200x2}
      - {series: 'ebb_host_budget_bytes{instance="exact"}', values: 1000x10}
      - {series: 'ebb_host_charged_bytes{instance="exact"}', values: 1500x10}
      - {series: 'ebb_guest_host_cache_bytes{instance="exact", vm="a"}', values: 500x10}
      - {series: 'ebb_guest_host_cache_bytes{instance="burst", vm="a"}', values: 0x10}
      - {series: 'ebb_guest_host_cache_bytes{instance="h", vm="a"}', values: 0x10}
    alert_rule_test:
      - {alertname: EbbHostOverBudget, eval_time: 4m}
      - alertname: EbbHostOverBudget
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: h}
            exp_annotations: {summary: The guests on h use 256MiB more than the budget.}

  - name: a guest waits for room on the disk, and then goes on
    interval: 1m
    input_series:
      - {series: 'ebb_guest_disk_full{instance="h", vm="a"}', values: 0x2 1x5 0x5}
    alert_rule_test:
      - {alertname: EbbGuestDiskFull, eval_time: 2m}
      - alertname: EbbGuestDiskFull
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: h, vm: a}
            exp_annotations: {summary: a on h is waiting for room on the host's disk.}
      - {alertname: EbbGuestDiskFull, eval_time: 12m}

  - name: discards fail, and other skips do not count
    interval: 1m
    input_series:
      - {series: 'ebb_discard_skipped_bytes_total{instance="h", vm="a", reason="failed"}', values: 0x4 4096x25}
      - {series: 'ebb_discard_skipped_bytes_total{instance="h", vm="b", reason="not_resident"}', values: 0+4096x30}
    alert_rule_test:
      - {alertname: EbbDiscardsFailing, eval_time: 4m}
      - alertname: EbbDiscardsFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h, vm: a}
            exp_annotations: {summary: The kernel on h is failing to discard memory of a.}
      - {alertname: EbbDiscardsFailing, eval_time: 25m}

  - name: swap is nearly full, but not where there is none
    interval: 1m
    input_series:
      - {series: 'ebb_host_swap_bytes{instance="h"}', values: 1000x15}
      - {series: 'ebb_host_swap_free_bytes{instance="h"}', values: 100x15}
      - {series: 'ebb_host_swap_bytes{instance="roomy"}', values: 1000x15}
      - {series: 'ebb_host_swap_free_bytes{instance="roomy"}', values: 200x15}
      - {series: 'ebb_host_swap_bytes{instance="none"}', values: 0x15}
      - {series: 'ebb_host_swap_free_bytes{instance="none"}', values: 0x15}
    alert_rule_test:
      - {alertname: EbbSwapNearlyFull, eval_time: 9m}
      - alertname: EbbSwapNearlyFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h}
            exp_annotations: {summary: Only 10% of the swap on h is free.}

  - name: the OOM killer ends a guest, and a restart of the service is no kill
    interval: 1m
    input_series:
      - {series: 'ebb_guest_oom_killed_total{instance="h"}', values: 0x3 1x25}
      - {series: 'ebb_guest_oom_killed_total{instance="restarted"}', values: 2x3 0x25}
    alert_rule_test:
      - {alertname: EbbGuestOomKilled, eval_time: 3m}
      - alertname: EbbGuestOomKilled
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: h}
            exp_annotations: {summary: The OOM killer on h has ended a guest.}
      - {alertname: EbbGuestOomKilled, eval_time: 25m}

  - name: a VMM stays unresponsive
    interval: 1m
    input_series:
      - {series: 'ebb_guest_up{instance="h", vm="a"}', values: 1 0 0 0 0}
      - {series: 'ebb_guest_up{instance="h", vm="slow"}', values: 1 0 1 1 0}
    alert_rule_test:
      - {alertname: EbbMonitorNotAnswering, eval_time: 2m}
      - alertname: EbbMonitorNotAnswering
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, instance: h, vm: a}
            exp_annotations: {summary: The VMM of a on h is not responding.}

  - name: the service stays down, and other jobs do not count
    interval: 1m
    input_series:
      - {series: 'up{job="ebb", instance="h"}', values: 1 0 0 0 0}
      - {series: 'up{job="ebb", instance="restarted"}', values: 1 1 1 1 0}
      - {series: 'up{job="other", instance="h"}', values: 0x4}
    alert_rule_test:
      - {alertname: EbbServiceDown, eval_time: 2m}
      - alertname: EbbServiceDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: ebb, instance: h}
            exp_annotations: {summary: ebb host on h cannot be scraped.}
