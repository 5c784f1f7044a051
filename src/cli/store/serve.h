/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm store serve: a store's server, in the foreground. */
#ifndef KVS_CLI_STORE_SERVE_H
#define KVS_CLI_STORE_SERVE_H

int cmd_store_serve(int argc, char **argv);

#endif
