/* SPDX-License-Identifier: Apache-2.0 */
/* Printing KV events as JSON lines. */
#ifndef KVS_CLI_EVENTS_PRINT_H
#define KVS_CLI_EVENTS_PRINT_H

#include <kvshm/kvshm.h>

/*
 * Print to standard output until the worker group ends or a signal comes. Returns an exit status.
 */
int events_print(struct kvshm_events *events);

#endif
