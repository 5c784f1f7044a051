/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm replay: serves a trace on a real worker group, whose ranks verify the KV that they read. */
#ifndef KVS_CLI_REPLAY_REPLAY_H
#define KVS_CLI_REPLAY_REPLAY_H

int cmd_replay(int argc, char **argv);

#endif
