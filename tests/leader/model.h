/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The cache's rules once more, as plainly as they can be put: arrays, linear searches, and a
 * prefix's hash for a key. Each call returns the status that the library's must.
 */
#ifndef TESTS_LEADER_MODEL_H
#define TESTS_LEADER_MODEL_H

#include "tests/support/support.h"

enum {
    MODEL_BLOCKS = 64,
    MODEL_GROUPS = 2,
    MODEL_SEQS = 10,
    MODEL_TOKENS = 48,
    MODEL_STEPS = 4
};

struct model_block {
    uint32_t refs;
    uint64_t key; /* zero for none */
    uint64_t keyed_at;
    uint64_t step;
};

struct model_hold {
    int32_t ids[MODEL_GROUPS][MODEL_TOKENS];
    uint32_t length[MODEL_GROUPS];
    uint32_t keyed;
    uint32_t planned;
    uint64_t last_step;
};

struct model_seq {
    kvshm_seq handle;
    bool exists;
    bool freed;
    enum kvshm_seq_state state;
    uint32_t tokens[MODEL_TOKENS + 1]; /* with all that it will ever sample */
    uint32_t known;
    uint32_t committed;
    struct model_hold now;
    struct model_hold before;
};

struct model_entry {
    struct model_seq *seq;
    uint32_t load_from; /* external tokens lie between this and `start` */
    uint32_t start;
    uint32_t n_tokens;
    bool admits;
    bool samples;
};

struct model_step {
    struct model_entry entries[MODEL_SEQS];
    uint32_t n_entries;
};

struct model {
    uint32_t n_blocks;
    uint32_t n_rows;
    uint32_t n_groups;
    uint32_t block_tokens[MODEL_GROUPS];
    uint32_t align;
    uint32_t max_tokens;
    uint32_t step_tokens;
    uint32_t watermark;
    uint32_t in_flight;
    bool overcommit;

    struct model_block blocks[MODEL_BLOCKS];
    int32_t queue[MODEL_BLOCKS];
    uint32_t n_free;
    uint64_t clock;
    struct model_seq seqs[MODEL_SEQS];
    struct model_step steps[MODEL_STEPS]; /* by step number, the open plan among them */
    uint64_t published;
    uint64_t committed;
};

/* Names the first n_tokens of a sequence in one group. Never zero. */
uint64_t model_prefix(const struct model_seq *seq, uint32_t n_tokens, uint32_t group);

struct model_step *model_step(struct model *model, uint64_t step);

uint32_t model_lookup(const struct model *model, const struct model_seq *seq);
enum kvshm_status model_admit(struct model *model, struct model_seq *seq, uint32_t max_tokens,
                              struct kvshm_slot_opts opts);
enum kvshm_status model_extend(struct model *model, struct model_seq *seq, uint32_t n_tokens,
                               struct kvshm_slot_opts opts);
enum kvshm_status model_withdraw(struct model *model, struct model_seq *seq);
enum kvshm_status model_stop(struct model *model, struct model_seq *seq, bool frees);
void model_cancel(struct model *model);
enum kvshm_status model_publish(struct model *model);
void model_commit(struct model *model, const uint32_t *tokens);
void model_discard(struct model *model);
enum kvshm_status model_reset(struct model *model);

#endif
