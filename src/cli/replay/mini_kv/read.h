/* SPDX-License-Identifier: Apache-2.0 */
/* Reading the miniature cache. Each call counts the tokens that it verifies, and the mismatches. */
#ifndef KVS_CLI_REPLAY_MINI_KV_READ_H
#define KVS_CLI_REPLAY_MINI_KV_READ_H

#include <stdint.h>

#include <kvshm/kvshm.h>

#include "src/cli/replay/mini_kv/pages.h"

/* Read what each step overwrites, states and circular buffers, as it must be after n_tokens. */
void mini_read_states(struct mini_kv *kv, uint32_t row, uint32_t n_tokens);

/* Read all the KV that the token at `position` attends to, except its own. */
void mini_read_context(struct mini_kv *kv, uint32_t row, uint32_t position);

/*
 * Read the KV that leaves a sliding window or a chunk with this entry, and the oldest that stays.
 */
void mini_read_passing(struct mini_kv *kv, const struct kvshm_entry *entry);

#endif
