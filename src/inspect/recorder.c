/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The public calls that record a worker group. They offer its leader a tape (shm/tape.h), pair each
 * step with its end, and replace the prefix keys by ids.
 */
#include <kvshm/record.h>

#include <errno.h>
#include <fcntl.h>
#include <nettle/aes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "shm/anonymous.h"
#include "shm/liveness.h"
#include "shm/segment.h"
#include "shm/tape.h"
#include "src/base/clock.h"
#include "src/base/error.h"

#define NAP_NS (5 * KVS_MS)

/* A request that ends more than this many steps after its first token has no time for that. */
#define N_STEP_ENDS (1U << 20)

struct step_time {
    uint64_t step;
    uint64_t ns;
};

/* A step that has committed, and whose end has not been read yet. */
struct open_step {
    struct step_time published;
    uint32_t n_entries;
    struct kvshm_entry *entries;
};

struct kvshm_recorder {
    struct kvs_segment segment;
    struct kvs_anonymous memory;
    struct kvs_tape *tape;
    uint64_t tail;
    bool is_on;
    uint64_t start_ns;
    uint64_t first_step; /* the newest that had committed when the tape was offered */
    uint32_t first_restarts;

    /* A key is a hash of tokens that anyone could guess at. An id is that key, encrypted. */
    struct aes128_ctx secret;

    struct open_step open_steps[KVSHM_MAX_IN_FLIGHT];
    struct step_time *step_ends; /* a ring, by the step's number */
    uint64_t *ids;
    struct kvshm_record record;
    struct kvshm_group_opts groups[KVSHM_MAX_GROUPS];
    struct kvshm_recorder_info info;
};

/* Repeat `attempt` while it returns KVSHM_WAIT. The leader wakes nobody, so this polls. */
static enum kvshm_status poll_until(enum kvshm_status (*attempt)(struct kvshm_recorder *recorder),
                                    struct kvshm_recorder *recorder, uint32_t timeout_ms)
{
    uint64_t deadline_ns = kvs_deadline_ns(timeout_ms);
    enum kvshm_status status;

    while ((status = attempt(recorder)) == KVSHM_WAIT) {
        if (kvs_now_ns() >= deadline_ns)
            return KVSHM_TIMED_OUT;
        kvs_sleep_ns(NAP_NS);
    }
    return status;
}

/* ---- Starting and stopping ---- */

static enum kvshm_status find_group(struct kvshm_recorder *recorder)
{
    struct kvs_segment *segment = &recorder->segment;
    const struct kvs_name name = segment->name;

    kvs_segment_close(segment);
    segment->name = name;

    enum kvshm_status status = kvs_segment_open(segment, true);
    if (status)
        return status == KVSHM_STALE ? KVSHM_WAIT : status;
    if (!kvs_liveness_is_held(segment->fd, KVS_LOCK_LEADER))
        return KVS_FAIL(KVSHM_WAIT, "its leader is gone");
    if (segment->header->is_relayed)
        return KVS_FAIL(KVSHM_INVALID, "its leader is on another host: record it there");
    if (!atomic_load_explicit(&segment->header->reserved, memory_order_acquire))
        return KVS_FAIL(KVSHM_WAIT, "it has no pool yet");
    return kvs_segment_read_shape(segment);
}

static enum kvshm_status allocate(struct kvshm_recorder *recorder)
{
    const struct kvshm_pool_info *pool = &recorder->segment.shape.pool;
    bool has_all = (recorder->ids = malloc(KVS_TAPE_BYTES)) &&
                   (recorder->step_ends = calloc(N_STEP_ENDS, sizeof(*recorder->step_ends)));

    for (uint32_t i = 0; has_all && i < KVSHM_MAX_IN_FLIGHT; i++)
        has_all =
            (recorder->open_steps[i].entries = calloc(pool->max_seqs, sizeof(struct kvshm_entry)));
    return has_all ? KVSHM_OK : KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
}

