#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# kvshm events. tests/cli/publish_test.c and tests/routers/ check what it publishes.
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

start_slow_replay() {
    "$kvshm" replay --synthetic chat --step-time 20 --device host --name "$name" "$@" >log 2>&1 &
    launcher=$!
    trap 'kill "$launcher" 2>/dev/null' EXIT
}

stop_replay() {
    kill -TERM "$launcher"
    wait "$launcher"
    no_objects || fail "objects were left in /dev/shm"
}

test_a_replay_is_followed_as_json_lines_until_a_signal() {
    start_slow_replay --events 64k --blocks 600
    "$kvshm" events "$name" --wait 60 >out 2>err &
    local reader=$!
    eventually grep -qE '^\{"event":"removed","group":0,"key":"[0-9a-f]{64}","medium":"GPU"\}$' out
    kill -TERM "$reader"
    wait "$reader" || fail "status $?"
    [ "$(head -n 1 out)" = '{"event":"snapshot","lost":0}' ] || fail "no snapshot came first"
    grep -qE '"parent":null,"kind":"full","first_token":0,"tokens":\[([0-9]+,){15}[0-9]+\]\}$' out ||
        fail "no first block was stored"
    stop_replay
}

test_each_tier_of_a_store_has_vllms_medium() {
    local medium
    start_store "$name" --memory 1M --disk disk --disk-size 2M
    start_slow_replay --events 64k --blocks 600 --store "$name" --model-id m
    trap 'kill "$launcher" 2>/dev/null; remove_stores' EXIT
    "$kvshm" events "$name" --wait 60 >out 2>err &
    for medium in CPU STORAGE; do
        eventually grep -qE "\"removed\",.*\"medium\":\"$medium\"\}$" out
        has out "\"medium\":\"$medium\",\"parent\":null,\"kind\":\"full\",\"first_token\":0,\"tokens\":[]}"
    done
    stop_replay
}

test_the_death_of_the_leader_exits_1() {
    start_slow_replay --events 1k
    "$kvshm" events "$name" --wait 60 >out 2>err &
    local reader=$! status=0
    eventually grep -q stored out
    stop_replay
    wait "$reader" || status=$?
    [ "$status" = 1 ] || fail "status $status"
    has err "died"
}

test_what_cannot_be_followed_is_explained() {
    expect 2 "$kvshm" events
    expect 1 "$kvshm" events "$name"
    has err "there is no such group"
    replay 2 --synthetic chat --events 64 --no-caching
    start_slow_replay
    expect 2 "$kvshm" events "$name" --wait 60
    has err "they are off"
    stop_replay
}

test_an_endpoint_that_cannot_be_bound_is_explained() {
    start_slow_replay --events 64
    if [ "$HAVE_ZMQ" = yes ]; then
        expect 2 "$kvshm" events "$name" --wait 60 --endpoint 5557
        has err 'cannot bind "5557"'
        expect 2 "$kvshm" events "$name" --connect 5557
        has err 'cannot connect to "5557"'
        expect 1 "$kvshm" events "$name" --endpoint "ipc://$PWD/live" --replay-endpoint "ipc://$PWD/no/such"
    else
        expect 1 "$kvshm" events "$name" --wait 60 --zmq
        has err "built without libzmq"
    fi
    stop_replay
}

run_tests
