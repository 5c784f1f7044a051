/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm run: starts an engine's leader and ranks as one worker group. */
#ifndef KVS_CLI_RUN_RUN_H
#define KVS_CLI_RUN_RUN_H

int cmd_run(int argc, char **argv);

#endif
