#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# kvshm replay with the other cache kinds, and with drafts.
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

all_kinds=(--group full --group window=200 --group chunked=256 --group compressed=4
    --group "mamba,block-size=64,checkpoint-align=1" --group "circular=4,block-size=8")

chat() {
    replay 0 --synthetic chat --limit 150 -n 2 "$@"
    figures completed=150 mismatches=0 leaked_blocks=0
}

test_each_kind_is_verified_alone() {
    local group
    for group in window=200 chunked=250 compressed=4 mamba mamba,checkpoint-align=1; do
        chat --blocks 200 --batch-tokens 500 --group "$group"
        positive hit_tokens
        positive verified_tokens
    done
    for group in cross=700 circular=4; do
        chat --blocks 300 --group "$group"
        figures hit_tokens=0
        positive verified_tokens
    done
}

test_groups_without_keys_leave_the_others_cached() {
    chat --group full
    local hit_tokens
    hit_tokens=$(figure hit_tokens)
    chat --group compressed=4 --group circular=4,block-size=8
    figures hit_tokens="$hit_tokens"
    chat --group full --group cross=700 --blocks 500 --host-blocks 64k
    positive loaded_tokens
    [ "$(figure hit_tokens)" -lt "$hit_tokens" ] || fail "other encoder inputs hit as well"
}

test_checkpoints_halve_the_steps_and_keep_nearly_all_hits() {
    local model=(--block-size 128 --hash-size 16 --group full --prompts-only --max-seqs 1)
    chat "${model[@]}" --group mamba
    local hit_tokens steps
    hit_tokens=$(figure hit_tokens) steps=$(figure steps)
    chat "${model[@]}" --group mamba,checkpoint-align=1
    positive checkpoints
    [ "$(figure hit_tokens)" -ge $((hit_tokens * 98 / 100)) ] || fail "they lose hits"
    [ "$(figure steps)" -lt $((steps / 2)) ] || fail "they save too few steps"
}

test_drafts_change_the_steps_but_not_the_output() {
    chat --blocks 1500 --batch-tokens 500 "${all_kinds[@]}"
    local output_tokens steps
    output_tokens=$(figure output_tokens) steps=$(figure steps)
    chat --blocks 1500 --batch-tokens 500 "${all_kinds[@]}" --draft-tokens 4 --keep-every all
    figures output_tokens="$output_tokens"
    positive accepted_tokens
    positive preemptions
    positive copied_blocks
    [ "$(figure accepted_tokens)" -lt "$(figure drafted_tokens)" ] || fail "no draft was rejected"
    [ "$(figure steps)" -lt "$steps" ] || fail "drafts saved no step"
}

test_hits_inside_blocks_are_longer() {
    chat --block-size 256 --group full --group mamba --blocks 2k
    local hit_tokens
    hit_tokens=$(figure hit_tokens)
    chat --block-size 256 --group full --group mamba --blocks 2k --hash-size 16
    [ "$(figure hit_tokens)" -gt "$hit_tokens" ] || fail "they are not"
}

test_split_blocks_context_parallelism_and_compact_states() {
    chat --blocks 300 --draft-tokens 2 --group mamba,block-size=64 --hash-size 8 \
        --group full,block-size=32,kernel-block-size=8,cp-ranks=2,cp-interleave=4
    positive copied_blocks
    chat --blocks 600 --draft-tokens 2 --no-caching --group full --group mamba,compact
}

test_the_host_tier_serves_every_kind() {
    chat --blocks 1500 --batch-tokens 500 "${all_kinds[@]}" --draft-tokens 2
    local hit_tokens
    hit_tokens=$(figure hit_tokens)
    chat --blocks 1500 --batch-tokens 500 "${all_kinds[@]}" --draft-tokens 2 --host-blocks 64k
    positive loaded_tokens
    [ "$(figure hit_tokens)" -gt "$hit_tokens" ] || fail "the tier gains nothing"
}

# caught FAULT MESSAGE ARGUMENT...
caught() {
    local kvshm=$build/tests/cli/kvshm-faulty
    KVSHM_FAULT=$1 replay 1 --synthetic chat --limit 100 --max-seqs 8 "${@:3}"
    positive mismatches
    has err "$2"
}

test_the_verifier_catches_each_kinds_planted_fault() {
    caught early-trim "its block holds other KV" --group window=200 --eviction lru
    caught early-trim "its block holds other KV" --group chunked=256
    caught wrong-state "its state is of other tokens" --group mamba
    caught no-copy "its state is of other tokens" --group full --group mamba,block-size=64
    caught wrong-hit "its block holds other KV" --group compressed=4
    caught no-checkpoint "its state is of other tokens" --group mamba,checkpoint-align=1
    caught lost-buffer "its circular buffer holds other" --group circular=4 --group full
    caught one-encoder "its block holds other KV" --group full --group cross=100
    caught no-clear "still holds part of a state" --group full --group mamba
}

test_a_bad_group_exits_2_with_the_cause() {
    local case
    for case in "window:needs its length" "window=0:window takes a whole number" \
        "mamba=4:mamba takes none" ",compact:needs a kind" "full,:has no setting" \
        "full,block-size:block-size takes" "full,cp-ranks=2:does not divide 1 ranks" \
        "mamba,compact:only without caching" "compressed:needs its run" \
        "compressed=5:no whole number of slots" "circular=17:cannot hold a run of 17" \
        "full,checkpoint-align=1:full has no checkpoints"; do
        replay 2 --synthetic chat --group "${case%:*}"
        has err "${case#*:}"
    done
    replay 2 --synthetic chat --group mamba --draft-tokens 16
    has err "cache group 0: 16 drafts need states more than 16 tokens apart"
    replay 2 --synthetic chat --keep-every some
}

test_the_cuda_back_end_serves_them_on_the_stand_in_driver() {
    [ "$HAVE_CUDA_KERNEL" = yes ] || return 0
    export LD_LIBRARY_PATH=$build/tests/workers/fake
    replay 0 --synthetic chat --limit 30 -n 2 --blocks 900 --device cuda --draft-tokens 2 \
        "${all_kinds[@]}" --group mamba,block-size=64 --group full,kernel-block-size=4,cp-ranks=2
    figures device=cuda completed=30 mismatches=0
    positive copied_blocks
    # Each of its many launches starts the stand-in's threads anew.
    FAKE_CUDA_GRID=1x1 replay 0 --synthetic chat --limit 150 -n 2 --blocks 300 --device cuda --host-blocks 16k
    positive loaded_tokens
    expect 0 "$build/tests/gpu/gpu-check" tier
}

run_tests
