/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Sends blocks through a store and back. Several prompts, each as large as the pool, take turns:
 * first each is computed and saved, and then each is loaded.
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "src/base/arith.h"
#include "src/base/clock.h"
#include "tests/gpu/checks.h"
#include "tests/gpu/figures.h"
#include "tests/gpu/rig.h"

#define TARGET_SHARE 0.8 /* of a plain copy's bandwidth */

enum {
    BLOCK_TOKENS = 16,
    MAX_BLOCKS = 1024,
    MAX_PROMPTS = 5,
    MAX_BUFFERS = 2 * KVSHM_MAX_LAYERS
};

struct trip {
    struct rig rig;
    uint32_t n_prompts;
    uint32_t n_blocks; /* the full ones of a prompt */
    uint32_t n_buffers;
    uint32_t page_bytes[MAX_BUFFERS];

    size_t offsets[MAX_BUFFERS + 1]; /* of each buffer in `kv`, and of its end */
    kvs_cu_address kv;
    unsigned char *mirror; /* pinned, and laid out like `kv` */
    uint64_t save_ns[MAX_PROMPTS];
    uint64_t load_ns[MAX_PROMPTS];
};

static void open_trip(struct trip *trip, const char *store)
{
    struct rig *rig = &trip->rig;
    const uint32_t n_tokens = (trip->n_blocks + 1) * BLOCK_TOKENS;
    /* The pool also has the null block, and one for the prompt's last token. */
    const struct kvshm_pool_opts pool = {
        sizeof(pool),
        .n_blocks = trip->n_blocks + 2,
        .max_seq_tokens = n_tokens,
        .max_step_tokens = n_tokens,
        .eviction = "lru",
        .host_blocks = store ? 0 : (trip->n_prompts + 1) * trip->n_blocks,
        .store = store,
        .kv_format = store ? "test" : NULL,
    };
    struct kvshm_buffer buffers[MAX_BUFFERS];

    for (uint32_t i = 0; i < trip->n_buffers; i++)
        trip->offsets[i + 1] =
            kvs_round_up(trip->offsets[i] + (size_t)pool.n_blocks * trip->page_bytes[i], 512);

    size_t bytes = trip->offsets[trip->n_buffers];
    rig_open(rig, &pool, NULL);
    rig_check(rig, KVS_CU(&rig->gpu->driver, MemAlloc, &trip->kv, bytes));
    rig_check(rig, KVS_CU(&rig->gpu->driver, MemHostAlloc, (void **)&trip->mirror, bytes, 0));
    memset(trip->mirror, 0, bytes);
    for (uint32_t i = 0; i < trip->n_buffers; i++)
        /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
        buffers[i] = (struct kvshm_buffer){(void *)(uintptr_t)(trip->kv + trip->offsets[i]),
                                           trip->page_bytes[i]};
    rig_check(rig, kvshm_worker_register(rig->rank, buffers, trip->n_buffers));
}

static void close_trip(struct trip *trip)
{
    rig_close(&trip->rig);
    trip->rig.gpu->driver.MemFree(trip->kv);
    trip->rig.gpu->driver.MemFreeHost(trip->mirror);
}

/* Return the time from the step's upload until the leader knows that its transfers have ended. */
static uint64_t run_step(struct rig *rig)
{
    const struct kvshm_step *step;
    enum kvshm_status status;

    rig_check(rig, kvshm_step_publish(rig->leader, NULL, 0));
    rig_check(rig, kvshm_worker_next(rig->rank, 0, &step));

    uint64_t start_ns = kvs_now_ns();
    rig_check(rig, kvshm_worker_upload(rig->rank, rig->gpu->streams[0]));
    rig_check(rig, kvshm_worker_done(rig->rank, NULL, 0, RIG_TIMEOUT_MS));
    /* KVSHM_INVALID says that no published transfer is open. */
    while ((status = kvshm_transfer_wait(rig->leader, 0)) != KVSHM_INVALID) {
        if (status == KVSHM_TIMED_OUT) /* the rank reports while it looks for a step */
            status = kvshm_worker_next(rig->rank, 0, &step);
        if (status != KVSHM_TIMED_OUT)
            rig_check(rig, status);
    }

    uint64_t ns = kvs_now_ns() - start_ns;
    rig_check(rig, kvshm_step_commit(rig->leader, NULL, 0));
    return ns;
}

