#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# The manual's examples and links. tests/python/test_package.py runs its Python.
top=$(cd "${BASH_SOURCE%/*}/../.." && pwd)
# shellcheck source=tests/cli/lib.sh
. "$top/tests/cli/lib.sh"

pages=("$top"/*.md "$top"/docs/*.md)

# blocks LANGUAGE PAGE...: each between braces.
blocks() {
    sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/ { s/^\`\`\`$1/{/; s/^\`\`\`/}/; p; }" "${@:2}"
}

test_every_fragment_of_c_compiles() {
    local compiler
    read -ra compiler <<<"${CC:-cc}"
    echo "void manual(void) { $(blocks c "${pages[@]}") }" >manual.c
    has manual.c kvshm_step_publish
    expect 0 "${compiler[@]}" -std=c11 -Wall -Werror -fsyntax-only -I"$top/include" \
        -include "$top/tests/docs/context.h" manual.c
}

test_the_example_is_shown_as_it_is() {
    blocks c "$top/docs/integrating.md" | sed 's/^ *//' >shown
    [ "$(wc -l <shown)" -gt 10 ] || fail "it is not shown"
    ! grep -vxFf <(sed 's/^ *//' "$top/examples/worker.c") shown || fail "those lines differ"
}

test_every_command_that_is_shown_exists_with_its_options() {
    local command rest option n=0
    while read -r _ command rest; do
        expect 0 "$kvshm" "$command" --help
        while read -r option; do
            has out "$option"
            n=$((n + 1))
        done < <(grep -oE -- '--[a-z-]+' <<<"${rest%% -- *}")
    done < <({ blocks sh "${pages[@]}" && grep -hoP '\x60\Kkvshm [^\x60\\]*(?=\x60)' "${pages[@]}"; } | grep -oE '\bkvshm [a-z]+[^#]*')
    [ "$n" -gt 30 ] || fail "only $n options were found"
}

test_every_link_leads_to_a_file_and_a_heading() {
    local page link file
    for page in "${pages[@]}"; do
        while read -r link; do
            file=${page%/*}/${link%%#*}
            [[ $link != \#* ]] || file=$page
            [ -e "$file" ] || fail "$page: there is no $link"
            [[ $link != *\#* ]] || sed -n 's/^#\+ //p' "$file" | tr 'A-Z ' a-z- | tr -cd 'a-z0-9\n-' |
                grep -qxF "${link#*#}" || fail "$page: there is no heading for $link"
        done < <(grep -oE '\]\([^):]+\)' "$page" | tr -d ']()')
    done
}

run_tests
