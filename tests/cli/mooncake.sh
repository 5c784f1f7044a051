#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# The Mooncake traces, if $KVSHM_TRACES names a folder that has them (see docs/traces.md).
# The hit counts are vllm.cpp's: the same decisions give exactly the same numbers.
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

conversation=${KVSHM_TRACES-}/conversation.jsonl
synthetic=${KVSHM_TRACES-}/synthetic.jsonl
[ -r "$conversation" ] && [ -r "$synthetic" ] || exit 77

hits() {
    replay 0 --prompts-only --max-seqs 1 --eviction lru --block-size 512 "${@:2}"
    figures hit_tokens="$1" mismatches=0
}

test_lru_hits_what_vllm_hits() {
    hits 6673408 "$conversation" --blocks 1024
    hits 13543936 "$conversation" --blocks 4096
    hits 39997952 "$conversation" --blocks 16384
    hits 53138432 "$conversation" --blocks 65536
    hits 5373952 "$synthetic" --blocks 1024
    hits 15863808 "$synthetic" --blocks 4096
    hits 33708544 "$synthetic" --blocks 16384
    hits 39802880 "$synthetic" --blocks 65536
    hits 5130944 "$conversation" --blocks 262144 --limit 2000 --block-size 16
}

# gain TRACE BLOCKS HUNDREDTHS: the least that adaptive eviction hits for each of LRU's hits.
gain() {
    expect 0 "$kvshm" size "$1" --blocks "$2" --json
    [ $((100 * $(figure adaptive))) -ge $(($3 * $(figure lru))) ] || fail "too few hits in $2 blocks"
}

test_adaptive_eviction_gains_on_lru() {
    gain "$conversation" 1024 170
    figures lru=6673408 clairvoyant=26796544
    replay 0 "$conversation" --prompts-only --max-seqs 1 --block-size 512 --blocks 1024
    [ "$(figure hit_tokens)" -ge $((6673408 * 17 / 10)) ] || fail "the default gains too little"
    gain "$conversation" 4096 170
    gain "$conversation" 65536 99
    gain "$synthetic" 1024 99
    figures lru=5373952 clairvoyant=16980480
    gain "$synthetic" 16384 99
}

# at_least HITS HUNDREDTHS ARGUMENT...: a replay hits that share of so many tokens.
at_least() {
    replay 0 "${@:3}"
    figures mismatches=0 leaked_blocks=0
    ((100 * $(figure hit_tokens) >= $2 * $1)) || fail "too few hits with ${*:3}"
}

test_windows_and_states_hit_almost_as_much_as_full_attention() {
    local roomy=("$conversation" --limit 2000 --blocks 3000k --group full)
    at_least 8070272 97 "${roomy[@]}" --group window=1024
    at_least 8070272 90 "${roomy[@]}" --group mamba,block-size=512
}

test_cache_aware_admission_gains_in_a_pool_that_running_sequences_fill() {
    local full=("$conversation" --limit 3000 --blocks 128k)
    replay 0 "${full[@]}"
    at_least "$(figure hit_tokens)" 150 "${full[@]}" --max-overtakes 64
}

test_a_host_tier_gains_on_lru_as_a_pool_does() {
    at_least 13543936 160 "$conversation" --prompts-only --max-seqs 1 --block-size 512 \
        --blocks 400 --host-blocks 4096
}

test_a_host_tier_hits_almost_as_much_as_a_pool_of_its_size() {
    replay 0 "$conversation" --prompts-only --max-seqs 1 --eviction lru --block-size 512 \
        --blocks 1024 --host-blocks 16384
    figures hit_tokens=40001024 loaded_tokens=33327616 mismatches=0 leaked_blocks=0
    replay 0 "$conversation" --limit 2000 -n 2 --blocks 16k --host-blocks 256k
    figures completed=2000 mismatches=0 leaked_blocks=0
    [ "$(figure hit_tokens)" -gt 5000000 ] || fail "the tier gains too little beside decoding"
}

# on_store GROUP TRACE: its hit tokens go to the file GROUP.
on_store() {
    "$kvshm" replay "$2" --device host --json --name "$name-$1" --block-size 512 --blocks 1024 \
        --prompts-only --store "$name" --model-id "${1%-*}" |
        jq -e 'select(.mismatches + .leaked_blocks == 0) | .hit_tokens' >"$1"
}

test_two_groups_on_one_store_hit_almost_as_much_as_one_that_serves_all() {
    start_store "$name" --memory 1G
    sed -n '1~2p' "$conversation" >odd.jsonl
    sed -n '2~2p' "$conversation" >even.jsonl
    on_store one "$conversation" || fail "one group has failed"
    stop_store "$name"
    "$kvshm" store rm "$name"
    start_store "$name" --memory 1G
    on_store two-odd odd.jsonl &
    on_store two-even even.jsonl || fail "the second of two groups has failed"
    wait $! || fail "the first of two groups has failed"
    ((100 * ($(<two-odd) + $(<two-even)) >= 95 * $(<one))) || fail "$(grep . one two-*)"
}

test_four_ranks_serve_the_whole_conversation_trace() {
    replay 0 "$conversation" -n 4 --blocks 65536
    figures completed=12031 prompt_tokens=144793823 output_tokens=4122048 mismatches=0 leaked_blocks=0
}

# kinds ARGUMENT...: with and without drafts, in a pool that must evict.
kinds() {
    local drafts
    for drafts in 0 3; do
        replay 0 "$conversation" --limit 2000 -n 2 --draft-tokens "$drafts" "$@"
        figures completed=2000 refused=0 mismatches=0 leaked_blocks=0
        positive hit_tokens
        positive evictions
    done
}

test_each_kind_serves_2000_requests_alone() {
    kinds --blocks 16k --group full
    kinds --blocks 16k --group window=1024
    kinds --blocks 16k --group chunked=2048
    kinds --blocks 1500 --group mamba,block-size=256
}

test_each_hybrid_serves_2000_requests() {
    kinds --blocks 16k --group full --group window=1024
    kinds --blocks 16k --group full --group chunked=2048
    kinds --blocks 4k --block-size 256 --hash-size 16 --group full --group mamba
    positive copied_blocks
    kinds --blocks 16k --group full --group window=1024 --group chunked=2048 \
        --group mamba,block-size=256
    positive preemptions
}

# stored ARGUMENT...: on a shared store, in a pool that must evict.
stored() {
    replay 0 "$conversation" --limit 2000 -n 2 --store "$name" --model-id "$*" "$@"
    figures completed=2000 refused=0 mismatches=0 leaked_blocks=0
    positive evictions
    positive loaded_tokens
}

test_checkpoints_compression_and_uncached_groups_serve_2000_requests_on_a_store() {
    start_store "$name" --memory 1G
    stored --blocks 4k --block-size 256 --hash-size 64 --group full --group mamba,checkpoint-align=16
    positive checkpoints
    stored --blocks 16k --group compressed=4,block-size=256 --group window=128,block-size=64 \
        --group window=8,block-size=4
    stored --blocks 16k --group compressed=2,block-size=64 --group circular=2,block-size=8 --draft-tokens 3
    stored --blocks 32k --group full --group cross
}

run_tests
