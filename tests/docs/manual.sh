#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# The manual's programs, commands and links. The package's tests run its Python.
top=$(cd "${BASH_SOURCE%/*}/../.." && pwd)
# shellcheck source=tests/cli/lib.sh
. "$top/tests/cli/lib.sh"

pages=("$top"/*.md "$top"/docs/*.md)
tutorial=$top/docs/tutorial.md

# blocks LANGUAGE PAGE...: each between braces.
blocks() {
    sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/ { s/^\`\`\`$1/{/; s/^\`\`\`/}/; p; }" "${@:2}"
}

# block LANGUAGE N PAGE: the text of the Nth block in that language.
block() {
    awk -v fence="\`\`\`$1" -v wanted="$2" \
        '$0 == "```" { inside = 0 } inside; $0 == fence { inside = ++n == wanted }' "$3"
}

# Make cc, pkg-config and kvshm use this build, as if it were installed. Programs get the build's
# flags, since a library with sanitizers needs them in its callers too.
use_this_build() {
    mkdir bin
    printf '%s\n' "Name: kvshm" "Description: this build" "Version: 0" \
        "Cflags: -I$top/include" "Libs: $build/libkvshm.la" >bin/kvshm.pc
    cat >bin/cc <<END
#!/bin/sh
PATH='$PATH' exec '$build/libtool' --silent --tag=CC --mode=link ${CC:-cc} -no-install \\
    $(sed -n 's/^\(CFLAGS\|LDFLAGS\) = //p' "$build/Makefile" | xargs) -Wall -Wextra -Werror "\$@"
END
    printf '#!/bin/sh\nexec "%s" "$@"\n' "$kvshm" >bin/kvshm
    chmod +x bin/cc bin/kvshm
    export PATH=$PWD/bin:$PATH PKG_CONFIG_PATH=$PWD/bin
}

# The tutorial's Nth terminal session, for a group with this test's own name.
session() {
    block console "$1" "$tutorial" | sed "s/tutorial/$name/g"
}

# play N: run that session's commands, and print them with their output.
play() {
    local command
    while read -r -u 4 command; do
        echo "\$ $command"
        timeout -k 5 240 bash -c "$command" 2>&1
    done 4< <(session "$1" | sed -n 's/^\$ //p')
}

# Blank out what differs between runs: the date, pids, times and the size of the segment.
steady() {
    sed -E 's/as of .*//; s/pid [0-9]+//; s/^( +[0-9]+) +[0-9]+/\1/; s/[0-9]+\.[0-9] (s|MiB)//; /^  Times/s/[0-9.]+ m?s//g'
}

# shows N FILE: the file has what that session shows. A last line of "..." stands for any rest.
shows() {
    local lines='$'
    [ "$(session "$1" | tail -n 1)" != ... ] || lines=$(($(session "$1" | wc -l) - 1))
    diff <(session "$1" | sed -n "1,${lines}p" | steady) <(sed -n "1,${lines}p" "$2" | steady)
}

has_as_many_lines_as_session() {
    [ "$(wc -l <"$2")" -ge "$(session "$1" | wc -l)" ]
}

# has_the_metrics_of HEADING: out has those that this section of the page on operating names.
has_the_metrics_of() {
    local metric metrics
    metrics=$(sed -n "/^#\+ $1\$/,/^##/p" "$top/docs/operating.md" | grep -oE 'kvshm_\w+') ||
        fail "no metrics are named under $1"
    for metric in $metrics; do
        has out "# TYPE $metric "
    done
}

test_the_tutorial_runs_as_it_is_shown() {
    local terminal
    use_this_build
    block c 1 "$tutorial" >server.c
    block c 2 "$tutorial" >rank.c
    block text 1 "$tutorial" >prompts.txt

    # The first terminal, where the engine waits for input until its keyboard is closed.
    mkfifo keyboard
    play 1 >first <keyboard &
    terminal=$!
    exec 3>keyboard
    eventually has_as_many_lines_as_session 1 first
    shows 1 first || fail "the engine's output differs"

    play 2 >second
    shows 2 second || fail "the inspector's output differs"
    expect 0 kvshm metrics "$name"
    has_the_metrics_of Metrics

    exec 3>&-
    wait "$terminal" || fail "the engine has failed"
    no_objects || fail "objects were left in /dev/shm"
    shows 1 first || fail "the engine complained as it ended"
    play 3 >third
    shows 3 third || fail "the group has not ended as it is shown"
}

# size_as_shown N: run the first N sessions of the page on sizing. `expected` gets what they show.
size_as_shown() {
    local n
    for ((n = 1; n <= $1; n++)); do block console "$n" "$top/docs/sizing.md"; done >shown
    sed -n 's/^\$ //p' shown >commands
    expect 0 bash -e commands
    grep -v '^\$ ' shown >expected
}

