/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Deferring SIGHUP, SIGINT, SIGQUIT and SIGTERM while this process leads a worker group itself, as
 * kvshm size and kvshm bench do. Dying at once would leave the group in /dev/shm.
 */
#ifndef KVS_CLI_COMMON_STOP_SIGNALS_H
#define KVS_CLI_COMMON_STOP_SIGNALS_H

#include <kvshm/kvshm.h>

/* Keep those signals pending until unblock_stop_signals(). Also unsets $KVSHM_NAME. */
void block_stop_signals(void);
void unblock_stop_signals(void);

/* If one of them is pending, close the leader and die of that signal. */
void stop_if_signalled(struct kvshm_leader *leader);

#endif
