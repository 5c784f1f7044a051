#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# scripts/check-circles, on small programs.
top=$(cd "${BASH_SOURCE%/*}/../.." && pwd)
# shellcheck source=tests/cli/lib.sh
. "$top/tests/cli/lib.sh"

# compile NAME SOURCE
compile() {
    echo "$2" >"$1.c"
    # shellcheck disable=SC2086
    expect 0 $CC -c "$1.c"
}

test_a_circle_of_three_files_fails_and_names_only_them() {
    compile top 'int plan(void); int top(void) { return plan(); }'
    compile plan 'int row(void); int plan(void) { return row(); }'
    compile row 'int pool(void); int row(void) { return pool(); }'
    compile pool 'int pool(void) { return 0; }'
    expect 0 "$top/scripts/check-circles" ./*.o

    compile pool 'int plan(void); int pool(void) { return plan(); }'
    expect 1 "$top/scripts/check-circles" ./*.o
    has err plan.o
    has err row.o
    has err pool.o
    ! grep -q top.o err || fail "it names a file outside the circle"
}

test_data_closes_a_circle_too() {
    compile table 'int hook(void); int (*table)(void) = hook;'
    compile hook 'extern int (*table)(void); int hook(void) { return table == 0; }'
    expect 1 "$top/scripts/check-circles" ./*.o
}

run_tests
