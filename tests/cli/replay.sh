#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# kvshm replay.
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

test_the_synthetic_workloads_complete() {
    replay 0 --synthetic chat -n 4 --limit 300
    figures ranks=4 requests=300 completed=300 mismatches=0 leaked_blocks=0 device=host
    positive hit_tokens
    replay 0 --synthetic=agent --limit=100 --blocks=8k
    figures completed=100 mismatches=0
    replay 0 --synthetic decode -n 2 --limit 8
    figures completed=8 prompt_tokens=16412 hit_tokens=0 output_tokens=4096
    # Each rank reads every token that was computed, which is all but each request's last.
    figures verified_tokens=$((2 * (16412 + 4096 - 8)))
}

test_a_small_pool_preempts_and_loses_nothing() {
    replay 0 --synthetic chat --limit 300
    local output_tokens
    output_tokens=$(figure output_tokens)
    replay 0 --synthetic chat --limit 300 -n 2 --blocks 600 --batch-tokens 500
    figures completed=300 output_tokens="$output_tokens" mismatches=0 leaked_blocks=0
    positive preemptions
}

test_groups_of_different_block_sizes_share_the_pool() {
    replay 0 --synthetic chat --limit 200 --blocks 900 --group full --group full,block-size=24
    figures completed=200 mismatches=0 leaked_blocks=0
    positive hit_tokens
    positive evictions
}

test_a_request_that_never_fits_is_counted_and_the_rest_run() {
    printf '{"input_length": %s, "output_length": %s}\n' 890 6 897 0 4000000000 1 890 7 5 5 >trace
    replay 0 trace --blocks 8 --block-size 128
    figures requests=5 completed=2 refused=3 prompt_tokens=895 output_tokens=11
    replay 0 trace --max-len 890 --prompts-only
    figures completed=3 refused=2 output_tokens=0
    expect 0 "$kvshm" replay trace --max-len 4 --device host
    has out "Refused   5, longer than"
    has out "the trace has no hash_ids"
}

test_the_verifier_catches_each_planted_fault() {
    local fault kvshm=$build/tests/cli/kvshm-faulty
    replay 0 --synthetic chat --limit 100 --max-seqs 8
    for fault in wrong-hit early-reuse stale-row; do
        KVSHM_FAULT=$fault replay 1 --synthetic chat --limit 100 --max-seqs 8
        positive mismatches
        has err "kvshm: rank 0: request"
    done
    KVSHM_FAULT=discord replay 1 --synthetic chat --limit 10 -n 2
    has err "rank 1 disagrees with the rank before it on step 1"
    KVSHM_FAULT=leak replay 1 --synthetic chat --limit 100 --max-seqs 8
    figures mismatches=0 leaked_blocks=1
}

start_slow_replay() {
    "$kvshm" replay --synthetic chat -n 4 --step-time 50 --device host --name "$name" >out 2>err &
    launcher=$!
    eventually test -e "$shm.sync"
}

test_an_interrupted_replay_leaves_nothing() {
    start_slow_replay
    mkdir second && (cd second && expect 1 "$kvshm" replay --synthetic chat --name "$name" &&
        has err "a live group has that name") || exit
    kill -INT "$launcher"
    ends_with 130
}

# Sets `victim` to the pid of this test's rank 2.
find_rank() {
    victim=$(grep -lsxz "KVSHM_NAME=$name" /proc/[0-9]*/environ | xargs -r grep -lsxz KVSHM_RANK=2)
    victim=${victim//[^0-9]/}
    [ -n "$victim" ]
}

test_a_killed_rank_fails_the_replay() {
    start_slow_replay
    eventually find_rank
    kill -KILL "$victim"
    crashes_with 1
    has err "pid $victim"
}

test_bad_options_exit_2_with_the_cause() {
    replay 2
    replay 2 --synthetic chat trace
    replay 2 --synthetic poetry
    replay 2 --synthetic chat --blocks 1
    has err "--blocks takes a whole number from 2"
    replay 2 --synthetic chat --blocks 64x
    replay 2 --synthetic chat --blocks 1.5
    replay 2 --synthetic chat --blocks
    replay 2 --synthetic chat --device tpu
    replay 2 --synthetic chat --eviction mru
    replay 2 --synthetic chat --group ring
    replay 2 --synthetic chat --group full,size=3
    replay 2 --synthetic chat --blocks 2 --group full --group full
    has err "one token needs 2"
    [ ! -s out ] || fail "an error printed a result"
}

# Sets `victim` to the pid of the leader, once some turns have ended.
find_leader_after_steps() {
    victim=$("$kvshm" inspect "$name" --json --brief 2>/dev/null | jq -e 'select(.committed > 20) | .leader.pid')
    [ -n "$victim" ]
}

test_sessions_keep_their_hits_when_the_leader_is_restarted() {
    local session turn
    for session in $(seq 8); do
        for turn in $(seq 10); do
            echo "{\"session_id\": $session, \"input_length\": 32, \"output_length\": 32, \"hash_ids\": [$turn, $session]}"
        done
    done >trace
    "$kvshm" replay trace -n 2 --draft-tokens 2 --step-time 10 --restart 1 --device host --name "$name" \
        --json >out 2>err &
    eventually find_leader_after_steps
    kill -KILL "$victim"
    ends_with 0
    figures completed=80 restarts=1 prompt_tokens=25600 output_tokens=2560 mismatches=0 leaked_blocks=0
    # Without the answers, the 8 sessions would hit 8 * (32 + 96 + ... + 544) tokens.
    [ "$(figure hit_tokens)" -gt 20736 ] || fail "the turns do not hit the answers"
}

test_the_cuda_back_end_serves_a_replay_on_the_stand_in_driver() {
    export LD_LIBRARY_PATH=$build/tests/workers/fake
    if [ "$HAVE_CUDA_KERNEL" = no ]; then
        expect 1 "$kvshm" replay --synthetic chat --device cuda --name "$name"
        # The rank fails before it attaches, so the leader may not have made the group yet.
        no_objects || "$kvshm" rm "$name" || fail "the group cannot be removed"
        has err "built without nvcc"
        return
    fi
    replay 0 --synthetic chat --limit 40 -n 3 --blocks 400 --device auto
    figures device=cuda completed=40 mismatches=0
    expect 0 "$build/tests/gpu/gpu-check" compare
    has out "steps are the same"
}

run_tests
