#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# The commands that look into a group.
top=$(cd "${BASH_SOURCE%/*}/../.." && pwd)
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

is_serving() {
    "$kvshm" inspect "$name" --json >out 2>err && [ "$(figure used_rows)" -gt 0 ]
}

start_group() {
    "$kvshm" replay --synthetic chat -n 2 --step-time 20 --device host --name "$name" --blocks 4k \
        --max-seqs 4 --group full --group window=64 >log 2>&1 &
    launcher=$!
    trap 'kill "$launcher" 2>/dev/null; wait; "$kvshm" rm "$name" 2>/dev/null' EXIT
    eventually is_serving
}

pid_of_rank() {
    sed -n "s/.*\"rank\": $1, \"pid\": \([0-9]*\).*/\1/p" out
}

test_a_live_group_is_listed_probed_shown_and_audited() {
    start_group
    [ $(($(figure active) + $(figure cached) + $(figure empty))) = 4095 ] || fail "the blocks do not add up"
    figures name="$name" format=2 total=4095 alive=true
    has out '"leader": { "pid": '
    expect 0 "$kvshm" ls
    grep -qE "^$name +healthy" out || fail "it is not listed"
    expect 0 "$kvshm" ls --json
    has out "{ \"name\": \"$name\""
    expect 0 "$kvshm" health "$name"
    expect 0 "$kvshm" check "$name"
    has out "passes its audit"
    expect 0 "$kvshm" inspect "$name"
    has out "Group 1   window of 64 tokens"
    expect 0 "$kvshm" top "$name"
    has out "# active   + cached   . empty"
    expect 1 "$kvshm" rm "$name"
    has err "it is live"
}

test_a_group_is_not_ready_before_its_ranks_are() {
    "$kvshm" run -n 1 --name "$name" --leader "'$build/examples/leader'" -- sleep 600 &
    launcher=$!
    trap 'kill "$launcher"; wait' EXIT
    eventually "$kvshm" health "$name" >out 2>err
    expect 1 "$kvshm" health "$name" --ready
    has err "not ready: rank 0 has not attached"
    kill "$launcher"
    wait
    start_group
    eventually "$kvshm" health "$name" --ready >out
    has out "is ready"
}

test_a_brief_report_says_what_it_lacks() {
    start_group
    expect 0 "$kvshm" dump "$name" saved --brief
    expect 0 "$kvshm" inspect saved --json
    figures findings=null sequences=null ready=true
    expect 0 "$kvshm" inspect "$name" --brief
    has out "no sequences and no audit"
    expect 2 "$kvshm" inspect saved --request 1
    expect 2 "$kvshm" check saved
}

test_metrics_are_what_prometheus_takes() {
    start_group
    expect 0 "$kvshm" metrics "$name"
    has out "kvshm_healthy{group=\"$name\"} 1"
    has out "kvshm_rank_alive{group=\"$name\",rank=\"1\"} 1"
    ! grep -vE '^(# (HELP|TYPE) kvshm_[a-z_]+ .+|kvshm_[a-z_]+\{[^}]*\} [0-9.]+)$' out || fail "a line is malformed"
    ! command -v promtool >/dev/null || promtool check metrics <out || fail "promtool refuses them"
}

is_marked() {
    "$kvshm" top "$name" >out && grep -qE "^> +1 +$1 .*<- behind" out
}

test_top_marks_the_rank_that_lags() {
    start_group
    local pid
    pid=$(pid_of_rank 1)
    kill -STOP "$pid"
    eventually is_marked "$pid"
    kill -CONT "$pid"
}

test_top_on_a_terminal_leaves_it_as_it_was() {
    command -v script >/dev/null || return 0
    start_group
    echo q | expect 0 script -qec "'$kvshm' top $name" /dev/null || exit
    has out $'\e[?1049h'
    has out "is healthy"
    has out $'\e[?25h\e[?1049l'
}

