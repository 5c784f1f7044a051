/* SPDX-License-Identifier: Apache-2.0 */
/* Parsing a dump that is in memory, for kvshm_report_load() and for the fuzzer. */
#ifndef KVS_INSPECT_DUMP_READ_H
#define KVS_INSPECT_DUMP_READ_H

#include <stddef.h>

#include <kvshm/inspect.h>

/* `bytes` is the whole file. KVSHM_CORRUPT: the message has the cause, without a file's name. */
enum kvshm_status kvs_dump_parse(const uint8_t *bytes, size_t n_bytes,
                                 const struct kvshm_report **report);

#endif
