#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# Reading traces.
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

clean() {
    cat <<'TRACE'
{"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [1, 2, 3]}
{"timestamp": 7, "input_length": 1536, "output_length": 2, "hash_ids": [1, 2, 4]}
{"timestamp": 9, "input_length": 513, "output_length": 1, "hash_ids": [1, 5]}
TRACE
}

# The trace on standard input must give the clean one's result, from a file and from a pipe.
same() {
    cat >trace
    replay 0 trace
    figures requests=3 prompt_tokens=3149 hit_tokens=1536 output_tokens=8 tokens_per_id=512
    dd if=trace bs=1 status=none | replay 0 - || exit
    figures requests=3 prompt_tokens=3149 hit_tokens=1536 output_tokens=8
}

# row INPUT OUTPUT IDS [MORE_KEYS]
row() {
    echo "{\"input_length\": $1, \"output_length\": $2, \"hash_ids\": [$3]${4:+, $4}}"
}

# turn SESSION INPUT OUTPUT IDS
turn() {
    row "${@:2}" "\"session_id\": \"$1\""
}

# hits PROMPT_TOKENS HIT_TOKENS [OPTION...]: of the file trace.
hits() {
    replay 0 trace "${@:3}"
    figures prompt_tokens="$1" hit_tokens="$2" mismatches=0
}

# The same in kvshm size too.
both_hit() {
    hits "$@"
    expect 0 "$kvshm" size trace --json --blocks 1k --block-size 16 "${@:3}"
    figures prompt_tokens="$1" lru="$2"
}

# refused LINE CAUSE [OPTION...]: of the trace on standard input.
refused() {
    cat >trace
    replay 2 trace "${@:3}"
    has err "trace:$1: "
    has err "$2"
}

test_files_as_people_save_them_give_the_same_result() {
    same < <(clean)
    same < <(printf '\357\273\277' && clean)
    same < <(clean | sed 's/^/\xef\xbb\xbf/')
    same < <(clean | sed 's/$/\r/')
    same < <(echo && clean | sed 's/$/\n  \n/')
    same < <(printf %s "$(clean)")
    same < <(clean | sed 's/^{/{"chat_id": "}\\"", "meta": {"input_length": [null]}, /')
    same < <(clean | sed 's/\([0-9]\)\([],]\)/\1.0\2/g')
    same < <(echo '[' && clean | sed '$!s/$/,/; s/, /,\n    /g' && echo ']')
    same < <(printf '\377\376' && clean | iconv -t UTF-16LE)
    same < <(printf '\376\377' && clean | iconv -t UTF-16BE)
    same < <(clean | sed 's/^{/{"note": "\xf0\x9f\x98\x80", /' | iconv -f UTF-8 -t UTF-32)
    same < <(clean | sed 's/^{/{"note": "caf\xe9", "delay": NaN, /')
}

test_compressed_files_are_read_without_running_a_program() {
    local program
    mkdir bin
    for program in gzip xz bzip2 zstd; do
        same < <(clean | head -n 1 | "$program" && clean | tail -n 2 | "$program")
        printf '#!/bin/sh\nexit 1\n' >"bin/$program" && chmod +x "bin/$program"
        PATH=$PWD/bin:$PATH both_hit 3149 1536
        rm "bin/$program"
        seq -f '{"input_length": %g}' 30000 | "$program" | head -c -20 >trace
        replay 2 trace
        has err "cannot read"
    done
    same < <(clean | iconv -t UTF-16 | gzip)
}

test_the_dialects_give_the_same_result() {
    same < <(clean | sed 's/_length/_tokens/g; s/"timestamp": ./"created_time": 0.25/')
    same < <(clean | sed 's/"timestamp": ., //')
    same < <(clean | sed 's/\([[ ]\)\([1-5]\)\([]]\|, [1-5]\)/\11844674407370955160\2\3/g')
    same < <(clean | sed 's/\[1,/["00000000deadbeef",/; s/ 2, \([34]\)/ "FFFFFFFFFFFFFFFF", \1/')
}

test_an_id_that_names_content_alone_hits_only_behind_the_same_prefix() {
    printf '{"input_length": 49, "output_length": 1, "hash_ids": [%s]}\n' 1,2,3,4 9,2,3,4 1,2,8,4 >trace
    replay 0 trace
    figures tokens_per_id=16 hit_tokens=32
}

test_rows_without_ids_share_nothing() {
    printf '{"input_length": 600, "output_length": 1%s}\n' '' '' ', "hash_ids": []' ', "hash_ids": null' >trace
    replay 0 trace
    figures completed=4 hit_tokens=0
}

test_ids_under_an_unknown_key_give_a_warning() {
    clean | sed s/hash_ids/block_hashes/ >trace
    replay 0 trace
    has err "no row has ids"
    has err block_hashes
    both_hit 3149 0
    has err "no row has ids"
    clean >trace
    both_hit 3149 1536
    [ ! -s err ] || fail "a clean trace gave a warning"
}

test_ids_may_be_for_whole_blocks_only() {
    { row 40 1 1,2 && row 70 1 1,2,3,4; } >trace
    both_hit 110 32
    both_hit 110 32 --tokens-per-id 16
    { row 47 1 1,2 && row 47 1 1,2; } >trace
    hits 94 32 --tokens-per-id 16 --block-size 4
}

test_the_output_length_may_be_missing() {
    printf '{"input_length": 600, "hash_ids": [1, %s]}\n' 2 3 >trace
    both_hit 1200 512
    has err "output_length is missing in 2 rows"
}

test_any_number_or_text_is_an_id_and_no_two_are_confused() {
    local id ids=(-1 -2 0 0.5 18446744073709551614 18446744073709551615 18446744073709551616
        -9223372036854775808 -9223372036854775809 34028236692093846346337460743176821145{4,5}
        \"0123456789abcdef0123456789abcde{e,f}\" '"x"' '""' '"12345678901234567890 \" ["')
    for id in "${ids[@]}" "${ids[@]}"; do
        row 32 1 "$id,7"
    done >trace
    both_hit $((64 * ${#ids[@]})) $((16 * ${#ids[@]}))
    dd if=trace bs=1 status=none | replay 0 - || exit
    figures hit_tokens=$((16 * ${#ids[@]}))
    { row 32 1 18446744073709551615,1 && row 32 1 '"ffffffffffffffff",2'; } >trace
    both_hit 64 16
}

test_rows_may_have_tokens() {
    printf '{"prompt_token_ids": [%s]}\n' "$(seq -s, 40)" "$(seq -s, 35),$(seq -s, 15)" >trace
    both_hit 90 32
    hits 90 35 --block-size 1
    echo "{\"prompt_token_ids\": [$(seq -s, 20)], \"output_token_ids\": [$(seq -s, 21 50)]}" >trace
    echo "{\"prompt_token_ids\": [$(seq -s, 60)]}" >>trace
    hits 80 48 --max-seqs 1
    refused 1 "input_length is 3, but prompt_token_ids has 2" <<<'{"input_length": 3, "prompt_token_ids": [1, 2]}'
}

test_rows_of_new_tokens_add_up_to_a_sessions_prompts() {
    { turn a 1024 16 1,2 && turn a 512 16 3 && turn a 512 16 4; } >trace
    both_hit 4656 2576
    hits 2048 0 --turns whole
    { turn a 32 64 1,2 && turn a 16 1 3; } >trace
    hits 144 80
}

test_a_whole_prompt_holds_the_last_answer() {
    { turn a 32 64 1,2 && turn a 112 1 "$(seq -s, 7)"; } >trace
    hits 144 80
    hits 144 80 --draft-tokens 3
    hits 144 32 --prompts-only
    { turn a 32 64 1,2 && turn a 112 1 1,9,3,4,5,6,7; } >trace
    hits 144 16
    { turn a 32 64 1,2 && turn a 64 1 1,2,3,4; } >trace
    hits 96 32
    { turn a 40 64 1,2 && turn a 120 3 "$(seq -s, 7)" && turn a 125 1 "$(seq -s, 7)"; } >trace
    hits 285 $((103 + 122)) --block-size 1 --tokens-per-id 16
}

test_a_partial_block_matches_both_the_next_turn_and_an_equal_prompt() {
    { turn a 700 20 1,2 && turn a 800 20 1,3 && turn a 1100 1 1,4,5 && turn b 700 1 1,2; } >trace
    hits 3300 $((704 + 816 + 688))
}

test_it_asks_what_later_turns_hold_where_the_rows_do_not_tell() {
    { turn a 32 64 '' && turn a 112 1 ''; } >trace
    replay 2 trace
    has err "say --turns whole or --turns new"
    hits 144 80 --turns whole
    hits 240 80 --turns new
    { turn a 112 1 '' && turn a 32 1 ''; } >trace
    hits 257 112
    replay 2 trace --turns all
    has err "--turns takes whole or new"
}

test_a_bailian_turn_follows_its_parent() {
    {
        row 32 64 1,2 '"chat_id": 5, "parent_chat_id": -1, "timestamp": 0.5'
        row 112 1 1,2,3,4,5,6,7 '"chat_id": 6, "parent_chat_id": 5, "timestamp": 9.25'
        row 48 1 1,2,8 '"chat_id": 7, "parent_chat_id": 5, "timestamp": 9.5'
    } >trace
    hits 192 112 --max-seqs 1
    expect 0 "$kvshm" size trace
    [ ! -s err ] || fail "the format says that it has seconds"
}

test_sessions_run_side_by_side_and_go_on_after_a_refused_turn() {
    local session
    for session in $(seq 20); do
        turn "$session" 32 64 "$session,0" && turn "$session" 16 64 100
    done >trace
    hits 2880 1600
    [ "$(figure steps)" -lt 200 ] || fail "the sessions waited for each other"
    { turn a 32 1 1,2 && turn a 64 1 1,2,3,4 && turn a 48 1 1,2,3; } >trace
    replay 0 trace --max-len 50
    figures completed=2 refused=1 hit_tokens=32
}

test_output_ids_let_any_later_prompt_hit_the_answer() {
    { row 40 30 1,2 '"output_hash_ids": [3, 4]' && row 90 1 1,2,3,4,5 '"output_hash_ids": []'; } >rows
    cp rows trace
    hits 130 64 --max-seqs 1
    figures tokens_per_id=16
    replay 2 trace --turns new
    has err "hold whole prompts"
    { echo '{"kvshm_trace": 1, "tokens_per_id": 16}' && sed 's/\[3, 4/[3/' rows; } >short
    cp short trace
    hits 130 48 --max-seqs 1
    cat short short >trace
    replay 0 trace
    refused 1 "tokens_per_id is 16, but --tokens-per-id is 8" --tokens-per-id 8 <short
    refused 2 "completes 2 blocks of 16 tokens, but the row has 3" < <(sed 's/\[3/[3,4,5/' short)
    refused 1 "version 2, but this kvshm reads only version 1" < <(sed '1s/: 1,/: 2,/' short)
}

recording() {
    echo '{"kvshm_trace": 1, "tokens_per_id": 16, "engine": {"ranks": 0, "stages": 1, "blocks": 700,
        "host_blocks": 0, "max_seqs": 32, "max_seq_tokens": 2048, "max_step_tokens": 256,
        "steps_in_flight": 2, "draft_tokens": 0, "eviction": "lru", "groups": ["full,block-size=16"]}}'
    echo '{"step_ms": 12.345, "sequences": 3, "tokens": 34, "context_tokens": 900, "pairs": 9000}'
    row 90 1 1,2,3,4,5 '"output_hash_ids": [], "timestamp": 2000.5, "hit_tokens": 64'
    row 40 30 1,2 '"output_hash_ids": [3, 4], "timestamp": 1234.5, "hit_tokens": 0, "first_token_ms": 80.5'
    row 40 30 1 '"output_hash_ids": [], "timestamp": 3000, "hit_tokens": 0'
}

test_a_recording_is_replayed_by_arrival() {
    recording >trace
    hits 170 80 --max-seqs 1
    [ ! -s err ] || fail "nothing was lost"
    { recording && echo '{"lost_requests": 3, "lost_steps": 0}'; } >trace
    hits 170 80 --max-seqs 1
    has err "lost 3 requests and 0 steps"
    recording | head -c -20 >trace
    hits 130 64 --max-seqs 1
    has err "last row is cut off"
    refused 1 "lacks blocks" < <(recording | sed 's/"blocks": 700,//')
    refused 4 "step_ms is -1" < <(recording | sed 's/12.345/-1/')
    refused 8 "cannot be joined" < <(recording && recording)
}

azure() {
    cat <<'TRACE'
TIMESTAMP,ContextTokens,GeneratedTokens
2023-11-16 18:15:46.6805900,374,44
2023-11-16 18:15:50+00:00,0,0
2023-11-16T19:15:51.25+01:00,1396,109
TRACE
}

# The CSV on standard input must give the result of Azure's.
same_csv() {
    cat >trace
    replay 0 trace
    figures requests=2 prompt_tokens=1770 output_tokens=153
    has err "skipped 1 empty request"
}

test_csv_as_people_save_it_gives_the_same_result() {
    same_csv < <(azure)
    both_hit 1770 0
    has err "skipped 1 empty request"
    same_csv < <(printf '\357\273\277' && azure | sed 's/[^,]*/"&"/g; s/$/\r/')
    same_csv < <(azure | tr '\n,' '\r;')
    same_csv < <(azure | tr , '\t' | iconv -t UTF-16)
    same_csv < <(printf 'Traffic, November\n\n' && azure | sed 's/$/,,/' && printf ',,\n\n')
    same_csv < <(azure | sed 's/^/"a,\n""b",/; 1s/^"[^b]*b"/note/; s/,/, /2')
    same_csv < <(azure | head -n 2 && azure | sed 2d | head -c -1)
    same_csv < <(azure | sed '1s/.*/timestamp,Input Length,output_length/; s/,374/,374.0/; s/,1396/,1.396E+03/; s|-11-|/11/|')
    clean | jq -r '[.input_length, (.hash_ids | tojson)] | @csv' | sed '1i input_length,hash_ids' >trace
    both_hit 3149 1536
}

test_a_flaw_in_csv_exits_2_with_file_line_and_cause() {
    refused 4 'ContextTokens is "1,396"' < <(azure | sed 's/1396/"1,396"/')
    refused 4 'ContextTokens is "1.000"' < <(azure | sed 's/1396/1.000/')
    refused 4 "4 cells, but the header has 3" < <(azure | sed 's/1396/1,396/')
    refused 4 "2 cells, but the header has 3" < <(azure | sed 's/,109//')
    refused 4 "no closing quote" < <(azure | sed 's/,109/,"109/')
    refused 2 "quote is out of place" < <(azure | sed 's/,44/,4"4/')
    refused 2 'timestamp is "01/02/2023' < <(azure | sed 's|2023-11-16|01/02/2023|')
    refused 2 'timestamp is "2023-02-30' < <(azure | sed 's/11-16/02-30/')
    refused 5 "the rows before have dates" < <(azure && echo 5,1,1)
    refused 1 "ContextTokens twice" < <(azure | sed s/Generated/Context/)
    refused 1 "or a CSV header" < <(azure | sed 1d)
    refused 1 "not UTF-8 text" < <(azure | iconv -t UTF-16LE)
}

test_burstgpt_is_read_with_and_without_its_sessions() {
    printf '%s\n' 'Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type' \
        '5,ChatGPT,32,64,96,Conversation log' '6,GPT-4,0,0,0,API log' '45,GPT-4,112,1,113,API log' >trace
    both_hit 144 0
    has err "skipped 1 empty request"
    printf '%s\n' 'Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type' \
        '5.0,17e2,4,GPT-4,32,64,96,Conversation log' '6.0,,0,GPT-4,40,1,41,API log' \
        '7.0,,0,GPT-4,50,1,51,API log' '45.0,17e2,1,GPT-4,112,1,113,Conversation log' >trace
    hits 234 80
}

# unit_of FIRST LAST [OPTION...]: size a trace with these two timestamps.
unit_of() {
    { row 32 1 1,2 "\"timestamp\": $1" && row 32 1 1,3 "\"timestamp\": $2"; } >trace
    expect 0 "$kvshm" size trace --blocks 64 --step-cost step=1ms --rate 1 "${@:3}"
}

test_a_time_unit_that_is_not_sure_is_stated() {
    unit_of 0.5 2000.5
    has err "as milliseconds, so the trace lasts 2 s"
    unit_of 1700000003 1700000000
    has err "as seconds, so the trace lasts 3 s"
    unit_of 1700000000000000000 1700000004000000000
    has err "as nanoseconds, so the trace lasts 4 s"
    unit_of 5 null
    has err "timestamp is missing in 1 of the rows"
    unit_of 0.5 2000.5 --time-unit s
    [ ! -s err ] || fail "the unit was given"
    unit_of '"2024-05-10T00:00:00Z"' '"2024-05-10 00:00:01.5"'
    [ ! -s err ] || fail "dates have no unit"
    replay 2 trace --time-unit h
    has err "--time-unit takes s, ms, us or ns"
}

test_tokens_per_id_must_be_given_where_it_is_ambiguous() {
    printf '{"input_length": 1000, "output_length": 1, "hash_ids": [1,2,3,4,%s]}\n' 5 6 >ambiguous
    refused 2 "200 to 249 tokens; say how many with --tokens-per-id" <ambiguous
    refused 1 "need 2 hash_ids, not 5" --tokens-per-id 512 <ambiguous
    replay 0 ambiguous --tokens-per-id 200
    figures hit_tokens=800
}

# bad_row ROW CAUSE: as line 4, after the clean rows.
bad_row() {
    refused 4 "$2" < <(clean && printf '%s\n' "$1" && clean)
}

test_a_flaw_exits_2_with_file_line_and_cause() {
    local length
    for length in -5 1.5 '"512"' 1e99 true 99999999999999999999; do
        bad_row "{\"input_length\": $length, \"output_length\": 1}" "input_length is"
    done
    bad_row '{"output_length": 5}' "no prompt length"
    bad_row '{"input_length": 5, "delay": -1}' "delay is -1"
    bad_row '{"input_length": 5, "input_tokens": 6, "output_length": 1}' "disagree"
    bad_row '{"messages": [], "output_length": 1}' "python -m kvshm.convert"
    bad_row '{"conversations": []}' "python -m kvshm.convert"
    bad_row '{"input_length": 5, "output_length": 1, "timestamp": "\u001b"}' 'timestamp is "\u001b"'
    bad_row '{"input_length": 5, "output_length": 1, "hash_ids": 3}' "not an array"
    bad_row '{"input_length": 5, "output_length": 1, "hash_ids": [null]}' "hash_ids[0]"
    bad_row '{"input_length": 5, "output_length": 1, "hash_ids": [[1]]}' "hash_ids[0]"
    bad_row '{"input_length": 5, "output_length": 1, "hash_ids": [1,2,3,4,5,6]}' "cannot be split"
    bad_row '{"input_length": 32, "output_length": 1, "hash_ids": [1, 2]}' "the rows before"
    bad_row '{"input_length": 5, "output_le' "not valid JSON"
    bad_row 'input_length,output_length' "expected a JSON object, but found 'i'"
    refused 3 "but the file ends" < <(printf '[' && printf %s "$(clean | sed '$!s/$/,/')")
    refused 2 "expected ',' or ']'" < <(printf '[' && clean)
    refused 1 "no requests" </dev/null
    refused 1 "no requests" <<<'[]'
    refused 1 "no requests but empty ones" < <(row 0 0 '')
    refused 1 "zero byte" < <(clean | iconv -t UTF-16LE)
    refused 3 "UTF-16: a character is invalid or cut off" < <(clean | iconv -t UTF-16 | head -c -9)
    replay 2 missing
    has err "cannot read missing"
    replay 2 .
    has err "Is a directory"
}

test_the_limits_of_size_and_nesting_are_stated() {
    refused 1 "64 levels" < <(printf '{"a": ' && head -c 100000 /dev/zero | tr '\0' '[')
    refused 1 "64 MiB" < <(printf '{"a": "' && head -c 65M /dev/zero | tr '\0' x)
    refused 1 "8 MiB" < <(head -c 9M /dev/zero | tr '\0' x)
    refused 1 "more objects and arrays than the limit, 100000" \
        < <(printf '{"a": [' && yes '{},' | head -n 5000000 | tr -d '\n' && echo '{}]}')
}

test_a_row_may_have_a_million_tokens() {
    echo "{\"prompt_token_ids\": [$(seq -s ', ' 1048576)]}" >trace
    expect 0 "$kvshm" size trace --json --blocks 2k --block-size 1k
    figures prompt_tokens=1048576
}

test_limit_stops_reading() {
    yes '{"input_length": 5, "output_length": 1}' | replay 0 - --limit 10 || exit
    figures requests=10
}

run_tests
