#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# Valkey or Redis servers for tests, on free ports of 127.0.0.1 and without persistence.
#
#   servers.sh single DIR [SETTING...]              start one server and print its URL
#   servers.sh tls DIR [SETTING...]                 the same on TLS, with a certificate for localhost;
#                                                   clients need DIR/ca.pem, client.pem and client.key
#   servers.sh cluster DIR [REPLICAS [SETTING...]]  three primaries, which come first in the URL
#   servers.sh restart DIR PORT                     end that server if it runs, and start it empty
#   servers.sh cli PORT ARGUMENT...                 run the server's client on that port
#   servers.sh stop DIR                             end all servers that were started in DIR
#
# A SETTING is a line of the configuration, such as "maxmemory 4mb". Each server has DIR/PORT.pid
# and DIR/PORT.log. The exit status is 77 if no server is installed.
set -euo pipefail

# Debian's redis-tools has the server under the name redis-check-rdb, and starts no service.
server=$(type -P valkey-server redis-server redis-check-rdb | sed -n 1p) || true
client=$(type -P valkey-cli redis-cli | sed -n 1p) || true

fail() {
    echo "servers.sh: $*" >&2
    exit 1
}

# The minute only keeps a broken test from hanging.
eventually() {
    local deadline=$((SECONDS + 60))

    until "$@"; do
        [ "$SECONDS" -lt "$deadline" ] || fail "never came true: $*"
        sleep 0.02
    done
}

cli() {
    "$client" -h 127.0.0.1 -p "$@"
}

# A server works in DIR, which tells it from a later process with the same pid.
is_gone() {
    [ ! -e "$1.pid" ] || [ ! "/proc/$(<"$1.pid")/cwd" -ef . ]
}

is_ready() {
    grep -qi 'ready to accept connections' "$1.log"
}

is_ready_or_gone() {
    is_ready "$1" || is_gone "$1"
}

launch() {
    : >"$1.log"
    (exec -a redis-server "$server" "$PWD/$1.conf") </dev/null >>"$1.log" 2>&1 &
    echo $! >"$1.pid"
    disown
    eventually is_ready_or_gone "$1"
    is_ready "$1"
}

end() {
    is_gone "$1" || kill -KILL "$(<"$1.pid")" 2>/dev/null || true
    eventually is_gone "$1"
    rm -f "$1.pid" "$1.rdb"
}

# start SETTING...: print the port. In a setting, @PORT@ is that port and @BUS@ is a second one.
# Both lie below the ports of outgoing connections. If one is taken, the server exits.
start() {
    local port tries

    for ((tries = 0; tries < 20; tries++)); do
        port=$((10000 + RANDOM % 10000))
        [ ! -e "$port.conf" ] || continue
        printf '%s\n' 'bind 127.0.0.1' "port $port" 'save ""' 'appendonly no' "dbfilename $port.rdb" \
            'repl-diskless-sync-delay 0' "$@" |
            sed "s/@PORT@/$port/; s/@BUS@/$((port + 10000))/" >"$port.conf"
        if launch "$port"; then
            echo "$port"
            return
        fi
        rm "$port.pid"
        grep -q 'already in use' "$port.log" || break
    done
    fail "the server does not start: $(tail -n 5 "$port.log")"
}

# certify NAME [OPTION...]: make NAME.pem and NAME.key.
certify() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj "/CN=$1" \
        -keyout "$1.key" -out "$1.pem" "${@:2}" 2>openssl.log || fail "$(<openssl.log)"
}

start_tls() {
    local signed=(-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE)

    certify ca
    certify server "${signed[@]}" -addext subjectAltName=DNS:localhost
    certify client "${signed[@]}"
    start 'port 0' 'tls-port @PORT@' 'tls-ca-cert-file ca.pem' 'tls-cert-file server.pem' \
        'tls-key-file server.key' "$@"
}

has_joined() {
    local info

    info=$(cli "$1" cluster info && cli "$1" info replication)
    [[ $info = *cluster_state:ok* && $info = *cluster_slots_ok:16384* && $info != *link_status:down* ]]
}

# knows_replicas PORT COUNT: a node ignores a takeover by a replica that gossip has not yet told it of.
knows_replicas() {
    [ "$(cli "$1" cluster nodes | grep -c slave)" = "$2" ]
}

start_cluster() {
    local replicas=${1-0} nodes=() node port

    while [ "${#nodes[@]}" -lt $((3 * (1 + replicas))) ]; do
        port=$(start 'cluster-enabled yes' 'cluster-port @BUS@' 'cluster-config-file @PORT@.nodes' \
            'bind-source-addr 127.0.0.1' 'cluster-node-timeout 3000' \
            'cluster-require-full-coverage no' "${@:2}") || exit
        nodes+=("127.0.0.1:$port")
    done
    "$client" --cluster create "${nodes[@]}" --cluster-replicas "$replicas" --cluster-yes \
        </dev/null >create.log 2>&1 || fail "the cluster does not form: $(tail -n 5 create.log)"
    for node in "${nodes[@]}"; do
        eventually has_joined "${node#*:}"
        eventually knows_replicas "${node#*:}" $((3 * replicas))
    done
    (IFS=, && echo "redis://${nodes[*]}")
}

stop() {
    local file

    for file in *.pid; do
        [ ! -e "$file" ] || end "${file%.pid}"
    done
}

[ $# -ge 2 ] || fail "usage: servers.sh single|tls|cluster|restart|stop DIR ..., or cli PORT ..."
if [ "$1" != stop ] && { [ -z "$server" ] || [ -z "$client" ]; }; then
    echo "servers.sh: there is no Valkey or Redis (Debian: redis-tools)" >&2
    exit 77
fi
if [ "$1" != cli ]; then
    mkdir -p "$2"
    cd "$2"
fi
case $1 in
single) port=$(start "${@:3}") && echo "redis://127.0.0.1:$port" ;;
tls) port=$(start_tls "${@:3}") && echo "rediss://localhost:$port" ;;
cluster) start_cluster "${@:3}" ;;
restart) end "$3" && { launch "$3" || fail "the server does not start: $(tail -n 5 "$3.log")"; } ;;
cli) cli "${@:2}" ;;
stop) stop ;;
*) fail "there is no command $1" ;;
esac
