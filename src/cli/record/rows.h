/* SPDX-License-Identifier: Apache-2.0 */
/* The rows of a recording, each a line of JSON on standard output. docs/traces.md has the format.
 */
#ifndef KVS_CLI_RECORD_ROWS_H
#define KVS_CLI_RECORD_ROWS_H

#include <kvshm/kvshm.h>

void print_first_row(const struct kvshm_recorder_info *info);
void print_step_row(const struct kvshm_record *record);
void print_request_row(const struct kvshm_record *record, uint32_t hash_tokens);
void print_last_row(const struct kvshm_recorder_info *info);

#endif
