#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# kvshm run. The members' scripts are quoted so that the members expand them.
# shellcheck disable=SC2016
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

count_is() {
    [ "$(grep -cs '' "$1")" = "$2" ]
}

all_gone() {
    local pid
    while read -r pid; do
        is_gone "$pid" || return 1
    done <pids
}

# Start a group in the background, and wait until N lines are in the file pids.
start() {
    local n=$1
    shift
    "$kvshm" run --name "$name" "$@" >out 2>err &
    launcher=$!
    eventually count_is pids "$n"
}

stops_with() {
    ends_with "$1"
    all_gone || fail "a member outlived the launcher"
}

test_members_share_a_process_group_and_know_their_places() {
    KVSHM_RANK=9 RANK=9 expect 0 "$kvshm" run -n 2 --name="$name" --grace 60 \
        --leader 'echo "leader $KVSHM_NAME $KVSHM_RANKS ${KVSHM_RANK-none}"; cut -d" " -f5 /proc/$$/stat >>groups' \
        -- sh -c 'echo "$KVSHM_RANK/$KVSHM_RANKS $RANK $LOCAL_RANK $WORLD_SIZE"; cut -d" " -f5 /proc/$$/stat >>groups'
    [ "$(sort out | xargs)" = "0/2 0 0 2 1/2 1 1 2 leader $name 2 none" ] || fail "wrong variables"
    sort -u groups >distinct
    count_is distinct 1 || fail "several process groups"
    [ "$(cat distinct)" != "$(cut -d' ' -f5 /proc/$$/stat)" ] || fail "no process group of its own"
}

test_only_whoever_leads_reads_standard_input() {
    echo hello | expect 0 "$kvshm" run -n 3 sh -c 'sed "s/^/$RANK /"' || exit
    [ "$(cat out)" = "0 hello" ] || fail "wrong reader"
}

test_a_failing_members_status_is_returned() {
    expect 5 "$kvshm" run -n 2 --leader 'exit 5' -- sleep 600
    has err "the leader (pid"
    expect 137 "$kvshm" run -n 3 -- sh -c '[ "$RANK" = 1 ] && kill -9 $$; exec sleep 600'
    has err "rank 1 (pid"
}

test_ranks_may_outlast_rank_0_but_not_a_leader() {
    expect 0 "$kvshm" run -n 2 --grace 0 -- sh -c '[ "$RANK" = 0 ] || { sleep 0.3; echo late; }'
    has out late
    expect 0 "$kvshm" run -n 2 --grace 0.1 --leader true -- sleep 600
    has err "after the grace period"
}

# A member that needs $2 seconds to clear up, and then writes $1 to the file order.
write_member() {
    cat >member <<'SCRIPT'
trap 'sleep $2; echo $1 >>order; exit 0' TERM
echo $$ >>pids
while :; do sleep 0.05; done
SCRIPT
}

test_the_leader_is_signalled_first_and_the_ranks_once_it_has_exited() {
    write_member
    start 3 -n 2 --grace 60 --leader 'cd . && A=1 sh member leader 0.3; echo on >>order' -- sh member rank 0
    kill -TERM "$launcher"
    stops_with 0
    [ "$(xargs <order)" = "leader rank rank" ] || fail "the order was $(xargs <order)"
}

test_an_engine_behind_a_wrapper_has_its_grace_too() {
    write_member
    start 2 -n 2 --grace 60 -- sh -c 'sh member rank 0.3; true'
    kill -TERM "$launcher"
    stops_with 143
    grep -q rank order || fail "it was killed while clearing up"
    expect 0 "$kvshm" run -n 1 --grace 60 -- sh -c '(sleep 0.2; echo flushed >log) &'
    has log flushed
}

test_a_name_is_taken_before_its_leader_has_made_the_group() {
    start 1 -n 1 -- sh -c 'echo $$ >>pids; exec sleep 600'
    expect 1 "$kvshm" run -n 1 --name "$name" -- touch started
    [ ! -e started ] || fail "a second group started"
    kill -TERM "$launcher"
    stops_with 143
    expect 0 "$kvshm" run -n 1 --name "$name" -- true
}

test_a_name_is_taken_for_every_container_that_shares_dev_shm() {
    local elsewhere=(unshare --map-current-user --net)
    "${elsewhere[@]}" true 2>/dev/null || return 0
    start 1 -n 1 -- sh -c 'echo $$ >>pids; exec sleep 600'
    trap 'kill "$launcher"' EXIT
    expect 1 "${elsewhere[@]}" "$kvshm" run -n 1 --name "$name" -- true
    has err "another launcher"
}

