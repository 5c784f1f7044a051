/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Deferring SIGHUP, SIGINT, SIGQUIT and SIGTERM while this process has a worker group or a store of
 * its own, as kvshm size and kvshm bench do. Dying at once would leave that in /dev/shm.
 */
#ifndef KVS_CLI_COMMON_STOP_SIGNALS_H
#define KVS_CLI_COMMON_STOP_SIGNALS_H

#include <stdbool.h>

#include <kvshm/kvshm.h>

/* Keep those signals pending until unblock_stop_signals(). Also unsets $KVSHM_NAME. */
void block_stop_signals(void);
void unblock_stop_signals(void);

/* Whether one of them has come, and would end this process. */
bool is_stop_pending(void);

/* If one of them is pending, close the leader and die of that signal. */
void stop_if_signalled(struct kvshm_leader *leader);

#endif
