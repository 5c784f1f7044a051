/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Which weights a member says that it has: the leader in the header, and each rank in its part.
 *
 * A record has two versions, and its counter selects the present one. The one writer fills the
 * other version and then moves the counter, so a writer that dies leaves a whole version behind. A
 * version is written again only after the counter has moved, so a reader's copy is whole if the
 * counter was the same before and after.
 */
#ifndef KVS_SHM_MODEL_H
#define KVS_SHM_MODEL_H

#include "shm/format.h"

void kvs_model_write(struct kvs_model_record *record, const struct kvs_model *model);

/* The copy's id has a terminator, whatever the record holds. */
void kvs_model_read(const struct kvs_model_record *record, struct kvs_model *model);

/* KVSHM_INVALID unless a caller's text has 1 to KVSHM_MAX_MODEL_ID bytes. */
enum kvshm_status kvs_model_check_id(const char *id);

#endif
