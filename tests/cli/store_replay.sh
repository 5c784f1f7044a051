#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# Worker groups on a store whose tiers fail. Each replay verifies all the KV that it reads.
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

chat=(--synthetic chat --limit 150 --blocks 700 --max-seqs 8 -n 2)
disk=(--memory 16M --disk disk --disk-size 96M)

# on_store STORE ARGUMENT...: every request must complete, with the right KV.
on_store() {
    replay 0 "${chat[@]}" --store "$1" --model-id model "${@:2}"
    is_right
}

is_right() {
    figures completed=150 mismatches=0 leaked_blocks=0
}

# is STORE FILTER: of its stats.
is() {
    "$kvshm" store stats "$1" --json | jq -e "$2" >/dev/null
}

settle() {
    eventually is "$1" '.reserved_objects == 0 and .queued_objects == 0'
    "$kvshm" store check "$1" >/dev/null 2>&1 || [ -n "${2-}" ] || fail "the store fails its check"
}

# Kill the server, and remove its shared memory.
lose() {
    stop_store "$1" KILL
    "$kvshm" store rm "$1"
}

# hits_share LEAST MOST: in hundredths of the prompts.
hits_share() {
    local share=$((100 * $(figure hit_tokens) / $(figure prompt_tokens)))
    ((share >= $1 && share <= $2)) || fail "$share% of the prompts hit, not $1% to $2%"
}

test_a_group_needs_a_model_but_not_a_store_that_exists() {
    replay 2 "${chat[@]}" --store "$name"
    has err "add --model-id"
    replay 2 "${chat[@]}" --store a/b --model-id model
    replay 2 "${chat[@]}" --store "$name" --model-id model --host-blocks 8
    replay 2 "${chat[@]}" --token-bytes 6
    on_store "$name"
    has err "does not exist"
    start_store "$name" --memory 1M
    on_store "$name" --token-bytes 8k
    has err "an eighth of its memory"
}

test_each_stage_loads_its_own_part_of_each_cache_group() {
    local pipeline=(-n 6 --stages 3 --blocks 2k --prompts-only --group "full,stage=0,stage=2"
        --group "window=100,stage=1" --group "mamba,block-size=64,stage=1,stage=2")

    start_store "$name" --memory 256M
    on_store "$name" "${pipeline[@]}"
    on_store "$name" "${pipeline[@]}"
    hits_share 90 100
}

test_only_the_same_model_pages_and_ranks_hit() {
    local other own

    replay 0 "${chat[@]}" --prompts-only --blocks 64k --max-seqs 1
    own=$(figure hit_tokens)

    start_store "$name" --memory 256M
    on_store "$name" --prompts-only --blocks 64k --max-seqs 1
    for other in "--model-id other" "--token-bytes 8" "-n 3" "--stages 2"; do
        # shellcheck disable=SC2086
        on_store "$name" --prompts-only --blocks 64k --max-seqs 1 $other
        figures loaded_tokens=0 hit_tokens="$own"
    done
    on_store "$name" --prompts-only
    hits_share 98 100
}

test_every_kind_starts_again_from_disk() {
    local kinds

    for kinds in "" "--token-bytes 256 --draft-tokens 2" "--group full --group window=200" \
        "--group full --group chunked=256" "--group full,cp-ranks=2" \
        "--group full,block-size=128 --group mamba,block-size=128 --hash-size 16"; do
        start_store "$name" --memory 128M --disk disk --disk-size 256M
        # shellcheck disable=SC2086
        on_store "$name" --blocks 1500 $kinds
        settle "$name"
        lose "$name"
        start_store "$name" --memory 128M --disk disk --disk-size 256M
        # shellcheck disable=SC2086
        on_store "$name" --blocks 1500 $kinds
        hits_share 95 100
        lose "$name"
        rm -r disk
    done
}

# scribble FILE COUNT BYTES SPAN: overwrite that many bytes at so many places, the same each time.
scribble() {
    local i
    RANDOM=1
    for ((i = 0; i < $2; i++)); do
        head -c "$3" /dev/zero | tr '\0' '\252' |
            dd of="$1" bs="$3" seek=$((RANDOM * 4096 % $4)) oflag=seek_bytes conv=notrunc status=none
    done
}

