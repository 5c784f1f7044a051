/* SPDX-License-Identifier: Apache-2.0 */
/* Ending the leases of clients that are gone, and taking back what they had reserved. */
#ifndef KVS_STORE_SERVER_LEASES_H
#define KVS_STORE_SERVER_LEASES_H

#include "src/store/server/server.h"

/* Look at every lease. It makes a system call for each. */
void kvs_leases_sweep(struct kvshm_store_server *server, uint64_t now_ns);

#endif