# Both jobs have the same variables. Each rank must get the steps of its own leader.
test_jobs_with_equal_ports_or_pids_in_two_containers_are_two_groups() {
    local job variables
    unshare --map-current-user --net --pid --fork --mount-proc true 2>/dev/null || return 0
    cat >job <<SCRIPT
'$build/examples/leader' >"tokens\$1" &
touch "up\$1"
until [ -e up0 ] && [ -e up1 ]; do sleep 0.02; done
sleep 0.3
'$build/examples/worker' && wait \$!
SCRIPT
    for variables in "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500" \
        "OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=1 PMIX_NAMESPACE=7" \
        "MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1"; do
        rm -f up? tokens?
        for job in 0 1; do
            # shellcheck disable=SC2086
            env $variables unshare --map-current-user --net --pid --fork --mount-proc sh job $job &
        done
        wait
        has tokens0 "request 2: token 203"
        has tokens1 "request 2: token 203"
    done
}

is_stopped() {
    grep -qs '^State:.T' "/proc/$1/status"
}

is_not_stopped() {
    ! is_stopped "$1"
}

test_suspending_the_launcher_suspends_the_group() {
    start 1 -n 1 -- sh -c 'echo $$ >>pids; exec sleep 600'
    kill -TSTP "$launcher"
    eventually is_stopped "$(cat pids)"
    eventually is_stopped "$launcher"
    kill -CONT "$launcher"
    eventually is_not_stopped "$(cat pids)"
    kill -TERM "$launcher"
    stops_with 143
}

test_members_that_ignore_the_signal_are_killed_after_the_grace() {
    start 2 -n 2 --grace 0.1 -- sh -c 'trap "" TERM; echo $$ >>pids; exec sleep 600'
    kill -TERM "$launcher"
    stops_with 137
}

test_other_signals_reach_every_member_and_stop_nobody() {
    start 2 -n 2 -- sh -c 'trap "echo >>seen" USR1; echo $$ >>pids; while :; do sleep 0.05; done'
    kill -USR1 "$launcher"
    eventually count_is seen 2
    kill -INT "$launcher"
    stops_with 130
}

test_a_descendant_in_a_session_of_its_own_is_no_orphan() {
    expect 0 "$kvshm" run -n 1 --grace 0.1 -- sh -c \
        'setsid sh -c "echo \$\$ >pids; exec sleep 600" & until [ -s pids ]; do sleep 0.02; done'
    all_gone || fail "it is still there"
}

test_a_killed_launcher_leaves_neither_processes_nor_objects() {
    # The leader waits in mid-step for ranks that ignore it, and SIGTERM too.
    start 3 -n 2 --leader "echo \$\$ >>pids; exec '$build/examples/leader'" \
        -- sh -c 'trap "" TERM; echo $$ >>pids; exec sleep 600'
    eventually test -e "$shm.sync"
    kill -KILL "$launcher"
    eventually all_gone
    eventually no_objects
}

test_a_killed_leader_leaves_no_process() {
    start 3 -n 2 --leader "echo \$\$ | tee leader >>pids; exec '$build/examples/leader'" \
        -- sh -c 'echo $$ >>pids; exec sleep 600'
    eventually test -e "$shm.sync"
    kill -KILL "$(cat leader)"
    crashes_with 137
    all_gone || fail "a member outlived the launcher"
}

test_a_failing_rank_is_restarted_alone_and_only_so_often() {
    expect 7 "$kvshm" run -n 2 --restart 3 --leader 'echo >>leaders; exec sleep 600' -- sh -c \
        'echo "$KVSHM_RECOVERY_MS" >>"rank$RANK"; [ "$RANK" = 0 ] && exec sleep 600; sleep 0.1; exit 7'
    count_is rank1 4 || fail "rank 1 did not run four times"
    [ "$(cat rank0 leaders | wc -l)" -le 2 ] || fail "others were restarted"
    has rank1 300000
    has err "exited with status 7; restart 3 of 3"
}

test_a_leader_that_fails_without_a_group_restarts_everyone() {
    expect 0 "$kvshm" run -n 1 --restart 1 --grace 0.2 -- sh -c '[ -e again ] || { touch again; exit 1; }'
    expect 0 "$kvshm" run -n 2 --restart 1 --grace 0.2 --leader '
        until [ "$(cat pids 2>/dev/null | wc -l)" -ge "$(cat wanted 2>/dev/null || echo 2)" ]; do sleep 0.02; done
        [ -e wanted ] || { echo 4 >wanted; exit 1; }' -- sh -c 'echo $$ >>pids; exec sleep 600'
    all_gone || fail "a member outlived the launcher"
}

test_what_a_dead_member_left_running_ends_before_its_successor_starts() {
    cat >member <<'SCRIPT'
[ "$RANK" = 0 ] && { (sleep 600 & echo $! >helper); exec sleep 600; }
[ -e stray ] && { kill -0 "$(cat stray)" || { kill -0 "$(cat helper)" && exit 5; }; exit 6; }
until [ -s helper ]; do sleep 0.02; done
sleep 600 &
echo $! >stray
exit 1
SCRIPT
    expect 5 "$kvshm" run -n 2 --restart 1 --grace 60 -- sh member
}

