/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/sched/engine.h"

struct kvshm_leader *leader;
struct kvshm_sched *sched;
struct kvshm_output last_output[MAX_REQUESTS];
uint32_t n_generated[MAX_REQUESTS];
kvshm_seq submitted[MAX_REQUESTS];

void start(struct kvshm_pool_opts pool, uint32_t in_flight, uint32_t chunk_tokens)
{
    const struct kvshm_sched_opts opts = {sizeof(opts), .chunk_tokens = chunk_tokens};

    leader = open_group(
        (struct kvshm_leader_opts){.flags = KVSHM_LEADER_NO_RANKS, .steps_in_flight = in_flight},
        pool);
    assert_ok(kvshm_sched_create(leader, &opts, &sched));
    memset(last_output, 0, sizeof(last_output));
    memset(n_generated, 0, sizeof(n_generated));
}

kvshm_seq submit(struct kvshm_request_opts opts)
{
    static uint32_t own_prompt[32768];

    own_prompt[0] = opts.request_id;
    opts.size = sizeof(opts);
    opts.tokens = opts.tokens ? opts.tokens : own_prompt;
    assert_ok(kvshm_sched_submit(sched, &opts, submitted));
    return submitted[0];
}

const char *publish(void)
{
    static char text[4096];
    const struct kvshm_batch *batch = kvshm_plan_batch(leader);
    size_t used = 0;

    assert_ok(kvshm_sched_plan(sched));
    text[0] = '\0';
    for (uint32_t i = 0; i < batch->n_entries; i++)
        used +=
            snprintf(text + used, sizeof(text) - used, "%s%d:%u", i ? " " : "",
                     (int)info_of(leader, batch->seqs[i])->request_id, batch->entries[i].n_tokens);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    return text;
}

void finish_step(void)
{
    const struct kvshm_output *outputs;
    const struct kvshm_batch *batch;
    uint32_t tokens[MAX_REQUESTS];
    uint32_t n_outputs;

    for (size_t i = 0; i < COUNT(tokens); i++)
        tokens[i] = SAMPLED;
    assert_ok(kvshm_step_wait(leader, 0, &batch));
    assert_ok(kvshm_sched_commit(sched, tokens, batch->n_samples, &outputs, &n_outputs));
    for (const struct kvshm_output *output = outputs; output < outputs + n_outputs; output++) {
        assert_int_equal(last_output[output->request_id].finish, KVSHM_FINISH_NONE);
        last_output[output->request_id] = *output;
        n_generated[output->request_id] += output->token == SAMPLED;
    }
    assert_ok(kvshm_leader_audit(leader));
}

void assert_step(const char *expected)
{
    assert_string_equal(publish(), expected);
    finish_step();
}

bool turn(void)
{
    enum kvshm_status status = kvshm_sched_plan(sched);
    const struct kvshm_stats *stats = kvshm_leader_stats(leader);

    if (status == KVSHM_WAIT && stats->published == stats->committed)
        return false;
    if (status == KVSHM_WAIT) {
        finish_step();
        return true;
    }
    assert_ok(status);
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    return true;
}

void drain(void)
{
    for (int turns = 0; turn(); turns++)
        assert_true(turns < 100000);
    assert_int_equal(kvshm_sched_stats(sched)->n_waiting + kvshm_sched_stats(sched)->n_running, 0);
    assert_int_equal(free_blocks(leader), kvshm_leader_pool(leader)->n_blocks - 1);
    kvshm_sched_close(sched);
}
