/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm store: running and looking after a store. */
#ifndef KVS_CLI_STORE_STORE_H
#define KVS_CLI_STORE_STORE_H

int cmd_store(int argc, char **argv);

#endif
