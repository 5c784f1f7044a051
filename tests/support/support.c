/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/support/support.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "src/leader/leader.h"
#include "workers/device/cuda_driver.h"

enum {
    MAX_OPEN = 16
};

static struct kvshm_leader *leaders[MAX_OPEN];
static struct kvshm_worker *workers[MAX_OPEN];
static pid_t children[MAX_OPEN];

#define REPLACE(array, old, new)                                                                   \
    for (size_t i_ = 0; i_ < MAX_OPEN; i_++)                                                       \
        if ((array)[i_] == (old)) {                                                                \
            (array)[i_] = (new);                                                                   \
            break;                                                                                 \
        }

/* The stand-in driver runs the kernel's C form, so tests need no nvcc. */
const void *kvs_cuda_image(void)
{
    return "stand-in";
}

void check_status(enum kvshm_status got, enum kvshm_status expected, const char *call,
                  const char *file, int line)
{
    if (got == expected)
        return;
    print_error("%s gave \"%s\", not \"%s\"; the last message: %s\n", call, kvshm_status_name(got),
                kvshm_status_name(expected), kvshm_last_error());
    _fail(file, line);
}

void check_text(const char *text, const char *part, const char *file, int line)
{
    if (strstr(text, part))
        return;
    print_error("\"%s\" does not contain \"%s\"\n", text, part);
    _fail(file, line);
}

void unmet(const char *condition, int line)
{
    fprintf(stderr, "child, line %d: not %s; the last message: %s\n", line, condition,
            kvshm_last_error());
    _exit(1);
}

struct kvshm_leader *open_group(struct kvshm_leader_opts opts, struct kvshm_pool_opts pool)
{
    struct kvshm_leader *leader;

    opts.size = sizeof(opts);
    pool.size = sizeof(pool);
    opts.pool = pool.n_blocks ? &pool : NULL;
    pool.max_seqs = pool.max_seqs ? pool.max_seqs : 16;
    pool.max_seq_tokens = pool.max_seq_tokens ? pool.max_seq_tokens : 1024;
    assert_ok(kvshm_leader_create(&opts, &leader));
    REPLACE(leaders, NULL, leader)
    return leader;
}

struct kvshm_leader *open_pool(uint32_t usable)
{
    return OPEN(.n_blocks = usable + 1);
}

struct kvshm_leader *open_alone(struct kvshm_pool_opts pool)
{
    pool.n_blocks = pool.n_blocks ? pool.n_blocks : 256;
    return open_group((struct kvshm_leader_opts){.flags = KVSHM_LEADER_NO_RANKS}, pool);
}

struct kvshm_worker *attach(struct kvshm_leader *leader, int rank, const char *device)
{
    return attach_with(leader, rank, (struct kvshm_worker_opts){.device = device});
}

struct kvshm_worker *attach_with(struct kvshm_leader *leader, int rank,
                                 struct kvshm_worker_opts opts)
{
    struct kvshm_worker *worker;

    opts.size = sizeof(opts);

    assert_ok(kvshm_worker_attach(leader ? kvshm_leader_name(leader) : test_name(), rank, &opts,
                                  PATIENCE_MS, &worker));
    REPLACE(workers, NULL, worker)
    return worker;
}

void close_group(struct kvshm_leader *leader)
{
    REPLACE(leaders, leader, NULL)
    kvshm_leader_close(leader);
}

void hand_over_group(struct kvshm_leader *leader)
{
    REPLACE(leaders, leader, NULL)
    assert_ok(kvshm_leader_hand_over(leader));
}

void detach(struct kvshm_worker *worker)
{
    REPLACE(workers, worker, NULL)
    kvshm_worker_detach(worker);
}

int close_all(void **state)
{
    (void)state;
    for (size_t i = 0; i < MAX_OPEN; i++) {
        if (children[i] && kill(children[i], SIGKILL) == 0)
            join(children[i]);
        detach(workers[i]);
        close_group(leaders[i]);
    }
    kvs_name_reclaim(test_name());
    return 0;
}

kvshm_seq new_seq(struct kvshm_leader *leader, uint32_t first, uint32_t n_tokens)
{
    uint32_t *tokens = malloc(n_tokens * sizeof(*tokens));
    const struct kvshm_seq_opts opts = {
        .size = sizeof(opts), .request_id = first, .tokens = tokens, .n_tokens = n_tokens};
    kvshm_seq seq;

    for (uint32_t i = 0; i < n_tokens; i++)
        tokens[i] = first + i;

    enum kvshm_status status = kvshm_seq_create(leader, &opts, &seq);
    free(tokens);
    assert_ok(status);
    return seq;
}