/* No two words of any pages are the same, and every byte of a word depends on its place. */
static uint64_t word_of(uint64_t page, size_t at)
{
    return (page << 32 | at) * UINT64_C(0x9e3779b97f4a7c15);
}

static void write_page(unsigned char *bytes, size_t n_bytes, uint64_t page)
{
    for (size_t at = 0; at < n_bytes; at += sizeof(uint64_t)) {
        uint64_t word = word_of(page, at);

        if (n_bytes - at >= sizeof(word))
            memcpy(bytes + at, &word, sizeof(word));
        else
            memcpy(bytes + at, &word, n_bytes - at);
    }
}

static bool is_page(const unsigned char *bytes, size_t n_bytes, uint64_t page)
{
    size_t at = 0;
    uint64_t word = word_of(page, 0);

    for (; n_bytes - at >= sizeof(word); word = word_of(page, at += sizeof(word)))
        if (memcmp(bytes + at, &word, sizeof(word)) != 0)
            return false;
    return memcmp(bytes + at, &word, n_bytes - at) == 0;
}

static uint64_t number_page(uint32_t prompt, uint32_t cell, uint32_t buffer)
{
    return ((uint64_t)(prompt + 1) * MAX_BLOCKS + cell) * MAX_BUFFERS + buffer;
}

static unsigned char *find_page(const struct trip *trip, int32_t block, uint32_t buffer)
{
    return trip->mirror + trip->offsets[buffer] + (size_t)block * trip->page_bytes[buffer];
}

static kvshm_seq admit(struct trip *trip, uint32_t prompt, const int32_t **blocks)
{
    struct rig *rig = &trip->rig;
    const uint32_t tokens[MAX_BLOCKS * BLOCK_TOKENS + 1] = {prompt};
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = tokens,
                                        .n_tokens = trip->n_blocks * BLOCK_TOKENS + 1};
    struct kvshm_entry entry;
    uint32_t n_blocks;
    kvshm_seq seq;

    rig_check(rig, kvshm_seq_create(rig->leader, &opts, &seq));
    rig_check(rig, kvshm_seq_admit(rig->leader, seq, UINT32_MAX, NULL, &entry));
    rig_check(rig, kvshm_seq_blocks(rig->leader, seq, 0, blocks, &n_blocks));
    if (n_blocks < trip->n_blocks)
        rig_die(rig, "prompt %u has only %u of its %u blocks", prompt, n_blocks, trip->n_blocks);
    return seq;
}

static void save_prompt(struct trip *trip, uint32_t prompt)
{
    struct rig *rig = &trip->rig;
    const int32_t *blocks;
    kvshm_seq seq = admit(trip, prompt, &blocks);

    for (uint32_t cell = 0; cell < trip->n_blocks; cell++)
        for (uint32_t i = 0; i < trip->n_buffers; i++)
            write_page(find_page(trip, blocks[cell], i), trip->page_bytes[i],
                       number_page(prompt, cell, i));
    rig_check(
        rig, gpu_copy(rig->gpu, trip->kv, (uintptr_t)trip->mirror, trip->offsets[trip->n_buffers]));
    run_step(rig);
    rig_check(rig, kvshm_seq_free(rig->leader, seq));

    /* A shared store has to reserve the room first, so the saves can come some steps later. */
    uint64_t deadline_ns = kvs_deadline_ns(RIG_TIMEOUT_MS / 10);
    while (kvshm_leader_stats(rig->leader)->saved_blocks < (prompt + 1ULL) * trip->n_blocks) {
        if (kvs_now_ns() > deadline_ns)
            rig_die(rig, "prompt %u was not saved. %s", prompt,
                    kvshm_leader_stats(rig->leader)->store_trouble);
        trip->save_ns[prompt] += run_step(rig);
    }
}

