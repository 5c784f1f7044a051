#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# kvshm metrics, printed and served, and the same figures in inspect and top.
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/lib.sh"

clean_up() {
    kill "${launcher-}" "${server-}" "${other-}" 2>/dev/null
    remove_stores
    wait
    rm -f "$shm" "$shm".sync "$shm"-*
}

# start_group REQUESTS OUTPUT_TOKENS OPTION...: prompts of 100 tokens, of which two run at once.
start_group() {
    yes "{\"input_length\": 100, \"output_length\": $2, \"hash_ids\": []}" | head -n "$1" >trace
    "$kvshm" replay trace --step-time 10 --max-seqs 2 --device host --name "$name" --json "${@:3}" \
        >result 2>log &
    launcher=$!
    trap clean_up EXIT
    eventually "$kvshm" health "$name" --ready >out 2>err
}

# Two requests run for as long as any test, and two wait.
start_queue() {
    start_group 4 30000
    eventually shows waiting_seqs=2 used_rows=2 time_to_first_token_seconds_count=2
}

# start_server ARGUMENT...: sets url and port.
start_server() {
    rm -f address
    "$kvshm" metrics "$@" >address 2>server.log &
    server=$!
    trap clean_up EXIT
    eventually grep -qs /metrics address
    url=$(sed 's/^Serving //' address)
    port=${url##*:} port=${port%/*}
}

# stop_server SIGNAL: under a sanitizer, a leak makes it fail.
stop_server() {
    kill "-$1" "$server"
    wait "$server" || fail "it did not stop cleanly: $(cat server.log)"
}

can_serve() {
    [ "$HAVE_MHD" = yes ] && command -v curl >/dev/null
}

get() {
    curl --silent --globoff --noproxy '*' --max-time 60 "$@"
}

# value METRIC [GROUP]: in the file out.
value() {
    sed -n "s/^kvshm_$1{group=\"${2-$name}\"} //p" out
}

# shows METRIC=VALUE...: take a scrape, from the server if there is one.
shows() {
    local pair
    if [ -n "${url-}" ]; then get --fail "$url"; else "$kvshm" metrics "$name"; fi >out 2>err || return
    for pair; do
        [ "$(value "${pair%=*}")" = "${pair#*=}" ] || return
    done
}

is_well_formed() {
    [ -z "$(grep '^#' out | cut -d' ' -f2,3 | sort | uniq -d)" ] || fail "a family has two heads"
    awk -F'[{ ]' '
        /^# TYPE/ { family = $3 }
        /^#/ { next }
        $1 != family && $1 !~ "^" family "_(bucket|sum|count)$" { exit 1 }
        $1 ~ /_bucket$/ { if ($NF < count) exit 1; count = $NF; last = $2 }
        $1 ~ /_count$/ { if ($NF != count || last !~ /le="\+Inf"/) exit 1; count = 0 }
    ' out || fail "a sample is outside its family, or a histogram contradicts itself"
    ! command -v promtool >/dev/null || promtool check metrics <out || fail "promtool refuses them"
}

test_the_totals_are_those_of_the_replay() {
    local tokens steps preemptions
    start_group 4 150 --blocks 24
    # A second name keeps the objects once the replay has removed them.
    ln "$shm" "$shm-kept"
    ln "$shm.sync" "$shm-kept.sync" || fail "the replay is over already"
    ends_with 0
    cp result out
    figures completed=4 output_tokens=600
    positive preemptions
    tokens=$(figure output_tokens) steps=$(figure steps) preemptions=$(figure preemptions)

    local name=$name-kept
    shows generated_tokens_total="$tokens" preemptions_total="$preemptions" waiting_seqs=0 waiting_tokens=0 \
        step_duration_seconds_count="$steps" time_to_first_token_seconds_count=4 || fail "$(grep -v '^#\|_bucket' out)"
    is_well_formed
    has out "kvshm_step_duration_seconds_bucket{group=\"$name\",le=\"0.00015\"} "
    has out "kvshm_time_to_first_token_seconds_bucket{group=\"$name\",le=\"700\"} 4"

    local sum_ns
    sum_ns=$((10#$(value step_duration_seconds_sum | tr -d .)))
    expect 0 "$kvshm" dump "$name" saved
    expect 0 "$kvshm" inspect saved --json
    figures generated_tokens=600 preemptions="$preemptions" waiting_seqs=0
    has out "\"step_time\": { \"count\": $steps, \"sum_ns\": $sum_ns, \"buckets\": [ { \"bound_ns\": "
    has out '"first_token_time": { "count": 4, '
    expect 0 "$kvshm" inspect saved
    has out "0 waiting, with 0 tokens; $preemptions preempted; 600 tokens generated"
}

test_the_queue_is_what_waits_and_a_new_leader_does_not_inherit_it() {
    start_queue
    shows waiting_tokens=200 || fail "the prompts do not add up"
    expect 0 "$kvshm" top "$name"
    has out "Queue     2 waiting, with 200 tokens; 0 preempted"
    grep -qE 'Times +step p50 [0-9.]+ m?s, p99 [0-9.]+ m?s; first token p50 ' out || fail "it has no times"
    # The new leader submits the same four requests again.
    expect 0 "$kvshm" hand-over "$name"
    eventually shows leader_restarts_total=1 time_to_first_token_seconds_count=4 waiting_seqs=2 waiting_tokens=200
}

test_top_on_a_terminal_shows_only_what_happened_since_its_last_frame() {
    command -v script >/dev/null || return 0
    start_queue
    # shellcheck disable=SC2094
    { eventually grep -qs "step p50 .*; no first token" frames >&2 && echo q; } |
        script -qec "'$kvshm' top $name --interval 0.1" /dev/null >frames
    has frames "; first token p50"
    has frames "; no first token"
    grep -qE " [1-9][0-9]* generated tokens/s, 0.0 preemptions/s" frames || fail "it has no rates"
}

test_groups_that_cannot_be_read_do_not_spoil_the_others() {
    local copy pair reasons=(empty=starting junk=corrupt later=corrupt cut=corrupt)
    start_queue
    for copy in dead later cut foreign; do
        cp "$shm" "$shm-$copy"
        cp "$shm.sync" "$shm-$copy.sync" || fail "there is no room for a copy"
    done
    : >"$shm-empty"
    yes | head -c 64k >"$shm-junk"
    printf '\377' | dd of="$shm-later" bs=1 seek=8 conv=notrunc status=none # the format's number
    truncate -s -64k "$shm-cut"
    ! chown nobody "$shm-foreign" 2>/dev/null || reasons+=(foreign=inaccessible)

    expect 0 "$kvshm" metrics --all
    is_well_formed
    [ "$(value up) $(value healthy) $(value waiting_tokens)" = "1 1 200" ] || fail "the live group is wrong"
    [ "$(value up "$name-dead") $(value healthy "$name-dead")" = "1 0" ] || fail "the dead group is wrong"
    for pair in "${reasons[@]}"; do
        copy=$name-${pair%=*}
        has out "kvshm_up{group=\"$copy\"} 0"
        [ "$(grep "group=\"$copy\"" out | grep -v ' 0$')" = "kvshm_down{group=\"$copy\",reason=\"${pair#*=}\"} 1" ] ||
            fail "expected only $pair"
        expect 1 "$kvshm" metrics "$copy"
        expect 0 "$kvshm" metrics --all
    done
}

# prints SERIES: a line of kvshm metrics --all, which may be a pattern.
prints() {
    "$kvshm" metrics --all >out 2>err && grep -qx "kvshm_$1" out
}

test_a_shared_store_appears_once_and_outlives_its_groups_and_its_server() {
    local store="store=\"$name\""
    start_store "$name" --memory 4M --disk disk --disk-size 8M
    start_group 4 30000 --store "$name" --model-id m
    "$kvshm" replay trace --step-time 10 --device host --name "$name-2" --store "$name" --model-id n >log2 2>&1 &
    other=$!
    eventually prints "store_clients{$store} 2"
    eventually prints "tier_objects{$store,tier=\"disk\"} [1-9][0-9]*"
    is_well_formed
    [ -z "$(grep -v '^#' out | cut -d' ' -f1 | sort | uniq -d)" ] || fail "a series is there twice"
    has out "kvshm_store_info{group=\"$name-2\",$store} 1"
    has out "kvshm_tier_capacity_bytes{$store,tier=\"memory\"} 4194304"
    ! grep -q "^kvshm_tier_.*group=\"$name\|$store.*remote\|remote.*$store" out || fail "it has a tier too many"
    eventually shows store_usable=1 late_fetches_total=0
    has out "kvshm_store_serving{$store} 1"

    stop_store "$name" KILL
    shows store_usable=0 || fail "the group can use a dead store"
    kill "$launcher" "$other"
    wait
    prints "store_serving{$store} 0" || fail "the dead server is not shown"
    has out "kvshm_store_up{$store} 1"
}

test_a_store_that_a_group_names_is_shown_though_it_is_not_there() {
    start_group 4 30000 --store "$name" --model-id m
    shows store_usable=0 || fail "the group can use no store"
    has out "kvshm_store_up{store=\"$name\"} 0"
    has out "kvshm_store_serving{store=\"$name\"} 0"
    expect 0 "$kvshm" inspect "$name"
    has out "Not in use: cannot open store \"$name\": it does not exist"
    expect 0 "$kvshm" inspect "$name" --json
    figures store_name="$name" store=null
}

test_inspect_top_and_a_dump_show_the_tiers_of_a_shared_store() {
    local command
    start_store "$name" --memory 4M --disk disk --disk-size 8M
    start_group 4 30000 --store "$name" --model-id m
    eventually prints "tier_objects{store=\"$name\",tier=\"disk\"} [1-9][0-9]*"
    stop_store "$name"
    expect 0 "$kvshm" dump "$name" saved
    for command in "inspect $name" "inspect saved" "top $name"; do
        # shellcheck disable=SC2086
        expect 0 "$kvshm" $command
        has out "Store     \"$name\", NOT SERVED; "
        has out "Not in use: the store's server is not running"
        grep -qE 'Memory .* of 4 MiB .*; [1-9][0-9]* objects, 0 evicted' out || fail "$command has no memory"
        grep -qE '[1-9][0-9]* written, 0 read; 0 dropped, 0 corrupt, 0 errors' out || fail "$command has no disk"
    done
    expect 1 "$kvshm" store stats "$name" --json
    mv out stats
    expect 0 "$kvshm" inspect saved --json
    has out "\"late_fetches\": 0, \"store\": $(cat stats)"
}

test_host_blocks_are_a_tier_of_their_group() {
    local tier="{group=\"$name\",tier=\"memory\"}"
    start_group 4 30000 --host-blocks 8 -n 2 --token-bytes 64
    eventually prints "tier_evictions_total$tier [1-9][0-9]*"
    is_well_formed
    has out "kvshm_tier_capacity_bytes$tier $((8 * 2 * 16 * 64))"
    shows host_blocks=8 store_usable=1 || fail "the group does not use them"
    ! grep -q 'store=' out || fail "it names a shared store"
    expect 0 "$kvshm" inspect "$name"
    has out "Store     8 host blocks; "
}

test_the_commands_for_groups_leave_a_store_of_the_same_name_alone() {
    start_store "$name" --memory 4M
    stop_store "$name" KILL
    expect 0 "$kvshm" ls
    ! grep -qF "$name" out || fail "the store is listed as a group"
    expect 1 "$kvshm" rm "$name"
    start_queue # a group that starts also clears up after dead ones
    prints "store_up{store=\"$name\"} 1" || fail "the store is gone"
}

test_the_server_outlives_its_group_and_never_pauses_it() {
    can_serve || return 0
    start_server "$name" --listen 0
    [ "$url" = "http://127.0.0.1:$port/metrics" ] || fail "it serves $url"
    ! command -v ss >/dev/null || [ "$(ss -Hltnp | awk "/pid=$server,/ { print \$4 }")" = "127.0.0.1:$port" ] ||
        fail "it listens beyond loopback"
    shows up=0 healthy= || fail "a group is there"
    has out "kvshm_down{group=\"$name\",reason=\"absent\"} 1"
    is_well_formed
    for _ in first second; do
        start_queue
        shows up=1 waiting_tokens=200 pauses_total=0 || fail "it does not follow the name"
        is_well_formed
        kill "$launcher"
        eventually shows up=0 healthy=
        wait "$launcher"
    done
    stop_server TERM
}

test_a_group_that_ends_leaves_the_list_of_all() {
    can_serve || return 0
    start_server --all --listen 127.0.0.1:0
    start_queue
    kill "$launcher"
    eventually shows up=
    stop_server INT
}

test_the_server_answers_only_a_get_of_its_metrics() {
    can_serve || return 0
    start_server "$name" --listen 0
    get --head "$url" >out
    has out "Content-Type: text/plain; version=0.0.4"
    get --include "${url%metrics}other" >out
    has out "HTTP/1.1 404"
    get --include --data x "$url" >out
    has out "HTTP/1.1 405"
    expect 1 "$kvshm" metrics --all --listen "$port"
    has err "cannot listen on port $port of 127.0.0.1: Address already in use"
    stop_server TERM
    start_server "$name" --listen "$port" # at once, though its closed connections linger
    shows up=0 || fail "it does not serve"
}

test_the_server_takes_an_ipv6_address() {
    can_serve && grep -qs '^0*1 .* lo$' /proc/net/if_inet6 || return 0
    start_server "$name" --listen '[::1]:0'
    has address "http://[::1]:"
    shows up=0 || fail "it does not serve"
}

test_idle_connections_are_limited_and_time_out() {
    local fd
    can_serve || return 0
    start_server "$name" --listen 0
    for _ in {1..16}; do
        exec {fd}<>"/dev/tcp/127.0.0.1/$port"
    done
    ! shows || fail "one client got more connections"
    timeout 60 cat <&"$fd" || fail "an idle connection stays open"
    eventually shows up=0
}

has_no_connection() {
    [ "$(find "/proc/$server/fd" -lname 'socket:*' ! -name '[012]' | wc -l)" = 1 ]
}

# After 300 scrapes: the server's descriptors, and its KiB of private memory.
scrape_and_measure() {
    get --fail "$url?[1-300]" >out || fail "a scrape failed"
    eventually has_no_connection
    n_fds=$(find "/proc/$server/fd" -type l | wc -l)
    kib=$(awk '/^Anonymous/ { print $2 }' "/proc/$server/smaps_rollup")
}

test_scrapes_leave_nothing_behind() {
    local n_fds kib
    can_serve || return 0
    start_queue
    start_server "$name" --listen 0
    scrape_and_measure
    local first_fds=$n_fds first_kib=$kib
    scrape_and_measure
    [ "$n_fds" = "$first_fds" ] || fail "descriptors leak"
    ! grep -qF "$shm" "/proc/$server/maps" || fail "the group stays mapped"
    # ASan holds freed memory back, and looks for leaks itself at the exit.
    grep -q '^CFLAGS = .*sanitize' "$build/Makefile" || [ $((kib - first_kib)) -lt 300 ] || fail "memory leaks"
    stop_server TERM
}

test_bad_usage_is_refused_before_anything_listens() {
    local address
    expect 2 "$kvshm" metrics "$name" --all
    expect 2 "$kvshm" metrics --listen 0
    expect 2 "$kvshm" metrics 'a"b' --listen 0
    has err "cannot name a group"
    if [ "$HAVE_MHD" != yes ]; then
        expect 1 "$kvshm" metrics --all --listen 0
        has err "built without libmicrohttpd"
        return
    fi
    for address in "" 65536 -1 1k :0 127.0.0.1 127.0.0.1: localhost:0 ::1:0 '[::1]' '[]:0'; do
        expect 2 "$kvshm" metrics --all --listen "$address"
        has err "--listen takes a port"
    done
}

run_tests
