/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm inspect, check and dump: the commands that read a copy of a worker group, or a dump. */
#ifndef KVS_CLI_INSPECT_INSPECT_H
#define KVS_CLI_INSPECT_INSPECT_H

int cmd_inspect(int argc, char **argv);
int cmd_check(int argc, char **argv);
int cmd_dump(int argc, char **argv);

#endif