test_a_member_is_restarted_though_the_others_left_the_process_group() {
    # The leader goes into a process group that its rank has made.
    expect 5 "$kvshm" run -n 2 --restart 1 --leader 'exec perl -e "
        select undef, undef, undef, 0.02 until -s q(pgid);
        setpgrp 0, qx(cat pgid); open F, q(>left); sleep 600"' -- sh -c '
        [ "$RANK" = 0 ] && exec perl -e "setpgrp; system qq(echo $$ >pgid); sleep 600"
        [ -e again ] && exit 5
        until [ -e left ]; do sleep 0.02; done; touch again; exit 1'
}

test_a_failure_that_no_restart_made_up_for_is_the_status() {
    local late='until [ -s leader ] && ! kill -0 "$(cat leader)" 2>/dev/null; do sleep 0.02; done; exit 7'
    expect 7 "$kvshm" run -n 1 --restart 5 --grace 60 --leader 'echo $$ >leader' -- sh -c "$late"
    rm leader
    expect 7 "$kvshm" run -n 2 --restart 5 -- sh -c '[ "$RANK" = 0 ] && echo $$ >leader && exit; '"$late"
    ! grep -q "restart 1" err || fail "it was restarted"
}

test_the_example_engine_outlives_its_leader_with_its_cache() {
    # The first leader is ended as it prints, after its last commit and before it closes the group.
    cat >leader <<SCRIPT
[ -e again ] && exec '$build/examples/leader'
touch again
mkfifo pipe
exec 3<>pipe 4>pipe 3<&-
exec stdbuf -oL '$build/examples/leader' >&4
SCRIPT
    ASAN_OPTIONS=verify_asan_link_order=0 expect 0 "$kvshm" run -n 2 --name "$name" --restart 1 \
        --leader 'exec sh leader' -- "$build/examples/worker"
    has err "restart 1 of 1"
    has out "request 0: token 3, hit 32"
    no_objects || fail "objects were left in /dev/shm"
}

test_as_pid_1_it_forwards_signals_and_reaps() {
    local alone=(unshare --map-current-user --pid --fork --mount-proc --kill-child)
    "${alone[@]}" true 2>/dev/null || return 0
    write_member
    expect 0 "${alone[@]}" "$kvshm" run -n 2 --grace 60 --leader '
        (sleep 0 &); until [ "$(cat pids 2>/dev/null | wc -l)" = 2 ]; do sleep 0.02; done
        while grep -qs "^State:.Z" /proc/[0-9]*/status; do sleep 0.02; done
        trap "echo leader >>order; exit 0" TERM; kill -TERM 1; while :; do sleep 0.05; done' \
        -- sh member rank 0
    [ "$(xargs <order)" = "leader rank rank" ] || fail "the order was $(xargs <order)"
    expect 5 "${alone[@]}" "$kvshm" run -n 1 -- sh -c 'exit 5'
}

test_a_survivor_whose_abort_blocks_is_killed_after_the_grace() {
    start 3 -n 3 --grace 0.2 -- sh -c \
        '[ "$RANK" = 2 ] && trap "" TERM; echo $$ | tee "rank$RANK" >>pids; exec sleep 600'
    kill -KILL "$(cat rank1)"
    stops_with 137
    has err "rank 1 (pid"
    has err "after the grace period"
}

test_a_lone_program_is_the_leader_itself() {
    printf '#!/bin/sh\necho $$ >pid\nkill -9 $$\n' >lead
    chmod +x lead
    expect 137 "$kvshm" run -n 1 --leader './lead --port=1' -- sleep 60
    has err "(pid $(cat pid))"
    has err "signal 9"
}

test_the_example_engine_runs() {
    expect 0 "$kvshm" run -n 2 --leader "'$build/examples/leader'" -- "$build/examples/worker"
    count_is out 9 || fail "expected three tokens for each of three requests"
    has out "request 0: token 3, hit 0"
    has out "request 2: token 203, hit 32"
}

test_the_example_with_its_own_scheduler_runs() {
    local id
    expect 0 "$kvshm" run -n 2 --leader "'$build/examples/planner'" -- "$build/examples/worker"
    for id in 0 1 2 3 4 5; do
        has out "request $id: last token $((1000 * id + 99 + 60))"
    done
    has out "preempted"
}

test_bad_usage_exits_2_and_help_exits_0() {
    local command
    expect 2 "$kvshm"
    expect 2 "$kvshm" $'walk\e[2J'
    has err '"walk?[2J"'
    expect 2 "$kvshm" run -- true
    expect 2 "$kvshm" run -n 2
    expect 2 "$kvshm" run -n -1 -- true
    expect 2 "$kvshm" run -n 1 --grace nan -- true
    expect 2 "$kvshm" run -n 1 --name a/b -- true
    expect 2 "$kvshm" run -n 1 --frobnicate -- true
    expect 2 "$kvshm" run -n 1 --gra 1 -- true
    has err "write --grace in full"
    expect 2 "$kvshm" run -n 1 -- ./missing
    has err 'cannot run "./missing"'
    for command in "" run hand-over replay size ls rm health top metrics events inspect check dump bench; do
        expect 0 "$kvshm" $command --help
        has out "usage: kvshm $command"
    done
}

run_tests
