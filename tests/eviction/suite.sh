#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# A quick part of the eviction suite. docs/eviction.md has the command for all of it.
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/../cli/lib.sh"

here=$(cd "${BASH_SOURCE%/*}" && pwd)
command -v python3 >/dev/null || exit 77

test_no_size_and_no_change_of_traffic_loses_much_against_lru() {
    # Sanitizers do not change the hits, and the next test takes the same code through them.
    ! grep -q libasan "$build/.libs/libkvshm.so" || return 0
    expect 0 python3 -B "$here/suite.py" "$kvshm" --only documents recency
    has out "| documents to recency | 1,024 |"
}

test_coding_agents_gain_in_a_pool_that_holds_few_of_them() {
    python3 -B "$here/workloads.py" coding_agents >agents.jsonl
    expect 0 "$kvshm" size agents.jsonl --blocks 1k --json
    ((10 * $(figure adaptive) >= 16 * $(figure lru))) || fail "the gain is below 1.6"
}

run_tests
