# SPDX-License-Identifier: Apache-2.0
# Prometheus's alert rules for `kvshm metrics`. operating.md in the documentation explains them.
# The thresholds of the group kvshm-load suit an interactive service: set them to your own aims.
groups:
  - name: kvshm-health
    rules:
      # Only `kvshm metrics NAME --listen` knows that a group should be there.
      - alert: KvshmGroupAbsent
        expr: kvshm_down{reason="absent"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Group {{ $labels.group }} is not there.

      - alert: KvshmGroupUnreadable
        expr: kvshm_down{reason!="absent"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.group }} is {{ $labels.reason }}. `kvshm ls` says more.

      # A restarted member counts as dead until it has loaded its weights and rejoined.
      - alert: KvshmMemberDead
        expr: kvshm_healthy == 0 unless kvshm_stalled == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Group {{ $labels.group }} has lost a member. `kvshm health` names it.

      # The group has already waited for its stall_ms.
      - alert: KvshmStalled
        expr: kvshm_stalled == 1
        labels: {severity: critical}
        annotations:
          summary: Group {{ $labels.group }} has stalled. `kvshm health` names the member.

      - alert: KvshmNotReady
        expr: kvshm_ready == 0 and kvshm_healthy == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.group }} does not get ready. `kvshm health --ready` says why.

      # A leader that hangs with no step in flight is no stall, since nobody waits for it.
      - alert: KvshmQueueStuck
        expr: kvshm_waiting_seqs > 0 and rate(kvshm_committed_steps_total[5m]) == 0 and kvshm_ready == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Group {{ $labels.group }} commits no step, though sequences wait.

      # Hand-overs count too, so one or two are no news.
      - alert: KvshmLeaderRestarting
        expr: changes(kvshm_leader_restarts_total[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.group }} keeps replacing its leader.

      - alert: KvshmRankRestarted
        expr: increase(kvshm_rank_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Rank {{ $labels.rank }} of group {{ $labels.group }} was restarted, which empties the cache.

  # A store is only a cache: without it requests are slower, but none fails.
  - name: kvshm-store
    rules:
      # `kvshm store rm` ends this for a store that is no longer wanted.
      - alert: KvshmStoreDown
        expr: kvshm_store_serving == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Store {{ $labels.store }} has no running server.

      - alert: KvshmStoreRemoteDown
        expr: kvshm_store_remote_up == 0 and kvshm_store_serving == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Store {{ $labels.store }} cannot reach its remote. `kvshm store stats` says why.

      - alert: KvshmStoreCorrupt
        expr: increase(kvshm_tier_corrupt_objects_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Store {{ $labels.store }} has found corrupt objects on its {{ $labels.tier }}.

  - name: kvshm-load
    rules:
      - alert: KvshmQueueLong
        expr: kvshm_waiting_seqs > kvshm_rows and kvshm_ready == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.group }} has more sequences waiting than it can run at once.

      - alert: KvshmPreempting
        expr: rate(kvshm_preemptions_total[5m]) > 0.1 * rate(kvshm_admissions_total[5m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.group }} preempts more than one sequence in ten. Its pool is too small.

      - alert: KvshmFirstTokenSlow
        expr: histogram_quantile(0.99, rate(kvshm_time_to_first_token_seconds_bucket[5m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.group }} takes {{ $value | humanizeDuration }} to the first token at p99.

      - alert: KvshmStepsSlow
        expr: histogram_quantile(0.99, rate(kvshm_step_duration_seconds_bucket[5m])) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.group }} takes {{ $value | humanizeDuration }} for a step at p99.
