/* SPDX-License-Identifier: Apache-2.0 */
/* Keeps a list of a report's allocations, hidden behind the public struct. */
#include "src/inspect/report.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "src/base/error.h"
#include "src/base/text.h"

struct allocation {
    struct allocation *next;
    max_align_t data[];
};

struct owned_report {
    struct kvshm_report report; /* first, so that pointers to the two can be cast */
    struct allocation *allocations;
    bool is_out_of_memory;
};

struct kvshm_report *kvs_report_create(void)
{
    struct owned_report *owned = calloc(1, sizeof(*owned));

    if (!owned)
        return NULL;
    /* Defaults for the fields that an older dump does not have. */
    owned->report.model_id = owned->report.awaited = "";
    owned->report.store_name = owned->report.store_trouble = "";
    owned->report.culprit = KVSHM_NOBODY;
    return &owned->report;
}

void kvshm_report_free(const struct kvshm_report *report)
{
    struct owned_report *owned = (struct owned_report *)report;

    while (owned && owned->allocations) {
        struct allocation *allocation = owned->allocations;

        owned->allocations = allocation->next;
        free(allocation);
    }
    free(owned);
}

void *kvs_report_alloc(struct kvshm_report *report, size_t count, size_t item_bytes)
{
    struct owned_report *owned = (struct owned_report *)report;
    struct allocation *allocation = count <= SIZE_MAX / 2 / item_bytes
                                        ? calloc(1, sizeof(*allocation) + count * item_bytes)
                                        : NULL;

    owned->is_out_of_memory |= !allocation;
    if (!allocation)
        return NULL;
    allocation->next = owned->allocations;
    owned->allocations = allocation;
    return allocation->data;
}

enum kvshm_status kvs_report_status(const struct kvshm_report *report)
{
    if (!report || ((const struct owned_report *)report)->is_out_of_memory)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for a report");
    return KVSHM_OK;
}

const char *kvs_report_text(struct kvshm_report *report, const char *text, size_t bytes)
{
    size_t length = strnlen(text, bytes);
    char *copy = kvs_report_alloc(report, length + 1, 1);

    if (copy)
        kvs_make_printable(memcpy(copy, text, length));
    return copy;
}