test_a_crashed_group_stays_for_a_post_mortem_and_its_dump_for_good() {
    start_group
    kill -KILL "$(pid_of_rank 1)"
    wait "$launcher" && fail "the replay went on"
    has log "kvshm inspect $name"
    expect 1 "$kvshm" health "$name"
    has err "is dead"
    expect 0 "$kvshm" inspect "$name" --json
    figures alive=false
    local request
    request=$(figure request_id)

    expect 0 "$kvshm" dump "$name" saved
    expect 0 "$kvshm" inspect "$name" --request "$request"
    mv out before
    expect 0 "$kvshm" rm "$name"
    no_objects || fail "objects were left in /dev/shm"
    expect 0 "$kvshm" inspect saved --request "$request"
    cmp before out || fail "the dump shows other rows"
    expect 0 "$kvshm" inspect ./saved --request "$request" --json
    expect 0 "$kvshm" inspect saved --block "$(sed 's/.*"blocks": \[ \[ \([0-9]*\).*/\1/' out)"
    has out "request $request (running), in cell 0"
    expect 1 "$kvshm" inspect saved --request 99999
    expect 2 "$kvshm" inspect saved --block 4096
    expect 0 "$kvshm" inspect <(cat saved)
    has out "is dead, as of"
}

test_check_exits_1_on_a_damaged_group() {
    start_group
    kill -KILL "$(pid_of_rank 0)"
    wait "$launcher"
    # The end of the segment has the second group's table.
    head -c 64k /dev/zero | tr '\0' '\1' |
        dd of="$shm" bs=64k seek=$(($(stat -c %s "$shm") / 65536 - 1)) conv=notrunc status=none
    expect 1 "$kvshm" check "$name"
    has out "breaks these invariants"
    expect 0 "$kvshm" dump "$name" saved
    expect 1 "$kvshm" check saved --json
    has out '"invariant": "rows"'
}

test_an_inspector_in_another_pid_namespace_sees_who_lives() {
    local elsewhere=(unshare --map-current-user --pid --fork --mount-proc "$kvshm")
    "${elsewhere[@]}" --version >/dev/null 2>&1 || return 0
    start_group
    expect 0 "${elsewhere[@]}" health "$name"
    expect 0 "${elsewhere[@]}" check "$name"
    expect 0 "${elsewhere[@]}" inspect "$name" --json
    figures alive=true
    kill -KILL "$(pid_of_rank 1)"
    wait "$launcher"
    expect 1 "${elsewhere[@]}" health "$name"
}

test_what_is_no_group_and_no_dump_is_explained() {
    local command
    for command in health top metrics inspect check rm; do
        expect 1 "$kvshm" "$command" "$name"
        has err "there is no such group"
        expect 2 "$kvshm" "$command"
    done
    for command in ls health top metrics inspect check dump rm; do
        expect 0 "$kvshm" "$command" --help
        has out "usage: kvshm $command"
    done
    expect 2 "$kvshm" rm ../x
    expect 2 "$kvshm" check ./missing
    : >empty
    expect 2 "$kvshm" check empty
    has err "it is empty"
    expect 2 "$kvshm" inspect /dev/zero
    has err "not a kvshm dump"
    echo | gzip >packed
    expect 2 "$kvshm" inspect packed
    has err "gunzip"
}

# Later releases may add keys, but every value must still be there.
test_a_dump_of_format_1_opens_whole() {
    local sample=$top/tests/inspect/format-1 block
    for block in "" 2 15 16; do
        expect 0 "$kvshm" inspect "$sample.dump" --json ${block:+--block "$block"}
        cat out >>read.json
    done
    diff --minimal <(tr -s ' ,{}[]' '\n' <"$sample.json") <(tr -s ' ,{}[]' '\n' <read.json) >out
    ! grep -q '^<' out || fail "values were lost or changed"
    expect 1 "$kvshm" check "$sample.dump"
    has out "block 2 counts 2 holds"
    expect 0 "$kvshm" inspect "$sample.dump" --json
    figures step_time=null first_token_time=null
    expect 0 "$kvshm" inspect "$sample.dump"
    ! grep -qE '^  (Queue|Times)' out || fail "it shows figures that the dump does not have"
}

run_tests
