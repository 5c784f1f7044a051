/* SPDX-License-Identifier: Apache-2.0 */
/* A report's memory, which is freed as a whole, and its texts, which are safe to print. */
#include <stdlib.h>

#include "src/base/text.h"
#include "src/inspect/inspector.h"

struct piece {
    struct piece *next;
    max_align_t data[];
};

struct owned_report {
    struct kvshm_report report; /* first, so that its address is this one's */
    struct piece *pieces;
    bool has_run_out;
};

struct kvshm_report *kvs_report_create(void)
{
    struct owned_report *owned = calloc(1, sizeof(*owned));

    if (!owned)
        return NULL;
    /* What an older dump lacks. */
    owned->report.model_id = owned->report.awaited = "";
    owned->report.culprit = KVSHM_NOBODY;
    return &owned->report;
}

void kvshm_report_free(const struct kvshm_report *report)
{
    struct owned_report *owned = (struct owned_report *)report;

    while (owned && owned->pieces) {
        struct piece *piece = owned->pieces;

        owned->pieces = piece->next;
        free(piece);
    }
    free(owned);
}

void *kvs_report_alloc(struct kvshm_report *report, size_t count, size_t item_bytes)
{
    struct owned_report *owned = (struct owned_report *)report;
    struct piece *piece =
        count <= SIZE_MAX / 2 / item_bytes ? calloc(1, sizeof(*piece) + count * item_bytes) : NULL;

    owned->has_run_out |= !piece;
    if (!piece)
        return NULL;
    piece->next = owned->pieces;
    owned->pieces = piece;
    return piece->data;
}

enum kvshm_status kvs_report_status(const struct kvshm_report *report)
{
    if (!report || ((const struct owned_report *)report)->has_run_out)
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