uint32_t admit(struct kvshm_leader *leader, kvshm_seq seq)
{
    struct kvshm_entry entry;

    assert_ok(kvshm_seq_admit(leader, seq, UINT32_MAX, NULL, &entry));
    assert_ok(kvshm_leader_audit(leader));
    return entry.computed_tokens;
}

enum kvshm_status extend_with_drafts(struct kvshm_leader *leader, kvshm_seq seq, uint32_t n_drafts)
{
    const struct kvshm_slot_opts opts = {sizeof(opts), .draft_tokens = n_drafts};

    return kvshm_seq_extend(leader, seq, 1, &opts);
}

void compute_to(struct kvshm_leader *leader, kvshm_seq seq, uint32_t end)
{
    uint32_t start = info_of(leader, seq)->planned_tokens;

    if (info_of(leader, seq)->state == KVSHM_SEQ_WAITING) {
        assert_ok(kvshm_seq_lookup(leader, seq, &start, NULL));
        assert_ok(kvshm_seq_admit(leader, seq, end - start, NULL, NULL));
    } else {
        assert_ok(kvshm_seq_extend(leader, seq, end - start, NULL));
    }
    run_step(leader, NULL);
    assert_ok(kvshm_leader_audit(leader));
}

uint32_t prefill(struct kvshm_leader *leader, kvshm_seq seq)
{
    const struct kvshm_slot_opts opts = {sizeof(opts), .flags = KVSHM_SLOT_ALIGN};
    const struct kvshm_seq_info *info = info_of(leader, seq);
    uint32_t chunk = kvshm_leader_pool(leader)->max_step_tokens;
    uint32_t end = info->n_tokens;
    struct kvshm_entry entry;

    assert_ok(kvshm_seq_admit(leader, seq, chunk, &opts, &entry));
    for (run_step(leader, NULL); info->planned_tokens < end; run_step(leader, NULL))
        assert_ok(kvshm_seq_extend(leader, seq, kvs_min(chunk, end - info->planned_tokens), &opts));
    assert_ok(kvshm_leader_audit(leader));
    return entry.computed_tokens;
}

uint32_t probe(struct kvshm_leader *leader, uint32_t first, uint32_t n_tokens)
{
    kvshm_seq seq = new_seq(leader, first, n_tokens);
    uint32_t hit;

    assert_ok(kvshm_seq_lookup(leader, seq, &hit, NULL));
    assert_ok(kvshm_seq_free(leader, seq));
    return hit;
}

void commit(struct kvshm_leader *leader)
{
    const struct kvshm_batch *batch;
    uint32_t tokens[256];
    uint32_t n = 0;

    assert_ok(kvshm_step_wait(leader, PATIENCE_MS, &batch));
    for (uint32_t i = 0; i < batch->n_entries; i++) {
        const struct kvshm_seq_info *info;

        tokens[n++] =
            kvshm_seq_get(leader, batch->seqs[i], &info) ? 0 : info->tokens[info->n_tokens - 1] + 1;
        for (uint32_t draft = 0; draft < batch->entries[i].n_drafts; draft++)
            tokens[n++] = KVSHM_NO_TOKEN;
    }
    assert_ok(kvshm_step_commit(leader, tokens, n));
}

