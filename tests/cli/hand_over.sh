#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# kvshm hand-over. tests/python/test_ending.py has the leaders that hand over by themselves.
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

# in_background COMMAND...: until the group is healthy.
in_background() {
    "$@" >result 2>log &
    launcher=$!
    trap 'kill "$launcher" 2>/dev/null; wait; "$kvshm" rm "$name" 2>/dev/null' EXIT
    eventually "$kvshm" health "$name" >out 2>err
}

rank_pids() {
    "$kvshm" inspect "$name" --json --brief | grep -oE '"rank": [0-9]+, "pid": [0-9]+'
}

test_a_replay_without_restarts_goes_on_through_hand_overs_on_the_same_ranks() {
    local before
    in_background "$kvshm" replay --synthetic chat --limit 60 -n 2 --blocks 4k --max-seqs 4 \
        --step-time 1 --host-blocks 1k --device host --name "$name" --json
    eventually "$kvshm" health "$name" --ready >out 2>err
    before=$(rank_pids)
    expect 0 "$kvshm" hand-over "$name"
    expect 0 "$kvshm" hand-over "$name"
    has out "has a new leader"
    [ "$(rank_pids)" = "$before" ] || fail "a rank was restarted"
    ends_with 0
    cp result out
    figures completed=60 restarts=0 mismatches=0 leaked_blocks=0
    [ "$(grep -c "has handed the group over" log)" = 2 ] || fail "$(cat log)"
}

test_a_group_that_is_starting_or_has_no_launcher_for_its_leader_is_refused() {
    in_background "$kvshm" run -n 1 --name "$name" --leader "'$build/examples/leader'" -- sleep 600
    expect 1 "$kvshm" hand-over "$name"
    has err "has not attached"
    kill "$launcher"
    ends_with 143

    in_background "$kvshm" run -n 1 --name "$name" -- "$build/examples/leader"
    expect 2 "$kvshm" hand-over "$name"
    has err "no launcher would start a successor"
    expect 1 "$kvshm" hand-over "$name-absent"
}

run_tests
