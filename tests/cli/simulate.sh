#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# The simulation of kvshm size. Most expected figures are worked out in the comments.
models=$(cd "${BASH_SOURCE%/*}/../models" && pwd)
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

# row MS INPUT OUTPUT [IDS [MORE]]
row() {
    echo "{\"timestamp\": $1, \"input_length\": $2, \"output_length\": $3, \"hash_ids\": [${4-}]${5-}}"
}

size() {
    expect 0 "$kvshm" size --json "$@"
}

# holds JQ_CONDITION: of the last result, in which r is its first run.
holds() {
    jq -e "def r: .runs[0]; $1" out >/dev/null || fail "not true: $1"
}

test_a_step_costs_the_sum_of_its_terms() {
    { row 0 100 3 && row 60000 100 3; } >trace
    # Prefill: 10 + 1 + 100 * 0.1 + 100 * 0.01 + 5050 * 0.001. Decodes: 11.1 + 0.011 * (101 or 102).
    size trace --blocks 64 --step-cost step=10ms,sequence=1ms,token=100us,context=10us,pair=1us
    holds 'r.ttft_ms == {p50: 27.05, p99: 27.05} and r.busy_seconds == 0.103 and r.seconds == 60.051'
    holds 'r.tbt_ms.p50 >= 12.211 and r.tbt_ms.p99 <= 12.222'
}

test_a_request_waits_for_the_steps_that_are_planned_already() {
    { row 0 16 50 && row 105 16 1; } >trace
    # It is planned at 110 ms, behind the step that then begins, or at once with one step in flight.
    size trace --blocks 64 --step-cost step=10ms
    holds 'r.ttft_ms == {p50: 10, p99: 25}'
    size trace --blocks 64 --step-cost step=10ms --steps-in-flight 1
    holds 'r.ttft_ms == {p50: 10, p99: 15}'
    size trace --blocks 64 --step-cost step=10ms --steps-in-flight 1 --chunk-tokens 4
    holds 'r.ttft_ms == {p50: 40, p99: 45}'
}

test_the_rate_scales_the_times_or_draws_them() {
    local i
    for i in {0..999}; do row $((i * 1000)) 16 1; done >trace
    size trace --blocks 64 --step-cost step=1ms --rate 50,10
    holds '[.runs[] | [.rate, .seconds]] == [[10, 100.001], [50, 20.001]]'

    # Poisson arrivals at a server of fixed time s and load 0.5 wait 0.5 s on average.
    sed -i 's/"timestamp": [0-9]*, //' trace
    expect 2 "$kvshm" size trace --blocks 64 --step-cost step=1ms
    has err "add --rate"
    size trace --blocks 64 --step-cost step=10ms --rate 50 --max-seqs 1 --steps-in-flight 1
    holds 'r.seconds > 18 and r.seconds < 22 and r.ttft_ms.p50 < 12 and r.ttft_ms.p99 > 30'
}

test_a_turn_waits_for_the_last_answer_and_hits_it() {
    {
        row 0 32 64 1,2 ', "session_id": "a"'
        echo '{"input_length": 16, "output_length": 1, "hash_ids": [3], "session_id": "a", "delay": 500}'
        row 10 16 1 9
    } >trace
    size trace --blocks 64 --step-cost step=10ms --tokens-per-id 16
    holds 'r.hit_tokens.pool == 80 and r.seconds == 1.15 and .prompt_tokens == 160'
}

# Ten prompts of 10 blocks and a token, one a second, and then all again.
write_two_rounds() {
    local i
    for i in {0..19}; do row $((i * 1000)) 161 1 "$(seq -s, $((i % 10 * 100)) $((i % 10 * 100 + 10)))"; done >trace
}

test_a_load_costs_the_bandwidth_of_its_tier() {
    local setup=(trace --blocks 12 --token-bytes 128k -n 2 --step-cost token=1us --eviction lru)
    write_two_rounds
    # A prompt has 20 MiB, 10 on each rank. Its last token takes 1 us.
    size "${setup[@]}" --store-memory 0,1G --memory-bandwidth 1000M
    holds '[.runs[].hit_tokens] == [{pool: 0, memory: 0, disk: 0}, {pool: 0, memory: 1600, disk: 0}]'
    holds '.runs[1].ttft_ms.p99 == 10.001 and .runs[1].saved_blocks == 100'
    size "${setup[@]}" --store-memory 40M --store-disk 1G --memory-bandwidth 1000M --disk-bandwidth 200M
    holds 'r.hit_tokens == {pool: 0, memory: 0, disk: 1600} and r.ttft_ms.p99 == 110.001'
    expect 0 "$kvshm" size "${setup[@]}" --store-memory 40M --store-disk 1G --disk-bandwidth 1M
    has out "faster than the disk"
}

