/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/gpu/rig.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void rig_open(struct rig *rig, const struct kvshm_pool_opts *pool,
              const struct kvshm_tables_opts *tables)
{
    const struct kvshm_leader_opts opts = {sizeof(opts), .n_ranks = rig->n_hosts + 1, .pool = pool,
                                           .model_id = "gpu-check"};
    const struct kvshm_worker_opts cuda = {sizeof(cuda), .spin_us = 1000, .device = "cuda",
                                           .tables = tables};
    const struct kvshm_worker_opts host = {sizeof(host), .tables = tables};

    rig_check(rig, kvshm_leader_create(&opts, &rig->leader));

    const char *name = kvshm_leader_name(rig->leader);
    for (uint32_t i = 0; i < rig->n_hosts; i++)
        rig_check(rig, kvshm_worker_attach(name, (int32_t)i, &host, 0, &rig->hosts[i]));
    rig_check(rig, kvshm_worker_attach(name, (int32_t)rig->n_hosts, &cuda, 0, &rig->rank));
    rig_check(rig, kvshm_worker_wait_pool(rig->rank, 0, NULL));
}

void rig_close(struct rig *rig)
{
    kvshm_worker_detach(rig->rank);
    for (uint32_t i = 0; i < rig->n_hosts; i++)
        kvshm_worker_detach(rig->hosts[i]);
    kvshm_sched_close(rig->sched);
    kvshm_leader_close(rig->leader);
    *rig = (struct rig){.gpu = rig->gpu, .n_hosts = rig->n_hosts};
}

void rig_die(struct rig *rig, const char *format, ...)
{
    va_list arguments;

    fflush(stdout);
    fputs("gpu-check: ", stderr);
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    rig_close(rig);
    exit(1);
}

void rig_check(struct rig *rig, enum kvshm_status status)
{
    if (status)
        rig_die(rig, "%s", kvshm_last_error());
}

void rig_submit(struct rig *rig, uint32_t family, uint32_t n_tokens, uint32_t output_tokens)
{
    uint32_t *prompt = calloc(n_tokens, sizeof(*prompt));
    const struct kvshm_request_opts opts = {sizeof(opts), .tokens = prompt, .n_tokens = n_tokens,
                                            .output_tokens = output_tokens};

    if (!prompt)
        rig_die(rig, "out of memory");
    prompt[0] = family;
    if (!rig->sched)
        rig_check(rig, kvshm_sched_create(rig->leader, NULL, &rig->sched));
    rig_check(rig, kvshm_sched_submit(rig->sched, &opts, NULL));
    free(prompt);
}

const struct kvshm_step *rig_next_step(struct rig *rig)
{
    const struct kvshm_step *step;
    enum kvshm_status status = kvshm_sched_plan(rig->sched);

    if (status == KVSHM_WAIT)
        return NULL;
    rig_check(rig, status);
    rig_check(rig, kvshm_step_publish(rig->leader, NULL, 0));
    for (uint32_t i = 0; i < rig->n_hosts; i++) {
        rig_check(rig, kvshm_worker_next(rig->hosts[i], 0, &step));
        rig_check(rig, kvshm_worker_upload(rig->hosts[i], NULL));
        rig_check(rig, kvshm_worker_done(rig->hosts[i], NULL, 0, 0));
    }
    rig_check(rig, kvshm_worker_next(rig->rank, 0, &step));
    return step;
}

void rig_commit(struct rig *rig)
{
    static const uint32_t tokens[RIG_MAX_SEQS];
    const struct kvshm_output *outputs;
    const struct kvshm_batch *batch;
    uint32_t n_outputs;

    rig_check(rig, kvshm_step_wait(rig->leader, 0, &batch));
    rig_check(rig, kvshm_sched_commit(rig->sched, tokens, batch->n_samples, &outputs, &n_outputs));
}
