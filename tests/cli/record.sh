#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# kvshm record, on the groups of kvshm replay.
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

start_replay() {
    "$kvshm" replay --synthetic chat --device host --name "$name" --json "$@" >log 2>&1 &
    launcher=$!
    trap 'kill "$launcher" 2>/dev/null' EXIT
}

start_recorder() {
    "$kvshm" record "$name" --wait 60 >recording 2>report &
    recorder=$!
    eventually grep -qs '"timestamp"' recording
}

stop_replay() {
    kill -TERM "$launcher"
    wait "$launcher"
    no_objects || fail "objects were left in /dev/shm"
}

# of_rows KEY JQ_FILTER: applied to the array of the recording's rows that have that key.
of_rows() {
    jq -s "map(select(has(\"$1\"))) | $2" recording
}

test_a_recording_is_a_trace_with_the_engine_and_its_steps() {
    start_replay --step-time 1 --limit 200 --max-seqs 16 --blocks 4k --group full --group window=256,block-size=32
    start_recorder
    wait "$launcher" || fail "the replay has failed"
    wait "$recorder" || fail "status $?"
    has report "and $(of_rows step_ms length | sed -E ':a; s/([0-9])([0-9]{3})(,|$)/\1,\2\3/; ta') steps"
    ! grep -q "still open" report || fail "it misses requests of a group that has served all"
    has recording '"groups": [ "full,block-size=16", "window=256,block-size=32" ]'
    [ "$(tail -n 1 recording)" = '{ "lost_requests": 0, "lost_steps": 0 }' ] || fail "no last row"
    [ "$(of_rows step_ms 'map(.step_ms) | add / length >= 1')" = true ] || fail "steps are too short"

    replay 0 recording
    figures requests="$(of_rows timestamp length)" tokens_per_id=16 \
        prompt_tokens="$(of_rows timestamp 'map(.input_length) | add')" \
        output_tokens="$(of_rows timestamp 'map(.output_length) | add')"
    expect 0 "$kvshm" size recording --replicas 1 --json
    jq -e '.runs[0].blocks == 4096 and .fit.steps > 100 and .recorded.hit_percent > 40 and
        (.runs[0].hit_percent - .recorded.hit_percent | fabs) < 10' out >/dev/null ||
        fail "the simulation is not that of the recorded engine"
}

test_a_recording_ends_at_a_signal_a_count_or_a_time() {
    start_replay --step-time 1 --max-seqs 16
    start_recorder
    expect 1 "$kvshm" record "$name"
    has err "another process is recording it"
    kill -TERM "$recorder"
    wait "$recorder" || fail "status $?"
    has recording lost_requests
    has report "requests that were still open"

    expect 0 "$kvshm" record "$name" --requests 2
    [ "$(grep -c timestamp out)" = 2 ] || fail "there are not two requests"
    expect 0 "$kvshm" record "$name" --seconds 0.1
    has out lost_requests
    expect 1 bash -c "'$kvshm' record '$name' >/dev/full"
    stop_replay
    expect 1 "$kvshm" record "$name"
    has err "no such group"
}

has_more_requests_than() {
    [ "$(grep -c timestamp recording)" -gt "$1" ]
}

test_a_recording_goes_on_under_a_new_leader() {
    start_replay --step-time 1 --max-seqs 16 --restart 1
    start_recorder
    expect 0 "$kvshm" inspect "$name" --json
    kill -KILL "$(jq .leader.pid out)"
    eventually has_more_requests_than $(($(grep -c timestamp recording) + 20))
    kill -TERM "$recorder"
    wait "$recorder" || fail "status $?"
    has report "the leader was replaced"
    stop_replay
}

test_a_stopped_recorder_holds_nobody_up() {
    start_replay --step-time 1 --max-seqs 16 --limit 200
    start_recorder
    kill -STOP "$recorder"
    wait "$launcher" || fail "the replay has failed"
    kill -CONT "$recorder"
    wait "$recorder" || fail "status $?"
    has recording lost_requests
}

run_tests