test_a_router_keeps_a_prefix_on_its_replica() {
    write_two_rounds
    size trace --blocks 64 --step-cost step=1ms --eviction lru --replicas 1,3
    holds '[.runs[].hit_tokens.pool] == [0, 1600]'
    size trace --blocks 64 --step-cost step=1ms --eviction lru --replicas 3 --round-robin
    holds 'r.hit_tokens.pool == 0'
}

test_the_highest_rate_is_what_the_steps_can_serve() {
    local i
    for i in {0..1999}; do row $((i * 1000)) 100 1; done >trace
    # A request takes 10 ms, and they come evenly.
    size trace --blocks 64 --step-cost token=100us --ttft-target 50ms --replicas 1,2
    holds 'r.highest_rate > 95 and r.highest_rate < 100.3 and r.missed_at_rate > 100'
    holds '.runs[1].highest_rate > 190 and .runs[1].highest_rate < 201'
    expect 0 "$kvshm" size trace --limit 50 --blocks 64 --step-cost token=100us --ttft-target 9ms
    has out " none"
    expect 0 "$kvshm" size trace --limit 50 --blocks 64 --step-cost token=100us --tbt-target 1s
    has out " over "
}

test_refusals_miss_a_target_and_name_their_limit() {
    local setup=(trace --step-cost token=100us --ttft-target 1s) i
    for i in {0..19}; do row $((i * 1000)) $((i % 2 ? 500 : 50)) 1; done >trace
    size "${setup[@]}" --blocks 8,64 --rate 1,2
    holds '[.runs[] | [.refused, .highest_rate > 2]] == [[10, false], [10, false], [0, true], [0, true]]'
    expect 0 "$kvshm" size "${setup[@]}" --blocks 8,64 --plot plot.svg
    has out "10 refused: the most that the pool holds is 112 tokens"
    has plot.svg refusals
    expect 0 "$kvshm" size "${setup[@]}" --blocks 64 --max-len 400
    has out "10 refused: the maximum length is 400 tokens"
}

test_a_request_overtakes_a_queue_that_is_longer_than_the_rows() {
    local setup=(trace --blocks 30 --max-seqs 2 --step-cost step=1s --rate 1000 --eviction lru)
    write_two_rounds
    size "${setup[@]}"
    holds 'r.hit_tokens.pool == 0'
    size "${setup[@]}" --max-overtakes 100
    holds 'r.hit_tokens.pool >= 1440'
}

test_all_at_once_it_hits_about_what_a_replay_hits() {
    local setup=(--synthetic chat --limit 300 --blocks 1500 --group full --group window=128) hits
    replay 0 "${setup[@]}"
    hits=$(figure hit_tokens)
    size "${setup[@]}" --step-cost step=1s --rate 1000000
    holds "(r.hit_tokens.pool / $hits - 1 | fabs) < 0.05 and r.preemptions > 0"
}

