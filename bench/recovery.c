/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Measures how long it takes to notice a member's death, and for a new leader to adopt a full pool.
 * See docs/performance.md.
 */
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <kvshm/kvshm.h>

enum {
    N_ROUNDS = 21,
    N_PROMPTS = 4096,
    PROMPT_TOKENS = 4096,
    N_BLOCKS = N_PROMPTS * PROMPT_TOKENS / 16,
    TIMEOUT_MS = 60000
};

static char name[32];

static void check(enum kvshm_status status, enum kvshm_status expected)
{
    if (status != expected) {
        fprintf(stderr, "recovery: %s: %s\n", kvshm_status_name(status), kvshm_last_error());
        exit(1);
    }
}

static double now_ms(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void print_spread(const char *what, double ms[N_ROUNDS])
{
    qsort(ms, N_ROUNDS, sizeof(*ms), by_value);
    printf("%-44s median %6.1f ms, worst %6.1f ms\n", what, ms[N_ROUNDS / 2], ms[N_ROUNDS - 1]);
}

static struct kvshm_leader *lead(uint32_t n_blocks, uint32_t recovery_ms)
{
    const struct kvshm_pool_opts pool = {sizeof(pool), .n_blocks = n_blocks + 1,
                                         .max_seq_tokens = 131072};
    const struct kvshm_leader_opts opts = {sizeof(opts), .n_ranks = 1, .recovery_ms = recovery_ms,
                                           .name = name, .pool = &pool};
    struct kvshm_leader *leader;

    check(kvshm_leader_create(&opts, &leader), KVSHM_OK);
    check(kvshm_leader_wait_ranks(leader, TIMEOUT_MS), KVSHM_OK);
    return leader;
}

static struct kvshm_worker *join(void)
{
    struct kvshm_worker *worker;

    check(kvshm_worker_attach(name, 0, NULL, TIMEOUT_MS, &worker), KVSHM_OK);
    check(kvshm_worker_wait_pool(worker, TIMEOUT_MS, NULL), KVSHM_OK);
    return worker;
}

/* Who notices the death, and how. */
enum observer {
    LEADER_WAITS,
    RANK_WAITS,
    LEADER_POLLS
};

/*
 * Write the time to the pipe, and die. Each round dies 2.5 ms later, so that the rounds cover the
 * 50 ms between two of a waiter's checks for dead peers.
 */
static _Noreturn void be_victim(enum observer observer, int round, int pipe_end)
{
    if (observer == RANK_WAITS)
        lead(64, 0);
    else
        join();
    usleep(20000 + 2500 * (useconds_t)round);

    double death_ms = now_ms();
    if (write(pipe_end, &death_ms, sizeof(death_ms)) > 0)
        raise(SIGKILL);
    _exit(1);
}

static enum kvshm_status poll_for_death(struct kvshm_inspector **inspector)
{
    struct pollfd watched = {.events = POLLIN};
    enum kvshm_status status;

    check(kvshm_inspector_open(name, inspector), KVSHM_OK);
    check(kvshm_inspector_fd(*inspector, &watched.fd), KVSHM_OK);
    while (!(status = kvshm_inspector_health(*inspector, NULL)))
        poll(&watched, 1, TIMEOUT_MS);
    return status;
}

static double time_death(enum observer observer, int round)
{
    struct kvshm_leader *leader = NULL;
    struct kvshm_worker *worker = NULL;
    struct kvshm_inspector *inspector = NULL;
    const struct kvshm_step *step;
    double death_ms = 0;
    int ends[2];
    pid_t victim = pipe(ends) == 0 ? fork() : -1;

    check(victim < 0 ? KVSHM_SYSTEM : KVSHM_OK, KVSHM_OK);
    if (victim == 0)
        be_victim(observer, round, ends[1]);
    if (observer == RANK_WAITS) {
        check(kvshm_worker_next(worker = join(), TIMEOUT_MS, &step), KVSHM_PEER_DEAD);
    } else {
        check(kvshm_step_publish(leader = lead(64, 0), NULL, 0), KVSHM_OK);
        check(observer == LEADER_POLLS ? poll_for_death(&inspector)
                                       : kvshm_step_wait(leader, TIMEOUT_MS, NULL),
              KVSHM_PEER_DEAD);
    }

    double noticed_ms = now_ms();
    check(read(ends[0], &death_ms, sizeof(death_ms)) > 0 ? KVSHM_OK : KVSHM_SYSTEM, KVSHM_OK);
    waitpid(victim, NULL, 0);
    close(ends[0]);
    close(ends[1]);
    kvshm_inspector_close(inspector);
    kvshm_worker_detach(worker);
    kvshm_leader_close(leader);
    check(kvshm_group_remove(name), KVSHM_OK);
    return noticed_ms - death_ms;
}

static kvshm_seq make_prompt(struct kvshm_leader *leader, uint32_t id, uint32_t n_tokens)
{
    static uint32_t tokens[PROMPT_TOKENS + 1];
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens, .n_tokens = n_tokens,
                                        .max_tokens = n_tokens};
    kvshm_seq seq;

    tokens[0] = id;
    check(kvshm_seq_create(leader, &opts, &seq), KVSHM_OK);
    return seq;
}

