/* SPDX-License-Identifier: Apache-2.0 */
/* Checking the sequences against the cache. */
#ifndef KVS_LEADER_SEQ_ROW_AUDIT_H
#define KVS_LEADER_SEQ_ROW_AUDIT_H

#include "src/cache/audit.h"
#include "src/leader/seq/seq.h"

/* KVSHM_CORRUPT unless each row is free or has one owner, and holds what that owner believes. */
enum kvshm_status kvs_seqs_audit(const struct kvs_seqs *seqs, const struct kvs_open_ops *open);

#endif