test_a_fit_finds_the_prices_despite_a_slow_step() {
    {
        echo '{"kvshm_trace": 1, "tokens_per_id": 16, "engine": {"ranks": 1, "stages": 1, "blocks": 99,
            "host_blocks": 0, "max_seqs": 4, "max_seq_tokens": 64, "max_step_tokens": 8,
            "steps_in_flight": 1, "draft_tokens": 0, "eviction": "lru", "groups": ["full,block-size=16"]}}'
        jq -nc 'range(200) | {sequences: (1 + . % 7), tokens: (7 + . * 37 % 101), context_tokens: (. * . % 997 * 9 + 200)}
            | .pairs = .tokens * .context_tokens | .step_ms = 8 + .tokens * 0.04 + .context_tokens * 0.001'
        echo '{"step_ms": 60000, "sequences": 1, "tokens": 8, "context_tokens": 8, "pairs": 36}'
        row 0 16 1 1 ', "output_hash_ids": [], "hit_tokens": 0, "first_token_ms": 20'
    } >recording
    { row 0 16 1 && row 1000 65 1; } >trace
    size trace --fit recording
    holds '.step_cost == "step=8ms,token=40us,context=1us" and .fit == {steps: 200, outliers: 1, error_percent: 0}'
    holds 'r.blocks == 99 and r.refused == 1 and r.ttft_ms.p50 == 16.664'
    size trace --fit recording --step-cost step=1ms,context=0
    holds '.step_cost == "step=1ms,token=40us"'

    # Every second step is slow, so those are no outliers.
    { head -n 3 recording && jq -nc 'range(200) | {step_ms: (1 + . % 2 * 38), sequences: 1, tokens: 1, context_tokens: 1, pairs: 1}' &&
        tail -n 1 recording; } >uneven
    size trace --fit uneven
    holds '.step_cost == "step=20ms" and .fit.outliers == 0'
}

test_a_model_gives_the_blocks_of_a_memory_size() {
    write_two_rounds
    # 32 layers of 8 heads of 128 in bf16 have 128 KiB for a token.
    size trace --model "$models/llama-3.1-8b" --kv-memory 1G,24M
    holds '[.runs[] | [.blocks, .hit_tokens.pool > 1599, .ttft_ms]] == [[12, false, null], [512, true, null]]'
    size trace --model "$models/llama-3.1-8b/config.json" -n 16 --kv-type fp8 --kv-memory 1G
    holds 'r.blocks == 8192 and .model.token_bytes == 8192'
    echo '{"model_type": "novel"}' >config.json
    expect 2 "$kvshm" size trace --model . --kv-memory 1G
    has err novel
}

test_every_model_is_simulated_and_replayed() {
    local model
    for model in "$models"/*/; do
        size --synthetic agent --limit 40 --model "$model" -n 4 --kv-memory 4G --store-memory 16G \
            --step-cost step=10ms,token=50us --rate 2 --max-len 32k
        holds 'r.refused == 0 and r.hit_percent > 50'
        replay 0 --synthetic agent --limit 10 --model "$model" -n 2 --kv-memory 8G --max-len 32k
        positive hit_tokens
    done
}

test_the_plot_has_a_line_for_each_series_and_percentile() {
    local setup=(trace --token-bytes 128k --step-cost step=1ms --plot plot.svg)
    write_two_rounds
    expect 0 "$kvshm" size "${setup[@]}" --kv-memory 24M,48M --store-memory 0,100M,1G
    [ "$(grep -c "stroke-width='2'" plot.svg)" = 14 ] || fail "there are not two series of 7 lines"
    has plot.svg "pool: 48 MiB"
    ! grep -qE 'nan|inf' plot.svg || fail "a coordinate is no number"
    expect 2 "$kvshm" size "${setup[@]}" --blocks 20,30,40 --replicas 1,2,3 --rate 1,2,3
    has err "9 lines"
}

test_bad_usage_names_the_way_out() {
    local options cause
    write_two_rounds
    while IFS='|' read -r options cause; do
        # shellcheck disable=SC2086
        expect 2 "$kvshm" size trace $options
        has err "$cause"
    done <<'CASES'
--step-cost step=1ms|add --kv-memory or --blocks
--kv-memory 1G|add --model or --token-bytes
--blocks 64 --rate 2|add --step-cost or --fit
--blocks 64 --step-cost step=8|such as 8ms
--blocks 64 --step-cost steps=8ms|not "steps"
--blocks 64 --step-cost step=0|above zero
--blocks 64 --step-cost step=1s --ttft-target 0s|at least 1us
--blocks 64 --fit trace|what kvshm record writes
--blocks 64 --token-bytes 1k --store-disk 1G|add --store-memory
--blocks 64 --kv-type fp8|needs --model
--blocks 64 --eviction best|best
--token-bytes 1k --kv-memory 1G --group mamba|use --model
--token-bytes 1M --kv-memory 1M --group full,cp-ranks=2|0 blocks of 32 MiB
--token-bytes 1M --kv-memory 1M|0 blocks of 16 MiB
CASES
}

run_tests
