# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash disable=SC2034
# Open MPI, and two hosts on this one.
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export ASAN_OPTIONS=detect_leaks=0 # MPI's own
mpirun=(mpirun --oversubscribe --bind-to none --mca btl "self,tcp" --mca pml ob1 --mca odls_base_sigkill_timeout 0)

# Two network namespaces of the test's own, joined by a veth pair. They end with their holders.
make_network() {
    local i
    unshare --net true 2>/dev/null || return
    for i in 0 1; do
        unshare --net --uts sh -c "hostname node$i; touch up$i; exec sleep 300" &
        holders[i]=$!
        eventually test -e "up$i"
    done
    trap 'kill "${holders[@]}"' EXIT
    on0=(nsenter -t "${holders[0]}" -n -u)
    on1=(nsenter -t "${holders[1]}" -n -u)
    "${on0[@]}" ip link add link0 type veth peer name link1 netns "${holders[1]}" || return
    for i in 0 1; do
        nsenter -t "${holders[i]}" -n sh -c "ip link set lo up; ip addr add 10.77.0.$((i + 1))/24 dev link$i; ip link set link$i up"
    done
    printf '#!/bin/sh\nshift\nexec %s sh -c "$*"\n' "${on1[*]}" >agent
    chmod +x agent
    networked=("${on0[@]}" "${mpirun[@]}" --mca plm_rsh_agent "$PWD/agent" --mca rtc ^hwloc
        --host "10.77.0.1,10.77.0.2" -x KVSHM_LINK_MS -n 2)
}
