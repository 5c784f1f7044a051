/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm record: writes a trace of a live worker group's requests and steps. */
#ifndef KVS_CLI_RECORD_RECORD_H
#define KVS_CLI_RECORD_RECORD_H

int cmd_record(int argc, char **argv);

#endif
