# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# Shared by the tests of the command. They run in the build folder. A test is a function whose name
# starts with test_; run_tests runs each in a subshell, in an empty folder of its own.

build=$PWD
kvshm=$build/kvshm

fail() {
    echo "FAILED: $*"
    tail -n 20 out err 2>/dev/null
    exit 1
}

# expect STATUS COMMAND...: its output goes to the files out and err.
expect() {
    local wanted=$1 status=0
    shift
    timeout -k 5 240 "$@" >out 2>err || status=$?
    [ "$status" = "$wanted" ] || fail "status $status, not $wanted: $*"
}

has() {
    grep -qF -- "$2" "$1" || fail "$1 lacks: $2"
}

# The value of a key in the JSON of the last command.
figure() {
    sed -n "s/.*\"$1\": \"\{0,1\}\([^,\" ]*\).*/\1/p" out
}

# figures KEY=VALUE...
figures() {
    local pair
    for pair; do
        [ "$(figure "${pair%=*}")" = "${pair#*=}" ] || fail "expected $pair"
    done
}

positive() {
    [ "$(figure "$1")" -gt 0 ] || fail "$1 is not above zero"
}

# eventually COMMAND...: the minute only keeps a broken test from hanging.
eventually() {
    local tries
    for ((tries = 0; tries < 3000; tries++)); do
        "$@" && return
        sleep 0.02
    done
    fail "never came true: $*"
}

is_gone() {
    ! grep -qs '^State:.[^Z]' "/proc/$1/status"
}

no_objects() {
    [ ! -e "$shm" ] && [ ! -e "$shm.sync" ]
}

# ends_with STATUS: of the last command started in the background.
ends_with() {
    local status=0
    wait $! || status=$?
    [ "$status" = "$1" ] || fail "status $status, not $1"
    no_objects || fail "objects were left in /dev/shm"
}

# The same for a group that has crashed, and so stays until it is removed.
crashes_with() {
    local status=0
    wait $! || status=$?
    [ "$status" = "$1" ] || fail "status $status, not $1"
    "$kvshm" rm "$name" || fail "it left nothing for a post-mortem"
    no_objects || fail "objects were left in /dev/shm"
}

# replay STATUS ARGUMENT...
replay() {
    local status=$1
    shift
    expect "$status" "$kvshm" replay --device host --name "$name" --json "$@"
    no_objects || fail "objects were left in /dev/shm"
}

declare -A store_pids=()
servers=$(realpath "${BASH_SOURCE%/*}/../store/servers.sh")

# start_remote KIND [ARGUMENT...]: run servers.sh in the folder remote, and set url. The test ends
# here if no remote can run. remove_stores stops the servers.
start_remote() {
    [ "${HAVE_HIREDIS-}" = yes ] || exit 0
    trap remove_stores EXIT
    mkdir remote
    # shellcheck disable=SC2034
    url=$("$servers" "$1" remote "${@:2}") || exit $(($? != 77))
}

# start_store NAME OPTION...: returns once it serves. Its output goes to NAME.out and NAME.err. When
# the test ends, its servers are killed and their stores removed. That takes the trap on EXIT, so a
# test that sets its own calls remove_stores there.
start_store() {
    [ -n "${store_pids[*]}" ] || trap remove_stores EXIT
    : >"$1.out"
    "$kvshm" store serve "$@" >"$1.out" 2>"$1.err" &
    store_pids[$1]=$!
    eventually store_has_started "$1"
}

store_has_started() {
    [ ! -s "$1.out" ] || return 0
    ! is_gone "${store_pids[$1]}" || fail "the server has ended: $(cat "$1.err")"
    return 1
}

# stop_store NAME [SIGNAL]: by default TERM. The shared memory stays.
stop_store() {
    local signal=${2:-TERM} pid=${store_pids[$1]} status=0
    store_pids[$1]=none
    kill -s "$signal" "$pid"
    wait "$pid" 2>/dev/null || status=$?
    [ "$signal" = KILL ] || [ "$status" = 0 ] || fail "the server's status is $status: $(cat "$1.err")"
}

remove_stores() {
    local store
    for store in "${!store_pids[@]}"; do
        [ "${store_pids[$store]}" = none ] || stop_store "$store" KILL
        "$kvshm" store rm "$store"
    done 2>/dev/null
    [ ! -d remote ] || "$servers" stop remote
    return 0
}

# Each test gets a new $name for its group, since a killed launcher's supervisor holds the last one
# until its members have ended. $shm is that group's segment.
run_tests() {
    local test scratch passed=0 failed=0
    for test in $(compgen -A function test_); do
        name=test-$$-$RANDOM
        shm=/dev/shm/kvshm.$name
        scratch=$(mktemp -d)
        if (cd "$scratch" && "$test"); then
            echo "ok $test"
            passed=$((passed + 1))
        else
            echo "not ok $test"
            failed=$((failed + 1))
        fi
        rm -rf "$scratch"
    done
    echo "$passed passed, $failed failed"
    [ "$failed" = 0 ] && [ "$passed" -gt 0 ]
}