static void load_prompt(struct trip *trip, uint32_t prompt)
{
    struct rig *rig = &trip->rig;
    const int32_t *blocks;
    kvshm_seq seq = admit(trip, prompt, &blocks);

    trip->load_ns[prompt] = run_step(rig);
    if (kvshm_leader_stats(rig->leader)->loaded_tokens !=
        (prompt + 1ULL) * trip->n_blocks * BLOCK_TOKENS)
        rig_die(rig, "not all of prompt %u was loaded from the store", prompt);
    rig_check(
        rig, gpu_copy(rig->gpu, (uintptr_t)trip->mirror, trip->kv, trip->offsets[trip->n_buffers]));
    rig_check(rig, kvshm_seq_blocks(rig->leader, seq, 0, &blocks, &(uint32_t){0}));
    for (uint32_t cell = 0; cell < trip->n_blocks; cell++)
        for (uint32_t i = 0; i < trip->n_buffers; i++)
            if (!is_page(find_page(trip, blocks[cell], i), trip->page_bytes[i],
                         number_page(prompt, cell, i)))
                rig_die(rig, "block %u of prompt %u came back changed in buffer %u", cell, prompt,
                        i);
    rig_check(rig, kvshm_seq_free(rig->leader, seq));
    run_step(rig);
}

static void go_round(struct trip *trip)
{
    for (uint32_t prompt = 0; prompt < trip->n_prompts; prompt++)
        save_prompt(trip, prompt);
    for (uint32_t prompt = 0; prompt < trip->n_prompts; prompt++)
        load_prompt(trip, prompt);
}

/* The pages are smaller and larger than the kernel's chunks, and some lie at odd addresses. */
void check_store(const struct gpu *gpu, const char *store)
{
    struct trip trip = {.rig = {.gpu = gpu},
                        .n_prompts = 3,
                        .n_blocks = 24,
                        .n_buffers = 6,
                        .page_bytes = {65536, 16, 4096, 41984, 1001, 2071}};

    open_trip(&trip, store);
    go_round(&trip);
    printf("%" PRIu64 " tokens came back unchanged\n",
           kvshm_leader_stats(trip.rig.leader)->loaded_tokens);
    close_trip(&trip);
}

static double time_plain_copy(struct trip *trip, kvs_cu_address to, kvs_cu_address from,
                              size_t bytes)
{
    uint64_t ns[MAX_PROMPTS];

    for (uint32_t i = 0; i < trip->n_prompts; i++) {
        uint64_t start_ns = kvs_now_ns();

        rig_check(&trip->rig, gpu_copy(trip->rig.gpu, to, from, bytes));
        ns[i] = kvs_now_ns() - start_ns;
    }
    return percentile(ns, trip->n_prompts, 50);
}

static void print_speed(const char *what, size_t bytes, double ns, double plain_ns)
{
    printf("; %s %.1f GB/s, %.2f of a plain copy's %.1f (target %.1f: %s)", what,
           (double)bytes / ns, plain_ns / ns, (double)bytes / plain_ns, TARGET_SHARE,
           verdict(plain_ns / ns >= TARGET_SHARE));
}

void time_copies(const struct gpu *gpu, uint32_t n_buffers, uint32_t page_bytes, bool is_quick)
{
    const size_t part_bytes = (size_t)n_buffers * page_bytes;
    const size_t most_bytes = (size_t)(is_quick ? 16 : 256) << 20;
    struct trip trip = {
        .rig = {.gpu = gpu}, .n_prompts = is_quick ? 3 : MAX_PROMPTS, .n_buffers = n_buffers};

    if (!part_bytes || n_buffers > MAX_BUFFERS || part_bytes > most_bytes)
        rig_die(&trip.rig, "a block must have 1 to %d buffers, and 1 to %zu bytes", MAX_BUFFERS,
                most_bytes);
    trip.n_blocks = (uint32_t)kvs_min64(most_bytes / part_bytes, MAX_BLOCKS);
    for (uint32_t i = 0; i < n_buffers; i++)
        trip.page_bytes[i] = page_bytes;
    open_trip(&trip, NULL);
    go_round(&trip);

    size_t bytes = trip.n_blocks * part_bytes;
    double plain_load_ns = time_plain_copy(&trip, trip.kv, (uintptr_t)trip.mirror, bytes);
    double plain_save_ns = time_plain_copy(&trip, (uintptr_t)trip.mirror, trip.kv, bytes);
    printf("%zu MiB came back unchanged", bytes >> 20);
    print_speed("loads", bytes, percentile(trip.load_ns, trip.n_prompts, 50), plain_load_ns);
    print_speed("saves", bytes, percentile(trip.save_ns, trip.n_prompts, 50), plain_save_ns);
    putchar('\n');
    close_trip(&trip);
}
