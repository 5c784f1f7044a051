#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# The commands that need a GPU, on the stand-ins for its driver and for NCCL.
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

[ -e tests/workers/fake/libnccl.so.2 ] || exit 77
export LD_LIBRARY_PATH=$build/tests/workers/fake
# The stand-in opens no socket. It fails if the real one would listen on more than loopback.
export FAKE_NCCL=loopback-only
unset NCCL_SOCKET_IFNAME
program=$build/tests/gpu/gpu-nccl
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

test_ranks_go_on_without_an_nccl_that_is_too_old() {
    FAKE_NCCL_VERSION=22501 replay 0 "${small[@]}" -n 2
    figures mismatches=0 reduced_steps=0
    has err "$LD_LIBRARY_PATH/libnccl.so.2 is NCCL 2.25.1"
}

test_a_first_all_reduce_that_is_wrong_fails_the_launch() {
    FAKE_NCCL=wrong-sum "$kvshm" replay "${small[@]}" -n 2 --name "$name" 2>err &
    crashes_with 1
    has err "NCCL_P2P_DISABLE=1"
}

test_a_rank_killed_inside_a_collective_is_replaced() {
    expect 0 "$kvshm" run -n 3 --restart 1 --leader "'$program' lead" -- "$program"
    has out "rank 1 was out of the collective"
    tail -n 1 out >result
    has result "sums right on 3 ranks; death seen in"
}

test_a_single_rank_sums_and_is_not_killed() {
    expect 0 "$kvshm" run -n 1 --restart 1 --leader "'$program' lead" -- "$program"
    has out "sums right on 1 rank,"
}

# The ranks would fail if they asked for this NCCL.
test_a_killed_rank_is_replaced_while_its_forked_child_lives() {
    FAKE_NCCL_VERSION=22606 expect 0 "$kvshm" run -n 2 --restart 1 --grace 20 \
        --leader "'$program' lead --fork" -- "$program"
    tail -n 1 out >result
    has result "child alive; death seen in"
}

run_tests
