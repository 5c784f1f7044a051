/* SPDX-License-Identifier: Apache-2.0 */
/* Making a sequence: from a prompt, or as a fork of another sequence. */
#ifndef KVS_LEADER_SEQ_PROMPT_H
#define KVS_LEADER_SEQ_PROMPT_H

#include "src/leader/seq/seq.h"

/* `opts` is the library's own copy, and is checked here. A failure changes nothing. */
enum kvshm_status kvs_seq_create(struct kvs_seqs *seqs, const struct kvshm_seq_opts *opts,
                                 kvshm_seq *handle);

/* KVSHM_INVALID if the tokens are at NULL, or one of them is KVSHM_NO_TOKEN. */
enum kvshm_status kvs_tokens_check(const uint32_t *tokens, uint32_t n_tokens);

#endif
