/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A worker group on a store, private or shared. The ranks live in the test's process, and each page
 * holds a number that follows from the model, the rank, the cache group and the prefix. Every step
 * checks the pages that its entries resume from.
 */
#ifndef TESTS_LEADER_STORED_GROUP_H
#define TESTS_LEADER_STORED_GROUP_H

#include "src/leader/leader.h"
#include "tests/store/stores.h"

enum {
    MAX_RANKS = 2,
    MAX_BLOCKS = 400,
    PAGE_WORDS = 4
};

struct group {
    struct kvshm_leader *leader;
    struct kvshm_sched *sched;
    struct kvshm_leader_opts opts;
    struct kvshm_pool_opts pool;
    struct kvshm_worker *ranks[MAX_RANKS];
    uint64_t pages[MAX_RANKS][MAX_BLOCKS][PAGE_WORDS];
    uint32_t weights;
    bool is_replicated;
    uint32_t n_open;
    uint32_t last_hit; /* of the last request that has finished */
    kvshm_seq last_seq;
    uint32_t most_active; /* blocks */
};

#define PRIVATE(...)                                                                               \
    open_engine((struct kvshm_leader_opts){0}, (struct kvshm_pool_opts){__VA_ARGS__})
#define SHARED(...)                                                                                \
    open_engine((struct kvshm_leader_opts){0},                                                     \
                (struct kvshm_pool_opts){.store = test_name(), __VA_ARGS__})
#define STATS(group) kvshm_leader_stats((group)->leader)
#define USE(group)   (&(group)->leader->segment.header->store)
#define HYBRID       GROUPS(GROUP("full"), GROUP("mamba", .block_tokens = 512))

#define GROUP_CASE(name) cmocka_unit_test_setup_teardown(name, set_up_stores, tear_down_groups)

void attach_rank(struct group *group, uint32_t r);
struct group *open_engine(struct kvshm_leader_opts opts, struct kvshm_pool_opts pool);
void close_sched(struct group *group);
void close_engine(struct group *group);
int tear_down_groups(void **state);
void run_on_ranks(struct group *group, const struct kvshm_batch *batch);

/* Run a step if there is one to run. */
bool try_step(struct group *group);

void run_until_idle(struct group *group);
void submit(struct group *group, uint32_t first, uint32_t n_tokens, uint32_t flags);

/* Serve a prompt with so many tokens of output, which count on from it. */
void answer(struct group *group, uint32_t first, uint32_t n_tokens, uint32_t n_output);

/* Serve a prompt, and return its hit. */
uint32_t ask(struct group *group, uint32_t first, uint32_t n_tokens);

/* Serve a prompt as a prefill group does. Returns how much of it is then in that tier. */
uint32_t hand_over(struct group *group, uint32_t first, uint32_t n_tokens, enum kvshm_tier tier);

uint32_t look_up(struct group *group, uint32_t first, uint32_t n_tokens, enum kvshm_tier tier);

/* Fill the pool with another prompt. */
void flush_pool(struct group *group);

void replace_rank(struct group *group, uint32_t r);

#endif
