/* SPDX-License-Identifier: Apache-2.0 */
/* Serving metrics over HTTP. Built only if there is libmicrohttpd. */
#ifndef KVS_CLI_INSPECT_METRICS_HTTP_H
#define KVS_CLI_INSPECT_METRICS_HTTP_H

/*
 * Serve that worker group's metrics, or with NULL all groups', at "[ADDRESS:]PORT". Prints the URL
 * once it listens, and returns an exit status at SIGINT or SIGTERM.
 */
int serve_metrics(const char *name, const char *address);

#endif
