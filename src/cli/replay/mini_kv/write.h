/* SPDX-License-Identifier: Apache-2.0 */
/* Writing to the miniature cache. */
#ifndef KVS_CLI_REPLAY_MINI_KV_WRITE_H
#define KVS_CLI_REPLAY_MINI_KV_WRITE_H

#include <stdint.h>

#include <kvshm/kvshm.h>

#include "src/cli/replay/mini_kv/pages.h"

/* Clear and copy the blocks that the step lists, and check that the device has the same lists. */
void mini_clear_and_copy(struct mini_kv *kv, const struct kvshm_step *step);

/*
 * Write the step's KV. Its tokens and accepted drafts must be in kv->contexts already. Mixes the
 * slot mappings that are equal on all ranks into *digest.
 */
void mini_write(struct mini_kv *kv, const struct kvshm_step *step, uint64_t *digest);

#endif