const struct kvshm_step *work(struct kvshm_worker *worker)
{
    const struct kvshm_step *step;

    assert_ok(kvshm_worker_next(worker, PATIENCE_MS, &step));
    assert_ok(kvshm_worker_upload(worker, NULL));
    assert_ok(kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
    return step;
}

void run_step(struct kvshm_leader *leader, struct kvshm_worker *worker)
{
    assert_ok(kvshm_step_publish(leader, NULL, 0));
    if (worker)
        work(worker);
    commit(leader);
}

void cache_prompt(struct kvshm_leader *leader, uint32_t first, uint32_t n_tokens)
{
    kvshm_seq seq = new_seq(leader, first, n_tokens);

    prefill(leader, seq);
    assert_ok(kvshm_seq_free(leader, seq));
}

uint32_t free_blocks(struct kvshm_leader *leader)
{
    const struct kvshm_stats *stats = kvshm_leader_stats(leader);

    assert_ok(kvshm_leader_audit(leader));
    return stats->cached_blocks + stats->empty_blocks;
}

const struct kvshm_seq_info *info_of(struct kvshm_leader *leader, kvshm_seq seq)
{
    const struct kvshm_seq_info *info;

    assert_ok(kvshm_seq_get(leader, seq, &info));
    return info;
}

void check_row(struct kvshm_leader *leader, kvshm_seq seq, uint32_t group, const int32_t *ids,
               size_t bytes)
{
    const int32_t *blocks;
    uint32_t n_blocks;

    assert_ok(kvshm_seq_blocks(leader, seq, group, &blocks, &n_blocks));
    assert_int_equal(n_blocks, bytes / sizeof(*ids));
    assert_memory_equal(blocks, ids, bytes);
}

uint64_t cache_digest(const struct kvshm_leader *leader)
{
    const uint64_t *words = leader->segment.cache;
    uint64_t digest = 0;

    for (uint64_t n = kvs_cache_bytes(&leader->cache.config) / sizeof(*words); n--;)
        digest = (digest ^ digest >> 29) * UINT64_C(0x9e3779b97f4a7c15) + words[n];
    return digest;
}

const char *test_name(void)
{
    static char name[64];

    if (!name[0])
        snprintf(name, sizeof(name), "test-%016" PRIx64, kvs_random());
    return name;
}

bool object_exists(const char *name, const char *suffix)
{
    char path[256];

    snprintf(path, sizeof(path), "/dev/shm/kvshm.%s%s", name, suffix);
    return access(path, F_OK) == 0;
}

bool objects_contain(const char *name, const char *text)
{
    bool is_there = false;

    for (enum kvs_object object = KVS_MAIN; object <= KVS_SYNC; object++) {
        struct kvs_mapping all;
        int fd;

        assert_ok(kvs_object_open(name, object, O_RDONLY, &fd));
        assert_true(fd >= 0);
        assert_ok(kvs_object_map(fd, 0, kvs_object_bytes(fd), PROT_READ, &all));
        is_there |= memmem(all.start, all.bytes, text, strlen(text)) != NULL;
        kvs_object_unmap(&all);
        close(fd);
    }
    return is_there;
}

pid_t spawn(void (*body)(const void *argument), const void *argument)
{
    test_name();
    fflush(NULL);

    pid_t pid = fork();
    assert_true(pid >= 0);
    if (pid == 0) {
        /* cmocka catches these, and would run the remaining tests in the child. */
        signal(SIGSEGV, SIG_DFL);
        signal(SIGBUS, SIG_DFL);
        signal(SIGSYS, SIG_DFL);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        body(argument);
        _exit(0);
    }
    REPLACE(children, 0, pid)
    return pid;
}

int join(pid_t pid)
{
    int status;

    REPLACE(children, pid, 0)
    assert_int_equal(waitpid(pid, &status, 0), pid);
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

void serve_as_rank(const void *argument)
{
    struct kvshm_worker *worker;
    const struct kvshm_step *step;
    enum kvshm_status status;

    REQUIRE(!kvshm_worker_attach(test_name(), *(const int *)argument, NULL, PATIENCE_MS, &worker));
    while ((status = kvshm_worker_next(worker, PATIENCE_MS, &step)) == KVSHM_OK) {
        REQUIRE(!kvshm_worker_upload(worker, NULL));
        REQUIRE(!kvshm_worker_done(worker, NULL, 0, PATIENCE_MS));
    }
    REQUIRE(status == KVSHM_CLOSED);
    kvshm_worker_detach(worker);
}

void save_all(void *context, const struct kvshm_transfer *transfer,
              const struct kvshm_seq_info *seq, struct kvshm_move *moves)
{
    (void)context;
    (void)seq;
    for (uint32_t i = 0; i < transfer->n_moves; i++)
        moves[i].place = i;
}

void save_nothing(void *context, const struct kvshm_transfer *transfer,
                  const struct kvshm_seq_info *seq, struct kvshm_move *moves)
{
    (void)context;
    (void)seq;
    for (uint32_t i = 0; i < transfer->n_moves; i++)
        moves[i].place = KVSHM_NO_PLACE;
}

void end_nothing(void *context, const struct kvshm_transfer *transfer,
                 const struct kvshm_move *moves, uint32_t valid_tokens)
{
    (void)context;
    (void)transfer;
    (void)moves;
    (void)valid_tokens;
}

uint32_t next_random(uint64_t *state, uint32_t below)
{
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (uint32_t)((*state >> 32) * below >> 32);
}
