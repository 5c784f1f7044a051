# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash disable=SC2154
# Runs the stages of scripts/check-gpu, and makes their table. The caller sets `scratch` to an empty
# folder, lists the stages with `stage`, and then calls run_stages and print_table.

# All stages have ended this many seconds after the script's start. One that hangs is stopped early
# enough to leave each later one least_seconds, and the time to end it.
total_seconds=470
least_seconds=5
ending_seconds=5

# It names the stages' groups and stores, and marks their processes.
run_name=check-gpu-$$-$RANDOM

names=() limits=() commands=() patterns=() obstacles=()
outcomes=() durations=() results=()
stage_pid=

# stage NAME SECONDS COMMAND...: its result is the last line on its stdout. Set for the call:
#   shows=PATTERN   the result is the last such line, and the stage fails without one
#   unless=REASON   if that is not empty, the stage cannot run
stage() {
    names+=("$1")
    limits+=("$2")
    commands+=("$(printf '%q ' "${@:3}")")
    patterns+=("${shows:-[^[:space:]]}")
    obstacles+=("${unless-}")
}

# Launchers start sessions of their own and children outlive their parents, but all inherit the mark.
find_processes() {
    grep -lszxF "CHECK_GPU_RUN=$run_name" /proc/[0-9]*/environ | cut -d/ -f3
}

# Note the objects that the stage writes to, since it may choose their names itself.
note_objects() {
    local pid

    for pid in $(find_processes); do
        sed -n 's|^[^ ]* rw-s .* \(/dev/shm/[^ ]*\)$|\1|p' "/proc/$pid/maps" 2>/dev/null
    done >>"$scratch/objects"
}

end_processes() {
    local pids tries

    for ((tries = 0; tries < (ending_seconds - 1) * 10; tries++)); do
        mapfile -t pids < <(find_processes)
        [ "${#pids[@]}" -gt 0 ] || return 0
        if [ "$tries" = 0 ]; then
            kill -TERM "${pids[@]}"
        elif [ "$tries" -ge 10 ]; then
            kill -KILL "${pids[@]}"
        fi
        sleep 0.1
    done 2>/dev/null
    echo "check-gpu: processes ${pids[*]} do not end, even when killed" >&2
}

# An object that is older than the stage, or that some process still maps, is not the stage's own.
remove_objects() {
    local object

    rm -f /dev/shm/kvshm*."$run_name"{,.*}
    sort -u "$scratch/objects" | grep -vxFf "$scratch/older" | while read -r object; do
        [ ! -e "$object" ] || grep -qsF "$object" /proc/[0-9]*/maps || rm -f "$object"
    done
}

# Also for a trap. It does nothing between stages.
end_stage() {
    [ "$stage_pid" ] || return 0
    note_objects
    end_processes
    remove_objects
    stage_pid=
}

now_ms() {
    local seconds

    read -r seconds _ </proc/uptime
    echo $((10#${seconds/./}0))
}

# The last line on stderr, or else on stdout. kvshm's launcher ends with lines that give no cause.
find_cause() {
    grep -ahvE '^\s*$|^kvshm: (the group stays|.*\) (exited with|was ended by))' "$scratch"/{out,err} | tail -n 1
}

# run_stage INDEX SECONDS
run_stage() {
    local i=$1 start_ms status='' pause=0.01

    printf '%s\n' /dev/shm/* >"$scratch/older"
    : >"$scratch/objects"
    start_ms=$(now_ms)
    CHECK_GPU_RUN=$run_name KVSHM_NAME=$run_name "$BASH" -c "exec ${commands[i]}" \
        </dev/null >"$scratch/out" 2>"$scratch/err" &
    stage_pid=$!
    while [ -z "$status" ] && [ $(($(now_ms) - start_ms)) -lt $(($2 * 1000)) ]; do
        sleep "$pause"
        pause=0.1
        note_objects
        kill -0 "$stage_pid" || {
            wait "$stage_pid"
            status=$?
        }
    done 2>/dev/null
    durations[i]=$(($(now_ms) - start_ms))
    [ "$status" ] || disown "$stage_pid"
    results[i]=$(grep -aE -- "${patterns[i]}" "$scratch/out" | tail -n 1)

    outcomes[i]=FAILED
    if [ -z "$status" ]; then
        results[i]="stopped after its limit of $2 s"
    elif [ "$status" != 0 ]; then
        results[i]="exit status $status: $(find_cause)"
    elif [ -z "${results[i]}" ]; then
        results[i]="it printed no result. $(find_cause)"
    else
        outcomes[i]=passed
    fi
    tail -qn 60 "$scratch"/{out,err}
    end_stage
}

run_stages() {
    local i left

    for i in "${!names[@]}"; do
        echo "==> ${names[i]}"
        if [ "${obstacles[i]}" ]; then
            outcomes[i]="not run" results[i]=${obstacles[i]}
            echo "${obstacles[i]}"
            continue
        fi
        left=$((total_seconds - SECONDS - ending_seconds -
            (${#names[@]} - 1 - i) * (least_seconds + ending_seconds)))
        left=$((left > least_seconds ? left : least_seconds))
        run_stage "$i" $((limits[i] < left ? limits[i] : left))
    done
}

# print_row CELL...
print_row() {
    local cell words

    for cell; do
        cell=${cell//[[:cntrl:]]/ }
        read -ra words <<<"${cell#=========}" # as compute-sanitizer starts its lines
        cell=${words[*]}
        printf '| %s ' "${cell//|/\\|}"
    done
    echo '|'
}

# count_stages OUTCOME
count_stages() {
    printf '%s\n' "${outcomes[@]}" | grep -cx "$1"
}

# print_table JUDGES [NAME VALUE]...: the pairs come first. JUDGES is "yes" if the stages' verdicts on
# their speed targets count. A target that is missed does not fail its stage.
print_table() {
    local judges=$1 i outcome result duration n_missed=0

    print_row Check Outcome Time Result
    print_row --- --- ---: ---
    for ((i = 2; i < $#; i += 2)); do
        print_row "${@:i:1}" "" "" "${@:i+1:1}"
    done
    for i in "${!names[@]}"; do
        outcome=${outcomes[i]} result=${results[i]} duration=
        if [ "$judges" != yes ]; then
            result=$(sed -E 's/: (met|missed)\)/: not judged)/g' <<<"$result")
        elif [[ $outcome = passed && $result = *": missed)"* ]]; then
            outcome="passed, target missed" n_missed=$((n_missed + 1))
        fi
        [ -z "${durations[i]-}" ] || duration="$((durations[i] / 1000)).$((durations[i] % 1000 / 100)) s"
        print_row "${names[i]}" "$outcome" "$duration" "$result"
    done

    result="$(count_stages passed) passed, $(count_stages FAILED) failed, $(count_stages "not run") not run"
    [ "$n_missed" = 0 ] || result+="; $n_missed missed a speed target"
    print_row "All ${#names[@]} stages" "" "$SECONDS s" "$result"
}
