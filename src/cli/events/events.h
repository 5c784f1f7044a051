/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm events: follows a worker group's KV events, and prints or publishes them. */
#ifndef KVS_CLI_EVENTS_EVENTS_H
#define KVS_CLI_EVENTS_EVENTS_H

int cmd_events(int argc, char **argv);

#endif
