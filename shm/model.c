/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/model.h"

#include <string.h>

#include "src/base/error.h"

void kvs_model_write(struct kvs_model_record *record, const struct kvs_model *model)
{
    uint64_t number = atomic_load(&record->n_changes) + 1;

    /* A reader that sees any of the new bytes must also see the counter's last change. */
    atomic_thread_fence(memory_order_release);
    record->versions[number % 2] = *model;
    atomic_store(&record->n_changes, number);
}

void kvs_model_read(const struct kvs_model_record *record, struct kvs_model *model)
{
    uint64_t number;

    do {
        number = atomic_load(&record->n_changes);
        *model = record->versions[number % 2];
        atomic_thread_fence(memory_order_acquire);
    } while (number != atomic_load(&record->n_changes));
    model->id[KVSHM_MAX_MODEL_ID] = '\0';
}

enum kvshm_status kvs_model_check_id(const char *id)
{
    if (!id || !*id || strnlen(id, KVSHM_MAX_MODEL_ID + 1) > KVSHM_MAX_MODEL_ID)
        return KVS_FAIL(KVSHM_INVALID,
                        "a model_id has 1 to %u bytes: put a digest in place of a longer text",
                        KVSHM_MAX_MODEL_ID);
    return KVSHM_OK;
}
