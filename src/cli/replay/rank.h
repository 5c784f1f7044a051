/* SPDX-License-Identifier: Apache-2.0 */
/* A rank process of kvshm replay, which starts it as `kvshm as-replay-rank FD`. */
#ifndef KVS_CLI_REPLAY_RANK_H
#define KVS_CLI_REPLAY_RANK_H

int member_replay_rank(int argc, char **argv);

#endif
