#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# The commands that need a GPU, on the stand-ins for its driver and for NCCL.
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

[ -e tests/workers/fake/libnccl.so.2 ] || exit 77
export LD_LIBRARY_PATH=$build/tests/workers/fake
small=(--synthetic chat --limit 12 --blocks 1k --device cuda)

test_each_steps_digest_is_all_reduced() {
    replay 0 "${small[@]}" -n 3
    figures mismatches=0 reduced_steps="$(figure steps)"
}

test_ranks_that_nccl_refuses_go_on_without_it() {
    FAKE_NCCL=duplicate replay 0 "${small[@]}" -n 2
    figures mismatches=0 reduced_steps=0
    has err "Duplicate GPU detected"
}

test_a_first_all_reduce_that_is_wrong_fails_the_launch() {
    FAKE_NCCL=wrong-sum "$kvshm" replay "${small[@]}" -n 2 --name "$name" 2>err &
    crashes_with 1
    has err "NCCL_P2P_DISABLE=1"
}

test_a_rank_killed_inside_a_collective_is_replaced() {
    local program=$build/tests/gpu/gpu-nccl
    expect 0 "$kvshm" run -n 3 --restart 1 --leader "'$program' lead" -- "$program"
    has out "3 ranks had the right sum in every step, with 1 restarted"
    has out "rank 1 was out of the collective"
}

run_tests
