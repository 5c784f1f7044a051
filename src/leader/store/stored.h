/* SPDX-License-Identifier: Apache-2.0 */
/* Waiting until a sequence's KV is in the store, so that another worker group can go on with it. */
#ifndef KVS_LEADER_STORE_STORED_H
#define KVS_LEADER_STORE_STORED_H

#include "src/leader/store/store_link.h"

/* As kvshm_seq_wait_stored(). The caller completes the message of a KVSHM_WAIT. */
enum kvshm_status kvs_store_wait_stored(struct kvs_store_link *link, kvshm_seq handle,
                                        enum kvshm_tier tier, uint32_t timeout_ms,
                                        uint32_t *n_tokens);

#endif
