#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# The alert rules and the dashboard in monitoring/.
monitoring=$(cd "${BASH_SOURCE%/*}/../../monitoring" && pwd)
# shellcheck source=tests/cli/lib.sh
. "${BASH_SOURCE%/*}/../cli/lib.sh"

command -v promtool >/dev/null && command -v jq >/dev/null || exit 77

test_each_alert_fires_when_it_should_and_only_then() {
    local alert
    expect 0 promtool check rules "$monitoring/alerts.yml"
    expect 0 promtool test rules "$monitoring/alerts_test.yml"
    while read -r alert; do
        has "$monitoring/alerts_test.yml" "- alertname: $alert"
        has "$monitoring/alerts_test.yml" "- {alertname: $alert,"
        has "$monitoring/../docs/operating.md" "\`$alert\`"
    done < <(sed -n 's/.*- alert: //p' "$monitoring/alerts.yml")
}

test_each_query_of_the_dashboard_is_promql() {
    jq '{groups: [{name: "queries", rules: [.panels[] | .id as $id | .targets[] |
            {record: "panel\($id)\(.refId)", expr: (.expr | gsub("\\$__rate_interval"; "1m"))}]}]}' \
        "$monitoring/dashboard.json" >queries.yml || fail "it is not JSON"
    has queries.yml histogram_quantile
    expect 0 promtool check rules queries.yml
}

test_each_series_that_they_name_is_printed() {
    local series url remote=()
    mkdir remote
    [ "$HAVE_HIREDIS" = yes ] && url=$("$servers" single remote) && remote=(--remote "$url")
    start_store "$name" --memory 4M --disk disk --disk-size 4M "${remote[@]}"
    "$kvshm" replay --synthetic chat --step-time 20 --device host --name "$name" --blocks 4k \
        --store "$name" --model-id m >log 2>&1 &
    launcher=$!
    trap 'kill "$launcher"; remove_stores; wait' EXIT
    eventually "$kvshm" health "$name" --ready >out 2>err
    expect 0 "$kvshm" metrics "$name"
    grep -ohE 'kvshm_\w+' "$monitoring"/{alerts.yml,alerts_test.yml,dashboard.json} | sort -u >named
    has named kvshm_up
    [ "${#remote[@]}" != 0 ] || sed -i /remote_up/d named
    while read -r series; do
        grep -q "^$series{" out || fail "there is no $series"
    done <named
}

run_tests
