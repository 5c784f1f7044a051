/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A leader with a scheduler of its own, for the rank in worker.c: first come first served, with
 * chunked prompts, two steps in flight, and a pool so small that it has to preempt.
 *
 *   cc planner.c -o planner $(pkg-config --cflags --libs kvshm)
 *   kvshm run -n 2 --leader ./planner -- ./worker
 */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include <kvshm/kvshm.h>

enum {
    STEP_TOKENS = 64,
    N_REQUESTS = 6,
    PROMPT_TOKENS = 100,
    ALL_TOKENS = PROMPT_TOKENS + 60,
    TIMEOUT_MS = 60000
};

static struct kvshm_leader *leader;
static kvshm_seq seqs[N_REQUESTS]; /* zero once the request has ended */

static void check(enum kvshm_status status)
{
    if (status != KVSHM_OK) {
        fprintf(stderr, "planner: %s\n", kvshm_last_error());
        exit(1);
    }
}

static const struct kvshm_seq_info *info_of(int i)
{
    const struct kvshm_seq_info *info;

    check(kvshm_seq_get(leader, seqs[i], &info));
    return info;
}

/* Preempt the newest running request after request i. Those are not in the plan yet. */
static bool make_room(int i)
{
    for (int victim = N_REQUESTS - 1; victim > i; victim--) {
        if (seqs[victim] && info_of(victim)->state == KVSHM_SEQ_RUNNING) {
            check(kvshm_seq_preempt(leader, seqs[victim]));
            printf("request %d: preempted\n", victim);
            return true;
        }
    }
    return false;
}

/* Plan the rest of request i's known tokens, or else the one that a step in flight samples. */
static enum kvshm_status plan_request(int i, uint32_t room)
{
    const struct kvshm_seq_info *info = info_of(i);
    uint32_t n = info->n_tokens > info->planned_tokens ? info->n_tokens - info->planned_tokens : 1;
    enum kvshm_status status;

    if (info->state != KVSHM_SEQ_RUNNING)
        return kvshm_seq_admit(leader, seqs[i], room, NULL, NULL);
    if (info->planned_tokens == ALL_TOKENS - 1) /* the final token is never an input */
        return KVSHM_OK;
    do
        status = kvshm_seq_extend(leader, seqs[i], n < room ? n : room, NULL);
    while (status == KVSHM_NO_ROOM && make_room(i));
    return status;
}

/* Returns false if there is nothing to do until a step has committed. */
static bool plan_and_publish(void)
{
    const struct kvshm_batch *plan = kvshm_plan_batch(leader);
    enum kvshm_status status = KVSHM_OK;
    uint32_t tokens[STEP_TOKENS];

    for (int i = 0; !status && i < N_REQUESTS && plan->n_tokens < STEP_TOKENS; i++)
        status = seqs[i] ? plan_request(i, STEP_TOKENS - plan->n_tokens) : KVSHM_OK;
    if (status != KVSHM_WAIT && status != KVSHM_NO_ROOM)
        check(status);
    if (!plan->n_entries)
        return false;
    check(kvshm_plan_tokens(leader, tokens, STEP_TOKENS));
    check(kvshm_step_publish(leader, tokens, plan->n_tokens * sizeof(*tokens)));
    return true;
}

/* Commit the oldest step in flight. Returns how many requests it has ended. */
static int commit_oldest(void)
{
    const void *reply;
    size_t bytes;
    int n_ended = 0;

    check(kvshm_step_wait(leader, TIMEOUT_MS, NULL));
    check(kvshm_step_reply(leader, 0, &reply, &bytes));
    check(kvshm_step_commit(leader, (const uint32_t *)reply, (uint32_t)(bytes / sizeof(uint32_t))));
    for (int i = 0; i < N_REQUESTS; i++) {
        if (seqs[i] && info_of(i)->n_tokens == ALL_TOKENS) {
            printf("request %d: last token %u\n", i, info_of(i)->tokens[ALL_TOKENS - 1]);
            check(kvshm_seq_free(leader, seqs[i]));
            seqs[i] = 0;
            n_ended++;
        }
    }
    return n_ended;
}

int main(void)
{
    const struct kvshm_pool_opts pool = {.size = sizeof(pool),
                                         .n_blocks = 24,
                                         .max_seq_tokens = ALL_TOKENS,
                                         .max_step_tokens = STEP_TOKENS};
    const struct kvshm_leader_opts opts = {.size = sizeof(opts), .pool = &pool};
    uint32_t prompt[PROMPT_TOKENS];
    const struct kvshm_seq_opts seq = {
        .size = sizeof(seq), .tokens = prompt, .n_tokens = PROMPT_TOKENS};
    uint32_t n_in_flight = 0;

    check(kvshm_leader_create(&opts, &leader));
    check(kvshm_leader_wait_ranks(leader, TIMEOUT_MS));
    for (uint32_t i = 0; i < N_REQUESTS; i++) {
        for (uint32_t t = 0; t < PROMPT_TOKENS; t++)
            prompt[t] = 1000 * i + t;
        check(kvshm_seq_create(leader, &seq, &seqs[i]));
    }
    for (int unfinished = N_REQUESTS; unfinished > 0; n_in_flight--) {
        while (n_in_flight < kvshm_leader_pool(leader)->steps_in_flight && plan_and_publish())
            n_in_flight++;
        unfinished -= commit_oldest();
    }
    kvshm_leader_close(leader);
    return 0;
}