/*
 * Grow 256 prompts a block at a time and free them out of order. Then neither a prompt's block ids
 * nor the free queue is sequential, as in a pool that has served for long.
 */
static void fill_pool(struct kvshm_leader *leader)
{
    kvshm_seq seqs[256];

    for (uint32_t first = 0; first < N_PROMPTS; first += 256) {
        for (uint32_t n_tokens = 0; n_tokens < PROMPT_TOKENS; n_tokens += 16) {
            for (uint32_t i = 0; i < 256; i++) {
                seqs[i] = n_tokens ? seqs[i] : make_prompt(leader, first + i, PROMPT_TOKENS);
                check(n_tokens ? kvshm_seq_extend(leader, seqs[i], 16, NULL)
                               : kvshm_seq_admit(leader, seqs[i], 16, NULL, NULL),
                      KVSHM_OK);
            }
            check(kvshm_step_publish(leader, NULL, 0), KVSHM_OK);
            check(kvshm_step_wait(leader, TIMEOUT_MS, NULL), KVSHM_OK);
            check(kvshm_step_commit(leader, NULL, 0), KVSHM_OK);
        }
        for (uint32_t i = 0; i < 256; i++)
            check(kvshm_seq_free(leader, seqs[i * 77 % 256]), KVSHM_OK);
    }
}

static void check_all_hit(struct kvshm_leader *leader)
{
    for (uint32_t id = 0; id < N_PROMPTS; id++) {
        kvshm_seq seq = make_prompt(leader, id, PROMPT_TOKENS + 1);
        uint32_t hit;

        check(kvshm_seq_lookup(leader, seq, &hit, NULL), KVSHM_OK);
        check(hit == PROMPT_TOKENS ? kvshm_seq_free(leader, seq) : KVSHM_CORRUPT, KVSHM_OK);
    }
    check(kvshm_leader_audit(leader), KVSHM_OK);
}

/*
 * Run leaders one after another, and time each adoption. The first fills the pool. All but the last
 * exit without closing the worker group, as in a crash.
 */
static _Noreturn void time_adoptions(void)
{
    double ms[N_ROUNDS];

    for (int round = -1; round < N_ROUNDS - 1; round++) {
        double start_ms = now_ms();
        int ends[2];
        pid_t child = pipe(ends) == 0 ? fork() : -1;

        if (child == 0) {
            struct kvshm_leader *leader = lead(N_BLOCKS, TIMEOUT_MS);
            double took_ms = now_ms() - start_ms;

            if (round < 0)
                fill_pool(leader);
            check_all_hit(leader);
            _exit(write(ends[1], &took_ms, sizeof(took_ms)) <= 0);
        }
        close(ends[1]);
        check(read(ends[0], &ms[round < 0 ? 0 : round], sizeof(*ms)) > 0 ? KVSHM_OK : KVSHM_SYSTEM,
              KVSHM_OK);
        close(ends[0]);
        waitpid(child, NULL, 0);
    }

    double start_ms = now_ms();
    struct kvshm_leader *leader = lead(N_BLOCKS, TIMEOUT_MS);
    ms[N_ROUNDS - 1] = now_ms() - start_ms;
    check_all_hit(leader);
    kvshm_leader_close(leader);
    print_spread("Adopting 1,048,576 cached blocks, none lost", ms);
    exit(0);
}

int main(void)
{
    static const char *const labels[] = {"A dead rank, in the leader's wait",
                                         "A dead leader, in a rank's wait",
                                         "A dead rank, through the descriptor"};
    const struct kvshm_step *step;
    double ms[N_ROUNDS];
    int status;

    snprintf(name, sizeof(name), "bench-%d", getpid());
    for (enum observer observer = LEADER_WAITS; observer <= LEADER_POLLS; observer++) {
        for (int round = 0; round < N_ROUNDS; round++)
            ms[round] = time_death(observer, round);
        print_spread(labels[observer], ms);
    }

    fflush(stdout);
    if (fork() == 0)
        time_adoptions();

    struct kvshm_worker *worker = join();
    while (kvshm_worker_next(worker, TIMEOUT_MS, &step) == KVSHM_OK)
        check(kvshm_worker_done(worker, NULL, 0, 0), KVSHM_OK);
    kvshm_worker_detach(worker);
    return wait(&status) < 0 || status != 0;
}
