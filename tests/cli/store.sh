#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# kvshm store: serve, stats, check and rm.
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

no_store() {
    [ ! -e "/dev/shm/kvshm-store.$name" ] && [ ! -e "/dev/shm/kvshm-store-kv.$name" ]
}

is_served() {
    "$kvshm" store stats "$name" >out 2>err
}

is_not_served() {
    ! is_served
}

# refuses MESSAGE ARGUMENT...
refuses() {
    expect 2 "$kvshm" store "${@:2}"
    has err "$1"
    no_store || fail "objects were left in /dev/shm"
}

test_a_server_ends_with_0_on_a_signal_and_the_next_adopts_its_memory() {
    local signal starts=0
    for signal in TERM INT; do
        start_store "$name" --memory 4M
        expect 0 "$kvshm" store stats "$name" --json
        figures serving=true server_pid="${store_pids[$name]}" server_starts=$((++starts)) \
            capacity_bytes=4194304 clients=0 disk=null remote=null
        stop_store "$name" "$signal"
        has "$name.out" "Store \"$name\" is ready"
        [ "$(cat "$name.out" "$name.err" | wc -l)" = 1 ] || fail "it printed more than one line"
    done
    expect 0 "$kvshm" store rm "$name"
    no_store || fail "objects were left in /dev/shm"
}

test_stats_fails_without_a_running_server_and_still_shows_the_store() {
    expect 1 "$kvshm" store stats "$name"
    has err "does not exist"
    start_store "$name" --memory 4M
    kill -STOP "${store_pids[$name]}"
    eventually is_not_served
    has out "0 B of 4 MiB"
    has err "stopped"
    kill -CONT "${store_pids[$name]}"
    eventually is_served
    stop_store "$name" KILL
    expect 1 "$kvshm" store stats "$name" --json
    figures serving=false capacity_bytes=4194304
}

test_sizes_are_read_as_people_write_them() {
    local pair size
    for pair in 2m=2097152 1.5MiB=1572864 0.001G=1073152 3072k=3145728 1048576=1048576; do
        start_store "$name" --memory "${pair%=*}"
        expect 0 "$kvshm" store stats "$name" --json
        figures capacity_bytes="${pair#*=}"
        stop_store "$name"
    done
    expect 0 "$kvshm" store rm "$name"
    for size in "" 0 -1G 1GB "1 G" 1e9 0x10M 99999999T; do
        refuses "--memory takes a size such as 512M" serve "$name" --memory "$size"
    done
    refuses "the memory's size" serve "$name" --memory 64
    refuses 35184372088832 serve "$name" --memory 32T
}

test_bad_usage_names_its_cause_and_makes_no_store() {
    refuses "usage: kvshm store"
    refuses 'not "start"' start "$name"
    refuses "takes a store's name" serve --memory 4M
    refuses "takes a store's name" rm "$name" other
    refuses "needs --memory" serve "$name"
    refuses "go together" serve "$name" --memory 4M --disk disk
    refuses "go together" serve "$name" --memory 4M --disk-size 4M
    refuses "neither a tmpfs nor a hugetlbfs" serve "$name" --memory 4M --memory-dir /proc
    refuses "name" stats ../other
}

test_each_action_has_help() {
    local action
    for action in "" serve stats check rm; do
        expect 0 "$kvshm" store ${action:+"$action"} --help
        has out "usage: kvshm store $action"
    done
}

test_a_password_in_a_url_is_never_printed() {
    local words url=redis://kv:hunter2@127.0.0.1:1
    for words in "serve $name --memory 4M --remote $url" "serve $name --memory=4M --remote=$url" \
        "serve $name --memory 4M --remot=$url" "serve $name --memory 4M --url=$url" \
        "serve $name --memory --remote=$url" "serve --memory 4M --disk --remote $url" \
        "serve --memory 4M $url" "stats $name --remote=$url" "$url"; do
        # shellcheck disable=SC2086 # the words are to be split
        expect 2 "$kvshm" store $words
        ! grep hunter2 out err || fail "$words"
    done
}

test_a_running_store_refuses_a_second_server_and_rm() {
    start_store "$name" --memory 4M --disk disk --disk-size 8M
    expect 1 "$kvshm" store serve "$name" --memory 4M
    has err "a server that is running"
    expect 1 "$kvshm" store serve "$name-2" --memory 4M --disk disk --disk-size 8M
    has err "another server is using disk"
    expect 1 "$kvshm" store rm "$name"
    has err "a server that is running"
    expect 0 "$kvshm" store check "$name"
    has out "passes its check"
}

test_rm_leaves_the_disk() {
    start_store "$name" --memory 4M --disk disk --disk-size 8M
    stop_store "$name" KILL
    expect 0 "$kvshm" store check "$name"
    expect 0 "$kvshm" store rm "$name"
    no_store || fail "objects were left in /dev/shm"
    [ -n "$(ls disk)" ] || fail "the disk's files are gone"
    expect 1 "$kvshm" store rm "$name"
    has err "does not exist"
    expect 1 "$kvshm" store check "$name"
}

test_a_server_whose_memory_is_removed_ends_with_1() {
    local status=0
    start_store "$name" --memory 4M
    rm "/dev/shm/kvshm-store.$name" "/dev/shm/kvshm-store-kv.$name"
    wait "${store_pids[$name]}" || status=$?
    store_pids[$name]=none
    [ "$status" = 1 ] || fail "status $status, not 1"
    has "$name.err" "has been removed"
}

test_a_folders_name_stays_text() {
    start_store "$name" --memory 4M --disk $'d\e[2J"é%s\xff' --disk-size 8M
    expect 0 "$kvshm" store stats "$name"
    has out 'd?[2J"é%s?'
    expect 0 "$kvshm" store stats "$name" --json
    has out 'd?[2J\"é%s?"'
}

test_warnings_go_to_standard_error_and_into_stats() {
    start_store "$name" --memory 4M --disk disk --disk-size 8M
    stop_store "$name"
    expect 0 "$kvshm" store rm "$name"
    printf damage | dd of=disk/kvshm.index bs=1 seek=4192 conv=notrunc status=none
    start_store "$name" --memory 4M --disk disk --disk-size 8M
    has "$name.err" "kvshm: store \"$name\": "
    expect 0 "$kvshm" store stats "$name"
    has out "were damaged"
}

run_tests
