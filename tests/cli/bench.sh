#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# kvshm bench: that it does the work and reports it. No time is judged here.
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

are_times() {
    local key
    for key; do
        [[ $(figure "$key") =~ ^[0-9]+\.[0-9]+$ ]] || fail "$key is no time"
    done
}

test_decode_runs_on_a_fresh_and_on_an_aged_pool() {
    expect 0 "$kvshm" bench decode --seqs 16 --max-len 4k --blocks 4k --json
    positive upload_bytes
    are_times manager_us manager_p99_us step_us step_p99_us scheduled_us scheduled_p99_us hash_only_us
    expect 0 "$kvshm" bench decode --seqs 64 --max-len 4k --blocks 12k --aged -n 2
    has out "Whole step with ranks"
}

test_decode_runs_with_a_window_drafts_a_connector_and_descriptors() {
    local plain options
    expect 0 "$kvshm" bench decode --seqs 16 --max-len 8k --blocks 16k --json
    plain=$(figure upload_bytes)
    for options in "--window 64" "--drafts 3" "--window 64 --drafts 3 --connector --poll -n 2"; do
        # shellcheck disable=SC2086 # several words
        expect 0 "$kvshm" bench decode --seqs 16 --max-len 8k --blocks 16k --json $options
        are_times manager_mean_us step_mean_us scheduled_mean_us loop_us loop_mean_us
        [ "$(figure upload_bytes)" -gt "$plain" ] || fail "$options changed no more cells"
    done
    expect 2 "$kvshm" bench handoff --drafts 3
}

test_admit_hits_all_but_the_last_block_when_warm() {
    expect 0 "$kvshm" bench admit --blocks 4k --json
    figures warm_hit_tokens=32752
    are_times cold_us warm_us hash_only_us
}

test_handoff_has_a_floor_that_spins_or_sleeps() {
    local pace
    for pace in 0 0.1; do
        expect 0 "$kvshm" bench handoff --seqs 16 --max-len 4k --blocks 4k --pace "$pace" --json
        are_times round_trip_us floor_us
    done
}

test_a_workload_that_cannot_run_is_refused() {
    expect 2 "$kvshm" bench decode --max-len 100
    has err "--max-len must be at least 2816"
    expect 2 "$kvshm" bench decode --blocks 100
    expect 2 "$kvshm" bench admit --blocks 100
    expect 2 "$kvshm" bench admit --pace 5
    expect 2 "$kvshm" bench prefill
    has err "decode, admit or handoff"
}

run_tests