static enum kvshm_status choose_secret(struct kvshm_recorder *recorder)
{
    uint8_t key[AES128_KEY_SIZE];

    if (getentropy(key, sizeof(key)) != 0)
        return KVS_FAIL_OS(errno, "cannot get a random secret");
    aes128_set_encrypt_key(&recorder->secret, key);
    explicit_bzero(key, sizeof(key));
    return KVSHM_OK;
}

static enum kvshm_status become_the_recorder(struct kvs_segment *segment)
{
    int fd;
    enum kvshm_status status = kvs_segment_reopen(segment, KVS_SYNC, O_RDWR, &fd);

    if (status)
        return status == KVSHM_WAIT ? KVSHM_STALE : status;
    if (kvs_liveness_lock(fd, KVS_LOCK_RECORDER) == 0)
        return kvs_anchor_to_process(fd, &segment->liveness);
    close(fd);
    return KVS_FAIL(KVSHM_BUSY, "another process is recording it");
}

static enum kvshm_status offer_tape(struct kvshm_recorder *recorder)
{
    struct kvs_segment *segment = &recorder->segment;
    enum kvshm_status status = become_the_recorder(segment);

    if (status || (status = kvs_anonymous_create(&recorder->memory, sizeof(*recorder->tape))))
        return status;
    recorder->tape = (struct kvs_tape *)recorder->memory.start;
    memset(recorder->tape->ring, 0, KVS_TAPE_BYTES); /* so that the leader allocates no page */
    recorder->start_ns = kvs_now_ns();
    recorder->first_restarts = atomic_load(&segment->header->leader_restarts);
    kvs_anonymous_show_id(&kvs_segment_requests(segment)->tape, recorder->memory.id);
    recorder->first_step = atomic_load(&segment->header->committed);
    recorder->is_on = true;
    return KVSHM_OK;
}

enum kvshm_status kvshm_recorder_open(const char *name, uint32_t timeout_ms,
                                      struct kvshm_recorder **recorder)
{
    if (!name || !recorder)
        return KVS_FAIL_NULL("name or recorder");

    struct kvshm_recorder *made = calloc(1, sizeof(*made));
    *recorder = NULL;
    if (!made)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    made->segment.fd = made->segment.sync_fd = -1;

    enum kvshm_status status = kvs_name_choose(name, &made->segment.name);
    if (status || (status = poll_until(find_group, made, timeout_ms)) ||
        (status = allocate(made)) || (status = choose_secret(made)) ||
        (status = offer_tape(made))) {
        kvshm_recorder_close(made);
        return KVS_FAIL(status, "cannot record group \"%.64s\": %s", name, kvshm_last_error());
    }
    *recorder = made;
    return KVSHM_OK;
}

enum kvshm_status kvshm_recorder_stop(struct kvshm_recorder *recorder)
{
    if (!recorder)
        return KVS_FAIL_NULL("recorder");
    if (recorder->is_on)
        kvs_anonymous_show_id(&kvs_segment_requests(&recorder->segment)->tape,
                              (struct kvs_anonymous_id){0});
    recorder->is_on = false;
    return KVSHM_OK;
}

void kvshm_recorder_close(struct kvshm_recorder *recorder)
{
    if (!recorder)
        return;
    kvshm_recorder_stop(recorder);
    /* An idle leader lets go only later. It then holds no keys, and has no pages to free. */
    if (recorder->tape)
        madvise(recorder->tape, sizeof(*recorder->tape), MADV_REMOVE);
    kvs_anonymous_detach(&recorder->memory);
    kvs_segment_close(&recorder->segment);
    for (uint32_t i = 0; i < KVSHM_MAX_IN_FLIGHT; i++)
        free(recorder->open_steps[i].entries);
    free(recorder->step_ends);
    free(recorder->ids);
    explicit_bzero(&recorder->secret, sizeof(recorder->secret));
    free(recorder);
}

