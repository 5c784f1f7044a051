/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/leader/restarts.h"

#include <signal.h>

const struct kvshm_pool_opts plain = {sizeof(plain), .n_blocks = 9, .max_seqs = 16,
                                      .max_seq_tokens = 1024, .event_slots = 64};
struct kvshm_pool_opts pool;
struct kvshm_worker *ranks[2];
const char *model_id;

struct kvshm_leader_opts group_opts(void)
{
    return (struct kvshm_leader_opts){
        sizeof(struct kvshm_leader_opts), .n_ranks = 2,        .message_bytes = 256,
        .recovery_ms = PATIENCE_MS,       .name = test_name(), .model_id = model_id};
}

/* It runs in a child, where a failed assertion aborts. */
static void first_leader(const void *body)
{
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    (*(void (*const *)(struct kvshm_leader *))body)(open_group(group_opts(), pool));
    raise(SIGKILL);
}

void leave_steps_in_flight(struct kvshm_leader *leader)
{
    cache_prompt(leader, 100, 33);
    cache_prompt(leader, 200, 17);

    kvshm_seq running = new_seq(leader, 300, 48);
    compute_to(leader, running, 16);
    assert_ok(kvshm_seq_extend(leader, running, 16, NULL));
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    assert_ok(kvshm_seq_extend(leader, running, 16, NULL));
}

void run_first_leader(void (*body)(struct kvshm_leader *), int n_steps)
{
    pid_t pid = spawn(first_leader, &body);

    for (int r = 0; r < 2; r++)
        ranks[r] = attach(NULL, r, "host");
    for (int r = 0; pool.n_blocks && r < 2; r++)
        assert_ok(kvshm_worker_wait_pool(ranks[r], PATIENCE_MS, NULL));
    for (int i = 0; i < 2 * n_steps; i++)
        work(ranks[i % 2]);
    assert_int_equal(join(pid), 128 + SIGKILL);
}

void let_ranks_look(void)
{
    const struct kvshm_step *step;

    for (int r = 0; r < 2; r++)
        assert_status(kvshm_worker_next(ranks[r], 0, &step), KVSHM_TIMED_OUT);
}

void recover(struct kvshm_leader *leader)
{
    kvshm_leader_wait_ranks(leader, 0);
    let_ranks_look();
    assert_ok(kvshm_leader_wait_ranks(leader, 0));
    assert_ok(kvshm_leader_audit(leader));
}

const struct kvshm_step *step_on_both(struct kvshm_leader *leader)
{
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    work(ranks[1]);

    const struct kvshm_step *step = work(ranks[0]);
    commit(leader);
    return step;
}

uint32_t n_ended;
uint32_t last_valid_tokens;

static uint32_t match_all(void *context, const struct kvshm_seq_info *seq, uint32_t local_tokens,
                          uint32_t *flags)
{
    (void)context, (void)local_tokens;
    *flags = KVSHM_MATCH_ASYNC;
    return seq->request_id < 1000 ? seq->n_tokens : 0;
}

static void place_nothing(void *context, const struct kvshm_transfer *transfer,
                          const struct kvshm_seq_info *seq, struct kvshm_move *moves)
{
    (void)context, (void)transfer, (void)seq, (void)moves;
}

static void note_end(void *context, const struct kvshm_transfer *transfer,
                     const struct kvshm_move *moves, uint32_t valid_tokens)
{
    (void)context, (void)transfer, (void)moves;
    n_ended++;
    last_valid_tokens = valid_tokens;
}

const struct kvshm_connector loader = {sizeof(loader), .match = match_all, .begin = place_nothing,
                                       .end = note_end};
