#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# Under the real mpirun: ranks that it starts, and a group on several hosts.
# shellcheck source=tests/cli/network.sh
. "${BASH_SOURCE%/*}/network.sh"

[ -x kvshm-relay ] && mpirun --version 2>/dev/null | grep -q "Open MPI" || exit 77
on_loopback=("${mpirun[@]}" --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo)
workload=(--synthetic chat --limit 150 --blocks 900 --max-seqs 12 --device host)

no_mirrors() {
    ! compgen -G "$shm*" >/dev/null
}

remove_remains() {
    local suffix
    for suffix in "" .host1 .host2; do
        "$kvshm" rm "$name$suffix" 2>/dev/null
    done
    no_mirrors
}

# same_on_hosts LAUNCHER... -- OPTION...: two ranks on each of two hosts, against four on one.
same_on_hosts() {
    local launcher=() key expected=()
    while [ "$1" != -- ]; do launcher+=("$1") && shift; done
    replay 0 "${workload[@]}" -n 4 "${@:2}"
    for key in ranks completed hit_tokens steps verified_tokens upload_bytes; do
        expected+=("$key=$(figure $key)")
    done
    expect 0 "${launcher[@]}" "$kvshm" replay --mpi "${workload[@]}" -n 2 --name "$name" --json "${@:2}"
    figures mismatches=0 leaked_blocks=0 "${expected[@]}"
    no_mirrors || fail "objects were left in /dev/shm"
}

test_ranks_that_mpirun_starts_need_no_set_up() {
    # shellcheck disable=SC2016
    expect 0 "${on_loopback[@]}" -n 3 sh -c '
        [ "$OMPI_COMM_WORLD_RANK" = 2 ] && sleep 0.2
        [ "$OMPI_COMM_WORLD_RANK" = 0 ] && { sleep 0.1; "$0/leader" & }
        "$0/worker" && wait' "$build/examples"
    has out "request 2: token 203, hit 32"
}

test_two_hosts_serve_as_one_does() {
    same_on_hosts "${on_loopback[@]}" -n 2 -- --group full,cp-ranks=4 --group window=100 \
        --group mamba,block-size=64 --draft-tokens 2 --blocks 1500
}

test_a_pipeline_spans_the_hosts() {
    same_on_hosts "${on_loopback[@]}" -n 2 -- --stages 2 --group full,stage=0,cp-ranks=2 \
        --group window=100 --group mamba,block-size=64,stage=1 --blocks 1500
}

test_transfers_are_reported_from_every_host() {
    expect 0 "${on_loopback[@]}" -n 3 "$kvshm" replay --mpi "${workload[@]}" --host-blocks 8k --json
    figures ranks=3 mismatches=0 leaked_blocks=0
    positive loaded_tokens
}

test_the_communicator_spans_the_hosts() {
    [ -e "$build/tests/workers/fake/libnccl.so.2" ] || return 0
    LD_LIBRARY_PATH=$build/tests/workers/fake expect 0 "${on_loopback[@]}" -n 3 "$kvshm" replay --mpi \
        "${workload[@]}" --limit 4 --device cuda --json
    figures mismatches=0 reduced_steps="$(figure steps)"
    LD_LIBRARY_PATH=$build/tests/workers/fake expect 0 "${on_loopback[@]}" -n 3 "$kvshm" replay --mpi \
        "${workload[@]}" --limit 4 --device cuda --json -n 2 --stages 2
    figures mismatches=0 reduced_steps="$(figure steps)"
}

test_run_numbers_the_ranks_across_the_hosts() {
    # shellcheck disable=SC2016
    expect 0 "${on_loopback[@]}" -n 2 "$kvshm" run --mpi -n 2 --leader "'$build/examples/leader'" -- \
        sh -c 'echo "place $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE"; exec "$0"' "$build/examples/worker"
    has out "request 2: token 203, hit 32"
    has out "place 3/4 1/2"
}

test_what_cannot_work_is_refused() {
    expect 2 "$kvshm" run --mpi -n 1 -- true
    has err "--mpi needs mpirun"
    expect 2 "${on_loopback[@]}" -n 1 "$kvshm" run --mpi --restart 1 -n 1 -- true
    has err "--restart does not work with --mpi"
}

is_serving() {
    "$kvshm" inspect "$name.host1" --json >out 2>/dev/null && [ "$(figure committed)" -gt 3 ]
}

# start_slow_group LAUNCHER...
start_slow_group() {
    timeout -k 5 120 "$@" "$kvshm" replay --mpi "${workload[@]}" -n 2 --step-time 50 --name "$name" >log 2>err &
    eventually is_serving
}

ends_badly() {
    local status=0
    wait $! || status=$?
    if [ "$status" = 0 ] || [ "$status" = 124 ]; then
        fail "status $status"
    fi
    eventually remove_remains
}

test_a_killed_relay_ends_the_group_and_names_its_host() {
    start_slow_group "${on_loopback[@]}" -n 2
    figures relayed=true state=healthy
    local relay
    relay=$(sed 's/.*"leader": { "pid": \([0-9]*\).*/\1/' out)
    expect 0 "$kvshm" inspect "$name"
    grep -qE "^. +3 .*, on host 1 \(" out || fail "the rank's host is not shown"
    kill -KILL "$relay"
    ends_badly
    grep -qE "host 1 \(.*\): the relay \(pid $relay\) was ended by signal 9" err || fail "the host is not named"
}

test_a_dead_rank_of_another_host_ends_the_group() {
    start_slow_group "${on_loopback[@]}" -n 2
    kill -KILL "$(sed 's/.*"rank": 3, "pid": \([0-9]*\).*/\1/' out)"
    ends_badly
        # Either host can be the first to say so, and mpirun then ends the other.
    grep -qE "host 1 \(.*\): rank 3 \(pid|rank 3 .* on host 1 \(.* is dead" err || fail "the rank is not named"
}

test_hosts_in_two_network_namespaces_serve_as_one_does_until_their_link_is_cut() {
    make_network || return 0
    KVSHM_LINK_MS=60000 same_on_hosts "${networked[@]}" --

    KVSHM_LINK_MS=3000 start_slow_group "${networked[@]}"
    "${on1[@]}" ip link set link1 down
    eventually grep -q "host 0 (node0): host 1 (node1) has been silent for 3 s" err
    eventually remove_remains
    "${on1[@]}" ip link set link1 up # or mpirun would wait for its daemon there
    ends_badly
}

run_tests