const struct kvshm_recorder_info *kvshm_recorder_get(struct kvshm_recorder *recorder)
{
    if (!recorder)
        return NULL;

    const struct kvs_header *header = recorder->segment.header;
    const struct kvs_shape *shape = &recorder->segment.shape;
    for (uint32_t g = 0; g < shape->pool.n_groups; g++) {
        const struct kvs_group_shape *group = &shape->groups[g];

        recorder->groups[g] = (struct kvshm_group_opts){
            .size = sizeof(*recorder->groups),
            .flags = group->flags,
            .kind = group->kind,
            .span_tokens = group->span_tokens,
            .block_tokens = group->kernel_block_tokens * group->split,
            .kernel_block_tokens = group->kernel_block_tokens,
            .cp_ranks = group->cp_ranks,
            .cp_interleave = group->cp_interleave,
            .checkpoint_align = group->checkpoint_align,
            .stages = group->stages,
        };
    }
    recorder->info = (struct kvshm_recorder_info){
        .pool = &shape->pool,
        .groups = recorder->groups,
        .eviction = shape->eviction,
        .pool_flags = shape->caching ? 0 : KVSHM_POOL_NO_CACHING,
        .n_ranks = recorder->segment.params.n_ranks,
        .host_blocks = shape->host_blocks,
        .lost_requests = atomic_load(&recorder->tape->lost_requests),
        .lost_steps = atomic_load(&recorder->tape->lost_steps),
        .open_requests =
            atomic_load(&header->totals.running_seqs) + atomic_load(&header->totals.waiting_seqs),
        .leader_restarts = atomic_load(&header->leader_restarts) - recorder->first_restarts,
    };
    return &recorder->info;
}

/* ---- Reading the tape. Each of the three returns whether it has filled in the record. ---- */

static struct open_step *open_step_of(struct kvshm_recorder *recorder, uint64_t step)
{
    return &recorder->open_steps[step % KVSHM_MAX_IN_FLIGHT];
}

/* Zero if it is not known. */
static uint64_t end_ns_of(const struct kvshm_recorder *recorder, uint64_t step)
{
    const struct step_time *end = &recorder->step_ends[step % N_STEP_ENDS];

    return end->step == step ? end->ns : 0;
}

static bool read_step(struct kvshm_recorder *recorder, const struct kvs_tape_item *item,
                      uint64_t at)
{
    struct open_step *step = open_step_of(recorder, item->step);

    step->published = (struct step_time){item->step, item->ns};
    step->n_entries = kvs_min(item->n_following, recorder->segment.shape.pool.max_seqs);
    kvs_tape_read(recorder->tape, at, step->entries, step->n_entries * sizeof(*step->entries));
    return false;
}

/*
 * A step that decodes could have started when the last one ended, so its time includes what the
 * engine did in between. One that only prefills may follow a pause, or a wait for a load.
 */
static bool read_step_end(struct kvshm_recorder *recorder, const struct kvs_tape_item *item)
{
    const struct open_step *step = open_step_of(recorder, item->step);
    uint64_t start_ns = end_ns_of(recorder, item->step - 1);
    bool has_tokens = false;
    bool goes_on = false;

    recorder->step_ends[item->step % N_STEP_ENDS] = (struct step_time){item->step, item->ns};
    if (step->published.step != item->step)
        return false;
    for (const struct kvshm_entry *e = step->entries; e < step->entries + step->n_entries; e++) {
        has_tokens |= e->n_tokens > 0;
        goes_on |= e->n_tokens == 1 && !(e->flags & KVSHM_ENTRY_STARTS);
    }
    if (!goes_on || !start_ns)
        start_ns = kvs_max64(start_ns, step->published.ns);
    recorder->record = (struct kvshm_record){KVSHM_RECORD_STEP, step->n_entries, step->entries,
                                             .step_ns = item->ns - start_ns};
    return has_tokens;
}

