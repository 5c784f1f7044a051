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
    for length in -5 0 1.5 '"512"' 1e99 true 99999999999999999999; do
        bad_row "{\"input_length\": $length, \"output_length\": 1}" "input_length is"
    done
    bad_row '{"input_length": 5}' "neither output_length nor output_tokens"
    bad_row '{"input_length": 5, "input_tokens": 6, "output_length": 1}' "disagree"
    bad_row '{"messages": [], "output_length": 1}' "no tokenizer"
    bad_row '{"input_length": 5, "output_length": 1, "timestamp": "\u001b"}' 'timestamp is "\u001b"'
    bad_row '{"input_length": 5, "output_length": 1, "hash_ids": 3}' "not an array"
    bad_row '{"input_length": 5, "output_length": 1, "hash_ids": ["xyz"]}' "hash_ids[0]"
    bad_row '{"input_length": 5, "output_length": 1, "hash_ids": [18446744073709551616]}' "hash_ids[0]"
    bad_row '{"input_length": 5, "output_length": 1, "hash_ids": [1,2,3,4,5,6]}' "cannot be split"
    bad_row '{"input_length": 32, "output_length": 1, "hash_ids": [1, 2]}' "the rows before"
    bad_row '{"input_length": 5, "output_le' "not valid JSON"
    bad_row 'input_length,output_length' "expected a JSON object, but found 'i'"
    refused 3 "but the file ends" < <(printf '[' && printf %s "$(clean | sed '$!s/$/,/')")
    refused 2 "expected ',' or ']'" < <(printf '[' && clean)
    refused 1 "no requests" </dev/null
    refused 1 "no requests" <<<'[]'
    refused 1 "compressed" < <(clean | gzip)
    replay 2 missing
    has err "cannot read missing"
    replay 2 .
    has err "Is a directory"
}

test_the_limits_of_size_and_nesting_are_stated() {
    refused 1 "64 levels" < <(printf '{"a": ' && head -c 100000 /dev/zero | tr '\0' '[')
    refused 1 "16 MiB" < <(printf '{"a": "' && head -c 20000000 /dev/zero | tr '\0' x)
}

test_limit_stops_reading() {
    yes '{"input_length": 5, "output_length": 1}' | replay 0 - --limit 10 || exit
    figures requests=10
}

run_tests