test_damaged_files_cost_only_hits() {
    local damage

    for damage in "scribble disk/kvshm.data 100 1 16000000" "scribble disk/kvshm.data 9 99999 16000000" \
        "scribble disk/kvshm.index 50 1 300000" "truncate -s 5000001 disk/kvshm.data" \
        "truncate -s 100001 disk/kvshm.index"; do
        start_store "$name" "${disk[@]}"
        on_store "$name"
        settle "$name"
        lose "$name"
        $damage
        start_store "$name" "${disk[@]}"
        on_store "$name"
        hits_share 1 98
        settle "$name" "but for objects that nobody has read"
        [ "${damage%% *}" = truncate ] || is "$name" '.disk.corrupt_objects > 0' ||
            fail "no damage was found after: $damage"
        lose "$name"
        rm -r disk
    done
}

test_a_disk_that_fills_up_or_shrinks_while_it_serves_costs_only_hits() {
    start_store "$name" "${disk[@]}" --eviction lru # or the memory keeps all that is hit
    prlimit --pid "${store_pids[$name]}" --fsize=4000000
    on_store "$name"
    truncate -s 1000000 disk/kvshm.data
    on_store "$name"
    settle "$name" "but for objects that nobody has read"
    is "$name" '.disk.errors > 0 and .disk.corrupt_objects > 0' || fail "the disk has not failed"
}

# during ACTION...: run it once a slow replay on the store has saved something.
during() {
    local writes
    writes=$("$kvshm" store stats "$name" --json | jq .memory.writes)
    "$kvshm" replay --device host --name "$name" --json "${chat[@]}" --step-time 0.5 \
        --store "$name" --model-id model >out 2>err &
    local pid=$!
    eventually is "$name" ".memory.writes > $writes + 300"
    "$@"
    wait $pid || fail "the replay has failed after: $*"
    is_right
}

test_a_stopped_server_holds_up_no_request() {
    start_store "$name" "${disk[@]}"
    during kill -STOP "${store_pids[$name]}"
    has err "server is not running"
    kill -CONT "${store_pids[$name]}"
    settle "$name"
}

with_remote() {
    start_remote "$@"
    port=${url%%,*}
    port=${port##*:}
    start_store "$name" --memory 64M --remote "$url"
}

test_a_second_store_hits_through_a_cluster_that_then_fails_over() {
    with_remote cluster 1
    on_store "$name"
    settle "$name"
    start_store "$name-2" --memory 64M --remote "$url"
    on_store "$name-2"
    hits_share 98 100

    eventually is_replicated
    chat+=(--token-bytes 8)
    during kill -KILL "$(cat "remote/$port.pid")"
    eventually has_failed_over
    lose "$name"
    lose "$name-2"
    start_store "$name" --memory 64M --remote "$url"
    on_store "$name" --token-bytes 4
    hits_share 90 100
    settle "$name"
}

# A replica whose link is up can still wait a second for its first key.
is_replicated() {
    local replica
    replica=$("$servers" cli "$port" info replication | sed -n 's/^slave0:.*,port=\([0-9]*\).*/\1/p')
    [ "$("$servers" cli "$replica" dbsize)" = "$("$servers" cli "$port" dbsize)" ]
}

has_failed_over() {
    "$servers" cli "${url##*:}" cluster nodes >listed
    [ "$(grep master listed | grep -vc fail)" = 3 ] && grep -q 'master,fail ' listed
}

test_a_remote_that_is_slow_or_gone_holds_up_no_request_and_is_picked_up_again() {
    with_remote single
    during kill -STOP "$(cat "remote/$port.pid")"
    eventually is "$name" '.remote.up | not'
    kill -CONT "$(cat "remote/$port.pid")"
    eventually is "$name" .remote.up
    chat+=(--token-bytes 8)
    during kill -KILL "$(cat "remote/$port.pid")"
    "$servers" restart remote "$port"
    eventually is "$name" .remote.up
    on_store "$name"
    settle "$name"
    lose "$name"
    start_store "$name" --memory 64M --remote "$url"
    on_store "$name"
    hits_share 98 100
}

test_host_blocks_work_within_64_mib_of_dev_shm() {
    unshare -rm true 2>/dev/null || return 0
    # shellcheck disable=SC2016
    expect 0 unshare -rm sh -c 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"' sh \
        "$kvshm" replay --device host --json "${chat[@]}" --host-blocks 1M --token-bytes 1k
    is_right
    positive loaded_tokens
}

run_tests
