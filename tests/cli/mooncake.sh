#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# The Mooncake traces, if $KVSHM_TRACES names a folder that has them (see docs/replay.md).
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

test_four_ranks_serve_the_whole_conversation_trace() {
    replay 0 "$conversation" -n 4 --blocks 65536
    figures completed=12031 prompt_tokens=144793823 output_tokens=4122048 mismatches=0 leaked_blocks=0
}

run_tests