test_the_page_on_sizing_runs_as_it_is_shown() {
    use_this_build
    ln -s "$top/tests/models/llama-3.1-70b" .
    seq 0 99 | jq -c '{timestamp: (. * 300), input_length: 2000, output_length: 20, hash_ids: [0, . % 9, ., .]}' \
        >conversation.jsonl
    size_as_shown 3
    [ "$(wc -l <out)" = "$(wc -l <expected)" ] || fail "the results have another shape"
    has sizing.svg Replicas

    [ -r "${KVSHM_TRACES-}/conversation.jsonl" ] || return 0
    ln -sf "$KVSHM_TRACES/conversation.jsonl" .
    size_as_shown $((${KVSHM_TEST_SLOW:-0} ? 3 : 2))
    diff expected out || fail "the figures differ"
    [ -z "${KVSHM_TEST_SLOW-}" ] || cmp sizing.svg "$top/docs/sizing.svg" || fail "the plot differs"
}

test_the_metrics_of_the_store_are_named_as_they_are_shown() {
    local groups=() slow=(replay --synthetic chat --step-time 100 --device host)
    start_remote single
    start_store "$name" --memory 4M --disk disk --disk-size 4M --remote "$url"
    "$kvshm" "${slow[@]}" --name "$name" --store "$name" --model-id m >log 2>&1 &
    groups+=($!)
    "$kvshm" "${slow[@]}" --name "$name-2" --host-blocks 8 >log 2>&1 &
    groups+=($!)
    eventually "$kvshm" health --ready "$name" >out 2>err
    eventually "$kvshm" health --ready "$name-2" >out 2>err
    expect 0 "$kvshm" metrics --all
    kill "${groups[@]}"
    wait "${groups[@]}" || true
    has_the_metrics_of "Metrics of the store"
}

test_every_fragment_of_c_compiles() {
    local compiler page
    read -ra compiler <<<"${CC:-cc}"
    {
        echo "void manual(void) {"
        for page in "${pages[@]}"; do
            [ "$page" = "$tutorial" ] || blocks c "$page"
        done
        echo "}"
    } >manual.c
    has manual.c kvshm_step_publish
    expect 0 "${compiler[@]}" -std=c11 -Wall -Werror -fsyntax-only -I"$top/include" \
        -include "$top/tests/docs/context.h" manual.c
}

test_the_example_is_shown_as_it_is() {
    block c 1 "$top/docs/integrating.md" | sed 's/^ *//' >shown
    [ "$(wc -l <shown)" -gt 3 ] || fail "it is not shown"
    ! grep -vxFf <(sed 's/^ *//' "$top/examples/worker.c") shown || fail "those lines differ"
}

test_every_command_that_is_shown_exists_with_its_options() {
    local command rest words option n=0
    while read -r _ command rest; do
        [ "$command" = store ] && words=(store "${rest%% *}") || words=("$command")
        expect 0 "$kvshm" "${words[@]}" --help
        while read -r option; do
            has out "$option"
            n=$((n + 1))
        done < <(grep -oE -- '--[a-z-]+' <<<"${rest%% -- *}")
    done < <({
        blocks sh "${pages[@]}"
        blocks console "${pages[@]}" | grep '^\$ '
        grep -hoP '\x60\Kkvshm [^\x60\\]*(?=\x60)' "${pages[@]}"
    } | grep -oE '\bkvshm [a-z]+[^#]*')
    [ "$n" -gt 30 ] || fail "only $n options were found"
}

test_every_link_leads_to_a_file_and_a_heading() {
    local page link file
    for page in "${pages[@]}"; do
        while read -r link; do
            file=${page%/*}/${link%%#*}
            [[ $link != \#* ]] || file=$page
            [ -e "$file" ] || fail "$page: there is no $link"
            [[ $link != *\#* ]] || sed -n 's/^#\+ //p' "$file" | tr 'A-Z ' a-z- | tr -cd 'a-z0-9_\n-' |
                grep -qxF "${link#*#}" || fail "$page: there is no heading for $link"
        done < <(grep -oE '\]\([^):]+\)' "$page" | tr -d ']()')
    done
}

test_every_page_that_a_man_page_or_a_header_names_exists() {
    local page
    while read -r page; do
        [ -e "$top/docs/$page" ] || fail "there is no docs/$page"
    done < <(grep -ohE '[a-z-]+\.md\b' "$top"/man/*.[137] "$top"/include/kvshm/*.h "$top"/examples/*.c)
}

test_the_readme_lists_every_page() {
    local page
    for page in "$top"/docs/*.md; do
        has "$top/README.md" "](docs/${page##*/})"
    done
}

run_tests
