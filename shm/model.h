/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Which weights a process says that it has. The leader writes the record in the header, and each
 * rank the one in its own part, so a record has one writer.
 *
 * A record holds two versions, and `n_changes` selects the present one. The writer fills the other
 * version and then stores the counter, which pairs with the reader's first load of it. A writer
 * that dies before that store leaves the present version whole, and the next writer overwrites the
 * half-written one.
 *
 * A slow reader may still be copying a version when the writer comes round to it again. By then the
 * counter has moved, and the writer's release fence pairs with the reader's acquire fence, so the
 * reader's second load finds the counter changed. A torn read thus costs one retry. A reader never
 * waits for a writer to finish, so a dead writer cannot hang it.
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
