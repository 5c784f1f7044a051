/* SPDX-License-Identifier: Apache-2.0 */
/* The leader process of kvshm replay, which starts it as `kvshm as-replay-leader FD`. */
#ifndef KVS_CLI_REPLAY_LEADER_H
#define KVS_CLI_REPLAY_LEADER_H

int member_replay_leader(int argc, char **argv);

#endif
