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

# left_nothing PID: of kvshm bench store, which has had this folder's tmp.
left_nothing() {
    [ -z "$(ls tmp)" ] || fail "it left $(ls tmp)"
    ! compgen -G "/dev/shm/kvshm-store*.bench-$1-*" || fail "it left its store"
}

test_store_times_memory_disk_and_a_restart_and_leaves_nothing() {
    mkdir tmp
    TMPDIR=$PWD/tmp "$kvshm" bench store --data 16M --objects 1000 --json >out 2>err &
    wait $! || fail "status $?"
    left_nothing $!
    figures data_bytes=16777216 object_bytes=2097152 restart_objects=1000
    are_times lookup_us memcpy_gb_s put_gb_s get_gb_s first_put_gb_s first_get_gb_s disk_get_gb_s \
        restart_s disk_lookup_us
    expect 0 "$kvshm" bench store --data 33M --objects 2 --disk tmp
    has out "Objects of 64 KiB, in batches of 64"
    has out "2 objects of 4 KiB on disk"
}

test_store_leaves_nothing_when_it_is_interrupted() {
    mkdir tmp
    "$kvshm" bench store --data 16M --objects 100k --disk tmp >out 2>err &
    eventually compgen -G "tmp/*/*" >/dev/null
    kill $!
    ends_with 143
    left_nothing $!
    [ ! -s err ] || fail "it complained"
}

test_a_workload_that_cannot_run_is_refused() {
    expect 2 "$kvshm" bench decode --max-len 100
    has err "--max-len must be at least 2816"
    expect 2 "$kvshm" bench decode --blocks 100
    expect 2 "$kvshm" bench admit --blocks 100
    expect 2 "$kvshm" bench admit --pace 5
    expect 2 "$kvshm" bench store --seqs 4
    expect 2 "$kvshm" bench store --data 1M
    expect 2 "$kvshm" bench decode --data 1G
    expect 1 "$kvshm" bench store --disk absent
    has err "cannot make a folder in absent"
    expect 2 "$kvshm" bench prefill
    has err "decode, admit, handoff or store"
}

run_tests
