# SPDX-License-Identifier: Apache-2.0
# For `promtool test rules`. In each test the group or the store "bad" must fire, and the others must not.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a named group stays away
    interval: 1m
    input_series:
      - {series: 'kvshm_down{group="bad",reason="absent"}', values: 1x9 0}
      - {series: 'kvshm_down{group="restarted",reason="absent"}', values: 0 1x2 0x9}
      - {series: 'kvshm_down{group="damaged",reason="corrupt"}', values: 1x12}
    alert_rule_test:
      - {alertname: KvshmGroupAbsent, eval_time: 4m}
      - alertname: KvshmGroupAbsent
        eval_time: 6m
        exp_alerts:
          - exp_labels: {group: bad, reason: absent, severity: critical}
            exp_annotations:
              summary: Group bad is not there.
      - {alertname: KvshmGroupAbsent, eval_time: 10m}

  - name: a group cannot be read
    interval: 1m
    input_series:
      - {series: 'kvshm_down{group="bad",reason="corrupt"}', values: 1x12}
      - {series: 'kvshm_down{group="new",reason="starting"}', values: 1x2 0x10}
      - {series: 'kvshm_down{group="gone",reason="absent"}', values: 1x12}
    alert_rule_test:
      - {alertname: KvshmGroupUnreadable, eval_time: 9m}
      - alertname: KvshmGroupUnreadable
        eval_time: 11m
        exp_alerts:
          - exp_labels: {group: bad, reason: corrupt, severity: warning}
            exp_annotations:
              summary: Group bad is corrupt. `kvshm ls` says more.

  - name: a member stays dead
    interval: 1m
    input_series:
      - {series: 'kvshm_healthy{group="bad"}', values: 0x9}
      - {series: 'kvshm_stalled{group="bad"}', values: 0x9}
      - {series: 'kvshm_healthy{group="rejoined"}', values: 0x2 1x7}
      - {series: 'kvshm_stalled{group="rejoined"}', values: 0x9}
      - {series: 'kvshm_healthy{group="stalled"}', values: 0x9}
      - {series: 'kvshm_stalled{group="stalled"}', values: 1x9}
    alert_rule_test:
      - {alertname: KvshmMemberDead, eval_time: 4m}
      - alertname: KvshmMemberDead
        eval_time: 6m
        exp_alerts:
          - exp_labels: {group: bad, severity: critical}
            exp_annotations:
              summary: Group bad has lost a member. `kvshm health` names it.

  - name: a member stalls
    interval: 1m
    input_series:
      - {series: 'kvshm_stalled{group="bad"}', values: 0 1 0}
      - {series: 'kvshm_stalled{group="good"}', values: 0x2}
    alert_rule_test:
      - {alertname: KvshmStalled, eval_time: 0m}
      - alertname: KvshmStalled
        eval_time: 1m
        exp_alerts:
          - exp_labels: {group: bad, severity: critical}
            exp_annotations:
              summary: Group bad has stalled. `kvshm health` names the member.
      - {alertname: KvshmStalled, eval_time: 2m}

  - name: a start does not end
    interval: 1m
    input_series:
      - {series: 'kvshm_ready{group="bad"}', values: 0x20}
      - {series: 'kvshm_healthy{group="bad"}', values: 1x20}
      - {series: 'kvshm_ready{group="loading"}', values: 0x10 1x10}
      - {series: 'kvshm_healthy{group="loading"}', values: 1x20}
      - {series: 'kvshm_ready{group="dead"}', values: 0x20}
      - {series: 'kvshm_healthy{group="dead"}', values: 0x20}
    alert_rule_test:
      - {alertname: KvshmNotReady, eval_time: 14m}
      - alertname: KvshmNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {group: bad, severity: warning}
            exp_annotations:
              summary: Group bad does not get ready. `kvshm health --ready` says why.

  - name: the leader hangs between steps
    interval: 1m
    input_series:
      - {series: 'kvshm_waiting_seqs{group="bad"}', values: 3x9}
      - {series: 'kvshm_committed_steps_total{group="bad"}', values: 70x9}
      - {series: 'kvshm_ready{group="bad"}', values: 1x9}
      - {series: 'kvshm_waiting_seqs{group="busy"}', values: 3x9}
      - {series: 'kvshm_committed_steps_total{group="busy"}', values: 0+60x9}
      - {series: 'kvshm_ready{group="busy"}', values: 1x9}
      - {series: 'kvshm_waiting_seqs{group="idle"}', values: 0x9}
      - {series: 'kvshm_committed_steps_total{group="idle"}', values: 70x9}
      - {series: 'kvshm_ready{group="idle"}', values: 1x9}
      - {series: 'kvshm_waiting_seqs{group="dead"}', values: 3x9}
      - {series: 'kvshm_committed_steps_total{group="dead"}', values: 70x9}
      - {series: 'kvshm_ready{group="dead"}', values: 0x9}
    alert_rule_test:
      - {alertname: KvshmQueueStuck, eval_time: 5m}
      - alertname: KvshmQueueStuck
        eval_time: 7m
        exp_alerts:
          - exp_labels: {group: bad, severity: critical}
            exp_annotations:
              summary: Group bad commits no step, though sequences wait.

  - name: the leader is replaced again and again
    interval: 1m
    input_series:
      - {series: 'kvshm_leader_restarts_total{group="bad"}', values: 0 1 2 3x40}
      - {series: 'kvshm_leader_restarts_total{group="upgraded"}', values: 7 8 9x40}
    alert_rule_test:
      - {alertname: KvshmLeaderRestarting, eval_time: 2m}
      - alertname: KvshmLeaderRestarting
        eval_time: 4m
        exp_alerts:
          - exp_labels: {group: bad, severity: warning}
            exp_annotations:
              summary: Group bad keeps replacing its leader.
      - {alertname: KvshmLeaderRestarting, eval_time: 35m}

  - name: a rank is restarted
    interval: 1m
    input_series:
      - {series: 'kvshm_rank_restarts_total{group="bad",rank="1"}', values: 0x2 1x20}
      - {series: 'kvshm_rank_restarts_total{group="bad",rank="0"}', values: 0x22}
      - {series: 'kvshm_rank_restarts_total{group="created-anew",rank="0"}', values: 2x2 0x20}
    alert_rule_test:
      - {alertname: KvshmRankRestarted, eval_time: 2m}
      - alertname: KvshmRankRestarted
        eval_time: 4m
        exp_alerts:
          - exp_labels: {group: bad, rank: "1", severity: warning}
            exp_annotations:
              summary: Rank 1 of group bad was restarted, which empties the cache.
      - {alertname: KvshmRankRestarted, eval_time: 20m}

  - name: the queue stays long
    interval: 1m
    input_series:
      - {series: 'kvshm_waiting_seqs{group="bad"}', values: 300x20}
      - {series: 'kvshm_rows{group="bad"}', values: 256x20}
      - {series: 'kvshm_ready{group="bad"}', values: 1x20}
      - {series: 'kvshm_waiting_seqs{group="burst"}', values: 300x10 20x10}
      - {series: 'kvshm_rows{group="burst"}', values: 256x20}
      - {series: 'kvshm_ready{group="burst"}', values: 1x20}
      - {series: 'kvshm_waiting_seqs{group="dead"}', values: 300x20}
      - {series: 'kvshm_rows{group="dead"}', values: 256x20}
      - {series: 'kvshm_ready{group="dead"}', values: 0x20}
    alert_rule_test:
      - {alertname: KvshmQueueLong, eval_time: 14m}
      - alertname: KvshmQueueLong
        eval_time: 16m
        exp_alerts:
          - exp_labels: {group: bad, severity: warning}
            exp_annotations:
              summary: Group bad has more sequences waiting than it can run at once.

  - name: the pool is too small
    interval: 1m
    input_series:
      - {series: 'kvshm_preemptions_total{group="bad"}', values: 0+20x20}
      - {series: 'kvshm_admissions_total{group="bad"}', values: 0+100x20}
      - {series: 'kvshm_preemptions_total{group="good"}', values: 0+5x20}
      - {series: 'kvshm_admissions_total{group="good"}', values: 0+100x20}
      - {series: 'kvshm_preemptions_total{group="idle"}', values: 9x20}
      - {series: 'kvshm_admissions_total{group="idle"}', values: 9x20}
    alert_rule_test:
      - {alertname: KvshmPreempting, eval_time: 14m}
      - alertname: KvshmPreempting
        eval_time: 18m
        exp_alerts:
          - exp_labels: {group: bad, severity: warning}
            exp_annotations:
              summary: Group bad preempts more than one sequence in ten. Its pool is too small.

  - name: first tokens are slow
    interval: 1m
    input_series:
      - {series: 'kvshm_time_to_first_token_seconds_bucket{group="bad",le="10"}', values: 0+98x15}
      - {series: 'kvshm_time_to_first_token_seconds_bucket{group="bad",le="15"}', values: 0+100x15}
      - {series: 'kvshm_time_to_first_token_seconds_bucket{group="bad",le="+Inf"}', values: 0+100x15}
      - {series: 'kvshm_time_to_first_token_seconds_bucket{group="good",le="10"}', values: 0+995x15}
      - {series: 'kvshm_time_to_first_token_seconds_bucket{group="good",le="15"}', values: 0+1000x15}
      - {series: 'kvshm_time_to_first_token_seconds_bucket{group="good",le="+Inf"}', values: 0+1000x15}
      - {series: 'kvshm_time_to_first_token_seconds_bucket{group="idle",le="10"}', values: 0x15}
      - {series: 'kvshm_time_to_first_token_seconds_bucket{group="idle",le="15"}', values: 5x15}
      - {series: 'kvshm_time_to_first_token_seconds_bucket{group="idle",le="+Inf"}', values: 5x15}
    alert_rule_test:
      - {alertname: KvshmFirstTokenSlow, eval_time: 9m}
      - alertname: KvshmFirstTokenSlow
        eval_time: 13m
        exp_alerts:
          - exp_labels: {group: bad, severity: warning}
            exp_annotations:
              summary: Group bad takes 12.5s to the first token at p99.

  - name: steps are slow
    interval: 1m
    input_series:
      - {series: 'kvshm_step_duration_seconds_bucket{group="bad",le="2"}', values: 0+98x15}
      - {series: 'kvshm_step_duration_seconds_bucket{group="bad",le="3"}', values: 0+100x15}
      - {series: 'kvshm_step_duration_seconds_bucket{group="bad",le="+Inf"}', values: 0+100x15}
      - {series: 'kvshm_step_duration_seconds_bucket{group="good",le="2"}', values: 0+995x15}
      - {series: 'kvshm_step_duration_seconds_bucket{group="good",le="3"}', values: 0+1000x15}
      - {series: 'kvshm_step_duration_seconds_bucket{group="good",le="+Inf"}', values: 0+1000x15}
      - {series: 'kvshm_step_duration_seconds_bucket{group="idle",le="2"}', values: 0x15}
      - {series: 'kvshm_step_duration_seconds_bucket{group="idle",le="3"}', values: 5x15}
      - {series: 'kvshm_step_duration_seconds_bucket{group="idle",le="+Inf"}', values: 5x15}
    alert_rule_test:
      - {alertname: KvshmStepsSlow, eval_time: 9m}
      - alertname: KvshmStepsSlow
        eval_time: 13m
        exp_alerts:
          - exp_labels: {group: bad, severity: warning}
            exp_annotations:
              summary: Group bad takes 2.5s for a step at p99.

  - name: a store's server stays away
    interval: 1m
    input_series:
      - {series: 'kvshm_store_serving{store="bad"}', values: 0x9 1}
      - {series: 'kvshm_store_serving{store="restarted"}', values: 1 0x2 1x9}
    alert_rule_test:
      - {alertname: KvshmStoreDown, eval_time: 4m}
      - alertname: KvshmStoreDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {store: bad, severity: warning}
            exp_annotations:
              summary: Store bad has no running server.
      - {alertname: KvshmStoreDown, eval_time: 10m}

  - name: a running server cannot reach its remote
    interval: 1m
    input_series:
      - {series: 'kvshm_store_remote_up{store="bad"}', values: 0x9 1}
      - {series: 'kvshm_store_serving{store="bad"}', values: 1x10}
      - {series: 'kvshm_store_remote_up{store="good"}', values: 1 0x2 1x9}
      - {series: 'kvshm_store_serving{store="good"}', values: 1x10}
      - {series: 'kvshm_store_remote_up{store="dead"}', values: 0x10}
      - {series: 'kvshm_store_serving{store="dead"}', values: 0x10}
    alert_rule_test:
      - {alertname: KvshmStoreRemoteDown, eval_time: 4m}
      - alertname: KvshmStoreRemoteDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {store: bad, severity: warning}
            exp_annotations:
              summary: Store bad cannot reach its remote. `kvshm store stats` says why.
      - {alertname: KvshmStoreRemoteDown, eval_time: 10m}

  - name: a store finds a corrupt object
    interval: 1m
    input_series:
      - {series: 'kvshm_tier_corrupt_objects_total{store="bad",tier="disk"}', values: 0x2 1x20}
      - {series: 'kvshm_tier_corrupt_objects_total{store="bad",tier="remote"}', values: 0x22}
      - {series: 'kvshm_tier_corrupt_objects_total{store="healed",tier="disk"}', values: 7x22}
    alert_rule_test:
      - {alertname: KvshmStoreCorrupt, eval_time: 2m}
      - alertname: KvshmStoreCorrupt
        eval_time: 4m
        exp_alerts:
          - exp_labels: {store: bad, tier: disk, severity: warning}
            exp_annotations:
              summary: Store bad has found corrupt objects on its disk.
      - {alertname: KvshmStoreCorrupt, eval_time: 20m}
