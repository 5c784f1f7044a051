/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm hand-over: replaces a worker group's leader, and waits for the new one. */
#ifndef KVS_CLI_INSPECT_HAND_OVER_H
#define KVS_CLI_INSPECT_HAND_OVER_H

int cmd_hand_over(int argc, char **argv);

#endif
