#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# The logic of scripts/check-gpu, on a bundle whose programs are small scripts.
top=$(cd "${BASH_SOURCE%/*}/../.." && pwd)
# shellcheck source=tests/cli/lib.sh
. "$top/tests/cli/lib.sh"

command -v python3 >/dev/null || exit 77

# program PATH TEXT
program() {
    printf '#!/bin/sh\n%s\n' "$2" >"$1"
    chmod +x "$1"
}

# package FOLDER NAME VERSION
package() {
    mkdir -p "$1/$2-$3.dist-info"
    printf 'Name: %s\nVersion: %s\n' "$2" "$3" >"$1/$2-$3.dist-info/METADATA"
}

# A source tree with a bundle, on a host whose python3 sees only the packages in the folder site.
# Each program fails unless NCCL is kept on loopback.
# shellcheck disable=SC2016
make_host() {
    local loopback='[ "$NCCL_SOCKET_IFNAME" = lo ] || exit 9'

    bundle=build/gpu-bundle
    mkdir -p scripts bin site/nvidia/nccl/lib "$bundle"/{tests/gpu,packs,stand-ins}
    cp "$top/scripts/check-gpu" scripts
    cp "$top/scripts/check-gpu" "$bundle"
    cp "$top"/tests/gpu/{host,stages}.sh "$bundle/tests/gpu"
    echo abc1234 >"$bundle/COMMIT"
    echo 2.99 >"$bundle/GLIBC"
    touch site/nvidia/nccl/lib/libnccl.so.2 "$bundle/stand-ins/libnccl.so.2"
    program "$bundle/kvshm" '[ "$1" != --version ] || exec echo kvshm 1.2.3
        '"$loopback"'; echo "  NCCL  7 steps"; echo "kvshm $1 is fine"'
    program "$bundle/gpu-check" "$loopback"'
        case $1 in
        nccl-version) IFS=:; for folder in $LD_LIBRARY_PATH; do
                case $folder in "$PWD"/*) ls "$folder/libnccl.so.2" && exit ;; esac
            done; exit 1 ;;
        time) echo "ready in 20 (target 15: missed)" ;;
        "${FAILING-}") echo "so far so good"; echo "a | b differ" >&2
            echo "kvshm: rank 0 (pid 2) exited with status 1" >&2; exit 3 ;;
        *) echo details; echo "$1 is fine" ;;
        esac'
    echo 'import sys; print("ran on", sys.argv[2])' | tee "$bundle"/tests/gpu/{engine,attention}.py >/dev/null
    program bin/nvidia-smi 'echo "NVIDIA H100, 580.1"'
    program bin/compute-sanitizer 'echo "========= ERROR SUMMARY: 0 errors"'
    program bin/python3 "exec '$(python3 -c 'import sys; print(sys.executable)')' -S \"\$@\""
    package site torch 2.11.0
    package site cffi 2.0.0
    package site numpy 2.3.0
    package site transformers 5.0.0
    export PATH=$PWD/bin:$PATH PYTHONPATH=$PWD/site NCCL_SOCKET_IFNAME=eth0
    unset LD_LIBRARY_PATH
}

# row NAME OUTCOME RESULT: the table has it, with any time.
row() {
    sed -E 's/\| [0-9.]+ s \|/|  |/' out >rows
    has rows "| $1 | $2 |  | $3"
}

test_the_table_has_the_versions_pips_nccl_and_a_missed_target() {
    make_host
    expect 0 scripts/check-gpu
    row GPU "" "NVIDIA H100"
    row Driver "" 580.1
    row NCCL "" "$PWD/site/nvidia/nccl/lib/libnccl.so.2"
    row PyTorch "" 2.11.0
    row kvshm "" "1.2.3, from abc1234"
    row "A decode step of 256 sequences" "passed, target missed" "ready in 20 (target 15: missed)"
    row "A replay whose digests are all-reduced" passed "NCCL 7 steps"
    row "The example engine against transformers" passed "ran on cuda"
    tail -n 1 out | grep -q ' passed, 0 failed, 0 not run; 1 missed' || fail "the table is not last"
}

test_a_stage_that_fails_is_named_and_the_later_ones_run() {
    make_host
    FAILING=compare expect 1 scripts/check-gpu
    row "Every array against the host's" FAILED 'exit status 3: a \| b differ |'
    row "compute-sanitizer's memcheck, on the store's copies" passed "ERROR SUMMARY: 0 errors"
    has out "1 failed, 0 not run"
}

test_a_stage_that_cannot_run_is_no_pass() {
    make_host
    rm -r site/nvidia site/transformers*
    expect 1 scripts/check-gpu
    row "NCCL on 1 rank" "not run" "there is no libnccl.so.2"
    row "The example engine against transformers" "not run" "transformers is missing"
    has out "0 failed, 4 not run"
}

test_stand_ins_are_declared_and_the_bundle_replaces_an_old_package() {
    make_host
    rm -r site/numpy*
    package site numpy 1.26.4
    package pack numpy 2.2.6
    tar -C pack -cJf "$bundle/packs/numpy-3.1-$(python3 -V | grep -oE '3\.[0-9]+' | head -n 1).tar.xz" .
    expect 0 scripts/check-gpu --stand-ins
    row GPU "" "**None: these were stand-ins"
    row "A decode step of 256 sequences" passed "ready in 20 (target 15: not judged)"
    row "The example engine against transformers" passed "ran on cpu"
    has out "numpy 2.2.6 from the bundle"
    has out "0 failed, 4 not run"
}

test_programs_that_do_not_start_name_the_glibc_that_they_need() {
    make_host
    program "$bundle/kvshm" 'echo "version GLIBC_2.99 not found" >&2; exit 1'
    expect 2 scripts/check-gpu
    has err "They need glibc 2.99"
}

# The stage ignores SIGTERM, and leaves a process in another session with a group of its own naming.
# It ends only by its limit, which the test makes pass by moving the clock.
# shellcheck disable=SC2016
test_a_stage_that_hangs_is_stopped_and_leaves_nothing() {
    program hang 'trap "" TERM; touch "/dev/shm/kvshm.$KVSHM_NAME.sync"; echo "$KVSHM_NAME" >name; echo $$ >parent
        setsid python3 -c "if 1:
            import mmap, os, time
            files = [open(path, \"a+b\") for path in (\"$1\", \"$1.older\")]
            maps = [mmap.mmap(file.fileno(), file.truncate(1)) for file in files]
            print(os.getpid(), file=open(\"child\", \"w\"), flush=True)
            time.sleep(600)" &
        exec sleep 600'
    trap 'rm -f "$shm" "$shm.older"' EXIT
    touch "$shm.older"
    mkdir scratch
    expect 0 bash -c 'scratch=scratch; . "$0"
        now_ms() { [ -s child ] && echo 999000 || echo 0; }
        stage hangs 100 ./hang "$1"
        stage "is silent" 100 true
        stage follows 100 echo fine
        run_stages; print_table yes' "$top/tests/gpu/stages.sh" "$shm"
    row hangs FAILED "stopped after its limit of 100 s"
    row "is silent" FAILED "it printed no result"
    row follows passed fine
    eventually is_gone "$(cat parent)"
    eventually is_gone "$(cat child)"
    if [ -e "$shm" ] || [ -e "/dev/shm/kvshm.$(cat name).sync" ]; then
        fail "it left objects behind"
    fi
    [ -e "$shm.older" ] || fail "an object that was not the stage's is gone"
}

# shellcheck disable=SC2016
test_a_stage_gets_no_time_that_later_ones_need() {
    mkdir scratch
    expect 0 bash -c 'scratch=scratch; . "$0"
        run_stage() { echo "limit $2"; SECONDS=$((SECONDS + $2 + ending_seconds)); }
        for i in {1..21}; do stage "$i" 150 true; done
        run_stages; [ "$SECONDS" -lt 480 ]' "$top/tests/gpu/stages.sh"
    has out "limit 150"
    [ "$(grep -c '^limit [1-9]' out)" = 21 ] || fail "not every stage had time"
}

run_tests