/* Of those that came before the recording, only the slow would be seen, so none is. */
static bool read_request(struct kvshm_recorder *recorder, const struct kvs_tape_item *item,
                         uint64_t at)
{
    uint64_t first_token_ns = end_ns_of(recorder, item->step);

    if (item->ns < recorder->start_ns)
        return false;
    kvs_tape_read(recorder->tape, at, recorder->ids, item->n_following * sizeof(*recorder->ids));
    for (uint64_t *id = recorder->ids; id < recorder->ids + item->n_following; id++) {
        uint64_t block[2] = {*id};

        aes128_encrypt(&recorder->secret, sizeof(block), (uint8_t *)block, (uint8_t *)block);
        *id = block[0] >> 11;
    }
    recorder->record = (struct kvshm_record){
        .type = KVSHM_RECORD_REQUEST,
        .arrival_ns = item->ns - recorder->start_ns,
        .first_token_ns = first_token_ns ? first_token_ns - item->ns : 0,
        .ids = recorder->ids,
        .n_ids = item->n_following,
        .prompt_tokens = item->prompt_tokens,
        .output_tokens = item->output_tokens,
        .hit_tokens = item->hit_tokens,
    };
    return true;
}

/* KVSHM_WAIT: the tape has no record yet. */
static enum kvshm_status read_record(struct kvshm_recorder *recorder)
{
    struct kvs_tape *tape = recorder->tape;
    uint64_t head = atomic_load_explicit(&tape->head, memory_order_acquire);

    while (recorder->tail != head) {
        struct kvs_tape_item item;
        uint64_t at = kvs_tape_read(tape, recorder->tail, &item, sizeof(item));
        uint64_t bytes = kvs_tape_item_bytes(&item);

        if (bytes > kvs_min64(head - recorder->tail, KVS_TAPE_BYTES))
            return KVS_FAIL(KVSHM_CORRUPT, "an item of its tape is out of bounds");

        bool is_filled = item.type == KVS_TAPE_STEP       ? read_step(recorder, &item, at)
                         : item.type == KVS_TAPE_STEP_RAN ? read_step_end(recorder, &item)
                                                          : read_request(recorder, &item, at);
        recorder->tail += bytes;
        atomic_store_explicit(&tape->tail, recorder->tail, memory_order_release);
        if (is_filled)
            return KVSHM_OK;
    }
    return KVSHM_WAIT;
}

/* KVSHM_WAIT if the leader may still write to the tape. */
static enum kvshm_status check_writer(struct kvshm_recorder *recorder)
{
    if (!recorder->is_on)
        return KVS_FAIL(KVSHM_CLOSED, "the recording has ended");

    /* Steps that are discarded do not reach the tape, so allow for some. */
    uint64_t n_steps = atomic_load(&recorder->segment.header->committed) - recorder->first_step;
    if (n_steps > 2 * (uint64_t)KVSHM_MAX_IN_FLIGHT && !atomic_load(&recorder->tape->head))
        return KVS_FAIL(KVSHM_INVALID,
                        "its leader cannot reach the recorder's System V memory: record as the "
                        "same user, and in the same IPC namespace");

    enum kvshm_status status = kvs_segment_check_leader(&recorder->segment);
    if (status)
        return status;
    return KVS_FAIL(KVSHM_WAIT, "it has nothing new");
}

/* The leader may write just before it goes, so look at the tape again after the check. */
static enum kvshm_status next_record(struct kvshm_recorder *recorder)
{
    enum kvshm_status status = read_record(recorder);

    if (status != KVSHM_WAIT)
        return status;

    enum kvshm_status writer = check_writer(recorder);
    status = read_record(recorder);
    return status == KVSHM_WAIT ? writer : status;
}

enum kvshm_status kvshm_recorder_next(struct kvshm_recorder *recorder, uint32_t timeout_ms,
                                      const struct kvshm_record **record)
{
    if (!recorder || !record)
        return KVS_FAIL_NULL("recorder or record");

    enum kvshm_status status = poll_until(next_record, recorder, timeout_ms);
    if (status)
        return KVS_FAIL(status, "group \"%s\": %s", recorder->segment.name.text,
                        kvshm_last_error());
    *record = &recorder->record;
    return KVSHM_OK;
}
