/* SPDX-License-Identifier: Apache-2.0 */
/* The lines of kvshm inspect and kvshm top about a worker group's store. */
#ifndef KVS_CLI_INSPECT_STORE_TEXT_H
#define KVS_CLI_INSPECT_STORE_TEXT_H

#include <stdint.h>
#include <stdio.h>

#include <kvshm/kvshm.h>

/* Returns the number of lines, which is zero for a group without a store. */
uint32_t print_store(FILE *out, const struct kvshm_report *report);

#endif
