#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# kvshm size.
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

# Three prompts of one block and a token, in turn, three times.
write_loop() {
    local i
    for i in 1 2 3 1 2 3 1 2 3; do
        echo "{\"input_length\": 513, \"output_length\": 1, \"hash_ids\": [$i, 9$i]}"
    done >"$1"
}

test_the_counts_of_a_small_loop_are_exact() {
    write_loop loop.jsonl
    expect 0 "$kvshm" size loop.jsonl --blocks 4 --json
    figures requests=9 prompt_tokens=4617 lru=0 clairvoyant=1536
    expect 0 "$kvshm" size - --blocks 5 --token-bytes 1MiB --json <loop.jsonl
    figures lru=3072 adaptive=3072 clairvoyant=3072 gib=2.500
    expect 0 "$kvshm" size loop.jsonl --blocks 2
    has out "9 prompts do not fit"
}

test_lru_hits_what_a_replay_hits_and_adaptive_no_less() {
    local lru
    expect 0 "$kvshm" size --synthetic chat --blocks 1k --json
    lru=$(figure lru)
    [ "$(figure adaptive)" -ge "$lru" ] || fail "adaptive is behind"
    [ "$(figure clairvoyant)" -gt "$(figure adaptive)" ] || fail "the bound is none"
    replay 0 --synthetic chat --blocks 1k --prompts-only --max-seqs 1 --eviction lru
    figures hit_tokens="$lru"
}

test_the_plot_is_xml_whatever_the_trace_is_called() {
    local trace=$'<a&b>\xff\e.jsonl'
    write_loop "$trace"
    expect 0 "$kvshm" size "$trace" --plot plot.svg --token-bytes 128k
    has out "GiB"
    has plot.svg '&#60;a&#38;b&#62;??.jsonl'
    [ "$(grep -c "stroke-width='2'" plot.svg)" = 3 ] || fail "there are not three curves"
    expect 1 "$kvshm" size "$trace" --plot no/plot.svg
    has err "cannot write no/plot.svg"
}

test_bad_usage_is_refused_and_a_trace_is_never_overwritten() {
    write_loop loop.jsonl
    expect 2 "$kvshm" size
    expect 2 "$kvshm" size loop.jsonl --blocks 8,,16
    expect 2 "$kvshm" size loop.jsonl --blocks 1
    expect 2 "$kvshm" size loop.jsonl --blocks 64MiB
    expect 2 "$kvshm" size loop.jsonl --blocks 1k 2k
    has err commas
    expect 2 "$kvshm" size loop.jsonl --plot ./loop.jsonl
    has loop.jsonl hash_ids
    : >empty.jsonl
    expect 2 "$kvshm" size empty.jsonl
}

run_tests
