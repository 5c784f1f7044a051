/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/leftovers.h"

#include <sys/mman.h>
#include <unistd.h>

#include "shm/erase.h"
#include "shm/liveness.h"
#include "src/base/error.h"

/* A leaderless worker group, locked and mapped for writing. */
struct leftovers {
    struct kvs_segment segment;
    int lock_fd;
};

/* Call close_leftovers() after a failure too. */
static bool open_leftovers(struct leftovers *leftovers, const char *name)
{
    leftovers->segment = (struct kvs_segment){.fd = -1, .sync_fd = -1};
    leftovers->lock_fd = -1;
    return !kvs_name_choose(name, &leftovers->segment.name) &&
           !kvs_name_lock_leaderless(name, &leftovers->lock_fd) &&
           !kvs_segment_open(&leftovers->segment, true);
}

static void close_leftovers(struct leftovers *leftovers)
{
    kvs_segment_close(&leftovers->segment);
    if (leftovers->lock_fd >= 0)
        close(leftovers->lock_fd);
}

/* The events are kept while a reader is attached. It calls kvs_leftovers_erase() as it leaves. */
static void erase(struct kvs_segment *segment)
{
    bool has_reader = kvs_liveness_is_held(segment->fd, KVS_LOCK_READERS);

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

void kvs_leftovers_erase(const char *name)
{
    struct kvs_error_text callers_error;
    struct leftovers leftovers;

    kvs_save_error(&callers_error);
    if (kvs_name_may_need_erasing(name)) {
        if (open_leftovers(&leftovers, name) && !kvs_liveness_any_rank(leftovers.segment.sync_fd))
            erase(&leftovers.segment);
        close_leftovers(&leftovers);
    }
    kvs_set_error("%s", callers_error.text);
}

static void sweep_one(void *context, const char *name)
{
    (void)context;
    if (kvs_name_is_made_up(name))
        kvs_name_reclaim(name);
    else
        kvs_leftovers_erase(name);
}

void kvs_leftovers_sweep(void)
{
    kvs_name_list(sweep_one, NULL);
}

void kvs_leftovers_close(const char *name, uint64_t instance, uint32_t leader_restarts)
{
    struct leftovers leftovers;
    struct kvs_segment *segment = &leftovers.segment;

    if (open_leftovers(&leftovers, name) && segment->header->instance == instance &&
        atomic_load(&segment->header->leader_restarts) == leader_restarts) {
        atomic_store(&segment->header->closed, 1);
        kvs_segment_wake_ranks(segment);
        segment->unlinks = true;
    }
    close_leftovers(&leftovers);
}
