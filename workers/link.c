/* SPDX-License-Identifier: Apache-2.0 */
/* A rank's dealings with its leader: waiting for news, and writing to its own part. */
#include <string.h>

#include "shm/life.h"
#include "src/base/clock.h"
#include "workers/worker.h"

struct waiting {
    const struct kvshm_worker *worker;
    unsigned wanted;
};

/*
 * Each acquire pairs with the leader's release of that counter. `published` is read before
 * `message_head`, so whoever sees a step also sees every message that was sent before it.
 */
unsigned kvs_worker_news(const struct kvshm_worker *worker, unsigned wanted)
{
    const struct kvs_header *header = worker->segment.header;
    unsigned news = 0;

    if (atomic_load_explicit(&header->reserved, memory_order_acquire))
        news |= KVS_NEWS_POOL;
    if (atomic_load_explicit(&header->published, memory_order_acquire) > worker->taken)
        news |= KVS_NEWS_STEP;
    if (atomic_load_explicit(&header->message_head, memory_order_acquire) != worker->mail.tail)
        news |= KVS_NEWS_MESSAGE;
    if (worker->done < worker->taken &&
        atomic_load_explicit(&header->doomed, memory_order_acquire) > worker->done)
        news |= KVS_NEWS_DOOM;
    return news & wanted;
}

static bool is_closed(const struct kvshm_worker *worker)
{
    return atomic_load_explicit(&worker->segment.header->closed, memory_order_acquire);
}

/* A leader sets `closed` before it lets go of its lock, so that is the order to look in. */
enum kvshm_status kvs_worker_check_leader(const struct kvshm_worker *worker)
{
    const struct kvs_header *header = worker->segment.header;

    if (kvs_life_is_held(worker->segment.fd, KVS_LOCK_LEADER) || is_closed(worker))
        return KVSHM_OK;
    return KVS_FAIL(KVSHM_PEER_DEAD, "the leader (pid %d) died, having published %" PRIu64 " steps",
                    header->leader_pid, atomic_load(&header->published));
}

static bool is_over(void *context)
{
    const struct waiting *waiting = context;

    return kvs_worker_news(waiting->worker, waiting->wanted) || is_closed(waiting->worker);
}

static enum kvshm_status check_peers(void *context)
{
    return kvs_worker_check_leader(((const struct waiting *)context)->worker);
}

enum kvshm_status kvs_worker_wait(struct kvshm_worker *worker, unsigned wanted,
                                  uint64_t deadline_ns)
{
    struct waiting waiting = {worker, wanted};
    const struct kvs_wait wait = {is_over, check_peers, &waiting, worker->spin_ns, deadline_ns};
    enum kvshm_status status = kvs_bell_wait(&worker->own->rank_bell, &wait);

    if (status == KVSHM_TIMED_OUT) {
        const char *what = wanted & KVS_NEWS_STEP ? "step" : "message";

        return KVS_FAIL(status, "no %s has come from the leader (pid %d)",
                        wanted & KVS_NEWS_POOL ? "pool" : what, worker->segment.header->leader_pid);
    }
    /* Look again: what came before the closing may have come after our last look. */
    if (!status && !kvs_worker_news(worker, wanted))
        return KVS_FAIL(KVSHM_CLOSED, "the leader has closed the group");
    return status;
}

enum kvshm_status kvs_worker_explain(const struct kvshm_worker *worker, enum kvshm_status status)
{
    if (status)
        kvs_set_error("rank %u of group \"%s\" (step %" PRIu64 ", %s): %s", worker->info.rank,
                      worker->info.name, worker->taken,
                      kvs_phase_name(atomic_load(&worker->own->phase)), kvshm_last_error());
    return status;
}

void kvs_worker_set_phase(struct kvshm_worker *worker, enum kvs_phase phase)
{
    atomic_store_explicit(&worker->own->step, worker->taken, memory_order_relaxed);
    atomic_store_explicit(&worker->own->phase_since_ns, kvs_now_ns(), memory_order_relaxed);
    atomic_store_explicit(&worker->own->phase, phase, memory_order_release);
}

enum kvshm_status kvs_worker_check_reply(const struct kvshm_worker *worker, const void *data,
                                         size_t bytes)
{
    if (bytes && !data)
        return KVS_FAIL(KVSHM_INVALID, "a reply of %zu bytes is NULL", bytes);
    if (bytes > worker->segment.params.reply_bytes)
        return KVS_FAIL(KVSHM_TOO_LARGE, "a reply has %zu bytes, and the group's reply_bytes is %u",
                        bytes, worker->segment.params.reply_bytes);
    return KVSHM_OK;
}

struct kvs_reply *kvs_worker_write_reply(struct kvshm_worker *worker, uint32_t slot,
                                         const void *data, size_t bytes)
{
    struct kvs_reply *reply = kvs_layout_reply(&worker->segment.params, worker->own, slot);

    if (bytes)
        memcpy(reply->data, data, bytes);
    atomic_store_explicit(&reply->bytes, (uint32_t)bytes, memory_order_relaxed);
    return reply;
}
