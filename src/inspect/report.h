/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A report's memory. All arrays and strings of a report belong to it, and kvshm_report_free() frees
 * them together. A failed allocation is remembered, so one kvs_report_status() at the end will do.
 */
#ifndef KVS_INSPECT_REPORT_H
#define KVS_INSPECT_REPORT_H

#include <stddef.h>

#include <kvshm/inspect.h>

/* An empty report, or NULL if memory runs out. */
struct kvshm_report *kvs_report_create(void);

/* A zeroed array, or NULL if memory runs out. */
void *kvs_report_alloc(struct kvshm_report *report, size_t count, size_t item_bytes);

/*
 * Copy a string of at most `bytes`, which needs no NUL. Bytes that are not printable UTF-8 become
 * '?'. Returns NULL if memory runs out.
 */
const char *kvs_report_text(struct kvshm_report *report, const char *text, size_t bytes);

/* KVSHM_NO_MEMORY if `report` is NULL or any allocation for it has failed. */
enum kvshm_status kvs_report_status(const struct kvshm_report *report);

#endif
