/* SPDX-License-Identifier: Apache-2.0 */
/* How many tokens an id stands for: checking the rows against a given number, or inferring it. */
#ifndef KVS_TRACE_ID_SIZE_H
#define KVS_TRACE_ID_SIZE_H

#include <stdbool.h>
#include <stdint.h>

#include <kvshm/status.h>

#include "src/trace/text.h"

/* It is empty if least > most. */
struct token_range {
    uint64_t least;
    uint64_t most;
};

/* The tokens per id that fit every row so far, under each of the two conventions. */
struct id_size {
    uint32_t given;                  /* zero if it must be inferred */
    struct token_range with_tail;    /* a prompt's last id can stand for fewer tokens */
    struct token_range whole_blocks; /* the tokens after the last whole block have no id */
};

struct id_counts {
    uint32_t input_tokens;
    uint32_t output_tokens;
    uint64_t n_ids;
    uint64_t n_output_ids;
    bool has_output_ids; /* even if there are none */
};

struct id_size id_size_start(uint32_t given);

enum kvshm_status id_size_add_row(struct id_size *size, const struct text *text,
                                  const struct id_counts *row);

enum kvshm_status id_size_choose(const struct id_size *size, const struct text *text,
                                 uint32_t *tokens_per_id);

#endif
