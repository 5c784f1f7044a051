/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A rank's device, with real contents. It runs a step as layers of each kind would, and fails the
 * test on any read that does not give what the sequence's own tokens imply.
 */
#ifndef TESTS_LEADER_DEVICE_H
#define TESTS_LEADER_DEVICE_H

#include "tests/support/support.h"

enum {
    DEVICE_BLOCKS = 256,
    DEVICE_GROUPS = 5,
    DEVICE_ROWS = 6,
    DEVICE_TOKENS = 48,
    DEVICE_PAGE_TOKENS = 12
};

/* All that a sequence's KV depends on. */
struct text {
    uint8_t tokens[DEVICE_TOKENS + 2]; /* with all that it will sample */
    uint32_t salt;
    uint32_t media; /* zero, or what is behind tokens 5 and 6 */
    uint32_t encoder;
    uint32_t encoder_tokens;
    uint64_t epoch;
};

/* What the engine knows of an entry, and the library does not. */
struct work {
    struct text text;
    uint32_t loaded_from; /* external tokens lie between this and the entry's start */
    uint32_t n_accepted;
    bool is_void; /* its load has not arrived, so it reads nothing and writes garbage */
};

struct device {
    struct kvshm_worker *worker;
    const struct kvshm_group_opts *groups;
    uint32_t n_groups;
    bool peeks;                /* group 0 is a drafter's */
    uint32_t rewritten_tokens; /* by a drafter, for which windows keep as many more */
    bool failed;               /* it writes garbage, and reads nothing */
    uint32_t state_cells[DEVICE_ROWS][DEVICE_GROUPS];
    uint64_t pages[1 + DEVICE_GROUPS][DEVICE_BLOCKS]
                  [DEVICE_PAGE_TOKENS]; /* the pool's come first */
};

void device_open(struct device *device, struct kvshm_leader *leader, int rank,
                 const struct kvshm_group_opts *groups);

/* A hash of the first n_tokens and of all that they depend on but the epoch. */
uint64_t text_digest(const struct text *text, uint32_t n_tokens);

/* The first position that the token at `position` reads. */
uint32_t first_read(const struct kvshm_group_opts *group, uint32_t position);

/* The first position whose KV a row keeps once n_tokens are computed. */
uint32_t first_kept(const struct device *device, uint32_t group, uint32_t n_tokens);

/* The step is uploaded. */
void device_run(struct device *device, const struct kvshm_step *step, const struct work *work);

/* What a whole block of that text holds. Returns how many of the page's words count. */
uint32_t device_expect(struct device *device, const struct text *text,
                       const struct kvshm_move *move, uint64_t *page);

#endif
