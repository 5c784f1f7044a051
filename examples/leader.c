/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The leader of a minimal engine. It batches three requests, keeps two steps in flight, and prints
 * the tokens. docs/tutorial.md explains the calls.
 *
 *   cc leader.c -o leader $(pkg-config --cflags --libs kvshm)
 *   cc worker.c -o worker $(pkg-config --cflags --libs kvshm)
 *   kvshm run -n 2 --leader ./leader -- ./worker
 */
#include <stdio.h>
#include <stdlib.h>

#include <kvshm/kvshm.h>

enum {
    STEP_TOKENS = 64,
    N_REQUESTS = 3,
    TIMEOUT_MS = 60000
};

static void check(enum kvshm_status status)
{
    if (status != KVSHM_OK) {
        fprintf(stderr, "leader: %s\n", kvshm_last_error());
        exit(1);
    }
}

int main(void)
{
    const struct kvshm_pool_opts pool = {.size = sizeof(pool),
                                         .n_blocks = 256,
                                         .max_seq_tokens = 1024,
                                         .max_step_tokens = STEP_TOKENS};
    const struct kvshm_leader_opts opts = {.size = sizeof(opts), .pool = &pool};
    struct kvshm_leader *leader;
    struct kvshm_sched *sched;
    uint32_t tokens[STEP_TOKENS] = {0};

    check(kvshm_leader_create(&opts, &leader));
    check(kvshm_leader_wait_ranks(leader, TIMEOUT_MS));
    check(kvshm_sched_create(leader, NULL, &sched));
    for (uint32_t id = 0; id < N_REQUESTS; id++) {
        const struct kvshm_request_opts request = {.size = sizeof(request),
                                                   .request_id = id,
                                                   .tokens = tokens,
                                                   .n_tokens = 40,
                                                   .output_tokens = 3};

        tokens[39] = 100 * id; /* the prompts differ only in their last token */
        check(kvshm_sched_submit(sched, &request, NULL));
    }

    for (int unfinished = N_REQUESTS; unfinished > 0;) {
        const struct kvshm_output *out;
        const void *reply;
        size_t bytes;
        uint32_t n;

        /* Publish until two steps are in flight, then wait for the older one. */
        while (kvshm_sched_plan(sched) == KVSHM_OK) {
            check(kvshm_plan_tokens(leader, tokens, STEP_TOKENS));
            check(kvshm_step_publish(leader, tokens, sizeof(tokens)));
        }
        check(kvshm_step_wait(leader, TIMEOUT_MS, NULL));
        check(kvshm_step_reply(leader, 0, &reply, &bytes));
        check(kvshm_sched_commit(sched, (const uint32_t *)reply,
                                 (uint32_t)(bytes / sizeof(uint32_t)), &out, &n));
        for (; n > 0; n--, out++) {
            printf("request %d: token %u, hit %u\n", (int)out->request_id, out->token,
                   out->hit_tokens);
            unfinished -= out->finish != KVSHM_FINISH_NONE;
        }
    }
    kvshm_sched_close(sched);
    kvshm_leader_close(leader);
    return 0;
}
