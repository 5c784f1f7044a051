#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# What a second host adds to a step. Run it as root, in a build folder, after `make check`.
# shellcheck source=tests/cli/network.sh
. "${BASH_SOURCE%/*}/../tests/cli/network.sh"

scratch=$(mktemp -d)
cd "$scratch" && make_network || exit
trap 'kill "${holders[@]}"; rm -r "$scratch"' EXIT

link_bytes() {
    "${on0[@]}" cat /proc/net/dev | awk '/link0/ { print $10, $2 }'
}

for pause_us in 0 5000; do
    engine=(--leader "'$build/bench/relay' $pause_us" -- "$build/bench/relay")
    echo "With $pause_us us between steps:"
    echo "  4 ranks on one host:  $("$kvshm" run -n 4 "${engine[@]}")"
    read -r sent received < <(link_bytes)
    echo "  2 ranks on each of 2: $(KVSHM_LINK_MS=10000 "${networked[@]}" "$kvshm" run --mpi -n 2 "${engine[@]}")"
    read -r now_sent now_received < <(link_bytes)
    echo "  $(((now_sent - sent) / 2000)) bytes out and $(((now_received - received) / 2000)) back in each step"
done
