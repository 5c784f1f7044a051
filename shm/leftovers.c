/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/leftovers.h"

#include <sys/mman.h>
#include <unistd.h>

#include "shm/erase.h"
#include "shm/liveness.h"
#include "src/base/error.h"

/* A leaderless group, locked and mapped for writing. */
struct remains {
    struct kvs_segment segment;
    int lock_fd;
};

/* Close it after a failure too. */
static bool open_remains(struct remains *remains, const char *name)
{
    remains->segment = (struct kvs_segment){.fd = -1, .sync_fd = -1};
    remains->lock_fd = -1;
    return !kvs_name_choose(name, &remains->segment.name) &&
           !kvs_name_lock_leaderless(name, &remains->lock_fd) &&
           !kvs_segment_open(&remains->segment, true);
}

static void close_remains(struct remains *remains)
{
    kvs_segment_close(&remains->segment);
    if (remains->lock_fd >= 0)
        close(remains->lock_fd);
}

/* A reader of events gets the last of them, and erases them as it goes. */
static void erase(struct kvs_segment *segment)
{
    bool has_reader = kvs_life_is_held(segment->fd, KVS_LOCK_READERS);

    kvs_erase_all_mail_and_replies(segment);
    if (atomic_load(&segment->header->reserved)) {
        if (kvs_segment_read_shape(segment) ||
            kvs_segment_map_pool(segment, 0, PROT_READ | PROT_WRITE))
            return;
        kvs_erase_all_payloads(segment);
        if (!has_reader)
            kvs_event_log_erase(&segment->events);
    }
    atomic_store(&segment->header->is_erased, !has_reader);
}

void kvs_remains_erase(const char *name)
{
    struct kvs_error_text callers_error;
    struct remains remains;

    kvs_save_error(&callers_error);
    if (kvs_name_may_need_erasing(name)) {
        if (open_remains(&remains, name) && !kvs_life_any_rank(remains.segment.sync_fd))
            erase(&remains.segment);
        close_remains(&remains);
    }
    kvs_set_error("%s", callers_error.text);
}

static void sweep_one(void *context, const char *name)
{
    (void)context;
    if (kvs_name_is_made_up(name))
        kvs_name_reclaim(name);
    else
        kvs_remains_erase(name);
}

void kvs_remains_sweep(void)
{
    kvs_name_list(sweep_one, NULL);
}

void kvs_remains_close(const char *name, uint64_t instance, uint32_t leader_restarts)
{
    struct remains remains;
    struct kvs_segment *segment = &remains.segment;

    if (open_remains(&remains, name) && segment->header->instance == instance &&
        atomic_load(&segment->header->leader_restarts) == leader_restarts) {
        atomic_store(&segment->header->closed, 1);
        for (uint32_t r = 0; r < segment->params.n_ranks; r++)
            kvs_bell_ring(&kvs_segment_rank(segment, r)->rank_bell);
        segment->unlinks = true;
    }
    close_remains(&remains);
}
