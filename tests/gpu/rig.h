/* SPDX-License-Identifier: Apache-2.0 */
/* A worker group in one thread: a leader, some ranks on the host, and a last one on the GPU. */
#ifndef TESTS_GPU_RIG_H
#define TESTS_GPU_RIG_H

#include <kvshm/kvshm.h>

#include "tests/gpu/gpu.h"

enum {
    RIG_TIMEOUT_MS = 120000,
    RIG_MAX_SEQS = 256,
    RIG_MAX_HOSTS = 3,
    RIG_BOTH_LAYOUTS = KVSHM_TABLES_DENSE | KVSHM_TABLES_COMPRESSED
};

/* Set `gpu` and `n_hosts`, and leave the rest zero. */
struct rig {
    const struct gpu *gpu;
    uint32_t n_hosts;
    struct kvshm_leader *leader;
    struct kvshm_sched *sched;
    struct kvshm_worker *hosts[RIG_MAX_HOSTS];
    struct kvshm_worker *rank; /* on the GPU */
};

/* `tables` may be NULL. */
void rig_open(struct rig *rig, const struct kvshm_pool_opts *pool,
              const struct kvshm_tables_opts *tables);

void rig_close(struct rig *rig);

/* Print the reason, close the group, and exit with 1. */
_Noreturn void rig_die(struct rig *rig, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Die with the library's message unless the status is KVSHM_OK. */
void rig_check(struct rig *rig, enum kvshm_status status);

/* Give the scheduler a request. Prompts of the same `family` share a prefix. */
void rig_submit(struct rig *rig, uint32_t family, uint32_t n_tokens, uint32_t output_tokens);

/*
 * Publish what can be planned, run it on the host's ranks, and return the GPU's step, which is not
 * uploaded yet. NULL if nothing can be planned.
 */
const struct kvshm_step *rig_next_step(struct rig *rig);

/* Commit the oldest step, which the GPU's rank must have finished. */
void rig_commit(struct rig *rig);

#endif
