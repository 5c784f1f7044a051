/* SPDX-License-Identifier: Apache-2.0 */
/* A rank's dealings with its leader: waiting for news, and writing to its own part. */
#include <string.h>

#include "shm/health.h"
#include "shm/recovery.h"
#include "src/base/clock.h"
#include "workers/worker.h"

struct waiting {
    struct kvshm_worker *worker;
    unsigned wanted;
};

/* A recovery waits for us to finish the steps, even those that we have yet to take. */
static bool is_aborted(const struct kvshm_worker *worker)
{
    const struct kvs_header *header = worker->segment.header;

    return worker->mail.is_cut_short ||
           (atomic_load_explicit(&header->aborted, memory_order_acquire) > worker->done &&
            (worker->done < worker->taken ||
             kvs_recovery_is_running(atomic_load(&header->recovery_generation))));
}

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
    if (kvs_rejoin_is_due(worker))
        news |= KVS_NEWS_RECOVERY;
    if (worker->is_newcomer)
        return news & wanted;
    if (atomic_load_explicit(&header->published, memory_order_acquire) > worker->taken)
        news |= KVS_NEWS_STEP;
    if (worker->awaits_comm &&
        (news & wanted & KVS_NEWS_STEP)) /* nor a message, which would let it in */
        return news & wanted & ~(unsigned)KVS_NEWS_STEP;
    if (atomic_load_explicit(&header->message_head, memory_order_acquire) != worker->mail.tail)
        news |= KVS_NEWS_MESSAGE;
    if ((wanted & KVS_NEWS_ABORT) && is_aborted(worker))
        news |= KVS_NEWS_ABORT;
    return news & wanted;
}

static bool is_closed(const struct kvshm_worker *worker)
{
    return atomic_load_explicit(&worker->segment.header->closed, memory_order_acquire);
}

enum kvshm_status kvs_worker_check_leader(struct kvshm_worker *worker)
{
    return kvs_segment_check_leader(&worker->segment) == KVSHM_PEER_DEAD ? KVSHM_PEER_DEAD
                                                                         : KVSHM_OK;
}

static bool is_over(void *context)
{
    const struct waiting *waiting = context;

    return kvs_worker_news(waiting->worker, waiting->wanted | KVS_NEWS_RECOVERY) ||
           is_closed(waiting->worker);
}

static enum kvshm_status check_peers(void *context, bool was_suspended)
{
    struct kvshm_worker *worker = ((const struct waiting *)context)->worker;

    if (was_suspended)
        worker->segment.leader_lost_ns = 0;
    return kvs_worker_check_leader(worker);
}

/* Other ranks ring no bell of ours, so with a communicator a wait is cut into slices. */
static enum kvshm_status tend_comm(struct kvshm_worker *worker, struct kvs_wait *wait,
                                   uint64_t deadline_ns)
{
    enum kvshm_status status = kvs_comm_tend(worker);
    bool is_ready = worker->comm.state == KVS_COMM_READY;

    worker->awaits_comm = !is_closed(worker) && kvs_comm_is_coming(worker);
    wait->deadline_ns = kvs_min64(deadline_ns, kvs_deadline_ns(is_ready ? KVS_SLICE_MS : 2));
    return status;
}

enum kvshm_status kvs_worker_wait(struct kvshm_worker *worker, unsigned wanted,
                                  uint64_t deadline_ns)
{
    struct waiting waiting = {worker, wanted};
    struct kvs_wait wait = {is_over, check_peers, &waiting, worker->spin_ns, deadline_ns};
    enum kvshm_status status;

    /* The communicator is tended last before a step is handed out, since a peer may have left it.
     */
    for (bool is_first = true;; is_first = false) {
        kvs_rejoin(worker);
        if (worker->comm.state != KVS_COMM_OFF && (status = tend_comm(worker, &wait, deadline_ns)))
            return status;
        if (kvs_worker_news(worker, wanted))
            return KVSHM_OK;
        wait.spin_ns = is_first ? wait.spin_ns : 0;
        status = kvs_wakeup_wait(&worker->own->rank_wakeup, &wait);
        if (status ? status != KVSHM_TIMED_OUT || wait.deadline_ns == deadline_ns
                   : is_closed(worker))
            break;
    }

    if (status == KVSHM_TIMED_OUT) {
        const char *what = wanted & KVS_NEWS_STEP ? "step" : "message";

        if (worker->awaits_comm)
            return KVS_FAIL(status, "its communicator is being made again");

        return KVS_FAIL(status, "no %s has come from the leader (pid %d)%s",
                        wanted & KVS_NEWS_POOL ? "pool" : what,
                        atomic_load(&worker->segment.header->leader_pid),
                        worker->segment.leader_lost_ns ? ", which is gone and may yet be replaced"
                                                       : "");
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
                      worker->info.name, worker->taken, kvs_health_activity(worker->own).name,
                      kvshm_last_error());
    return status;
}

static void show_phase(struct kvshm_worker *worker, enum kvs_phase phase, uint64_t now_ns)
{
    atomic_store_explicit(&worker->own->step, worker->taken, memory_order_relaxed);
    atomic_store_explicit(&worker->own->phase_since_ns, now_ns, memory_order_relaxed);
    atomic_store_explicit(&worker->own->phase, phase, memory_order_release);
}

void kvs_worker_set_phase(struct kvshm_worker *worker, enum kvs_phase phase)
{
    uint64_t now_ns = kvs_now_ns();

    atomic_store_explicit(&worker->own->worked_ns, now_ns, memory_order_relaxed);
    show_phase(worker, phase, now_ns);
}

void kvs_worker_note_mail(struct kvshm_worker *worker)
{
    atomic_store_explicit(&worker->own->mailed_ns, kvs_now_ns(), memory_order_relaxed);
}

void kvs_worker_set_listening(struct kvshm_worker *worker, bool is_listening)
{
    show_phase(worker, is_listening ? KVS_PHASE_LISTENING : KVS_PHASE_RUNNING, kvs_now_ns());
}

enum kvshm_status kvshm_worker_declare(struct kvshm_worker *worker, const char *phase,
                                       uint32_t limit_ms)
{
    if (!worker)
        return KVS_FAIL_NULL("worker");
    if (phase && (!*phase || strlen(phase) >= KVS_PHASE_BYTES))
        return kvs_worker_explain(worker, KVS_FAIL(KVSHM_INVALID,
                                                   "a phase's name has 1 to %u bytes, not %zu",
                                                   KVS_PHASE_BYTES - 1, strlen(phase)));

    struct kvs_rank *own = worker->own;
    kvs_worker_set_phase(worker, atomic_load(&own->phase)); /* either way it is progress */
    if (phase) {
        memcpy(own->declared, phase, strlen(phase) + 1);
        atomic_store(&own->declared_since_ns, kvs_now_ns());
    }
    atomic_store(&own->declared_until_ns, phase ? kvs_deadline_ns(limit_ms) : 0);
    return KVSHM_OK;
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

struct kvs_reply *kvs_worker_write_reply(struct kvshm_worker *worker, uint32_t ring_entry,
                                         const void *data, size_t bytes)
{
    struct kvs_reply *reply = kvs_layout_reply(&worker->segment.params, worker->own, ring_entry);

    /* First, so that the leader knows how much to erase if we die in the copy. */
    atomic_store_explicit(&reply->bytes, (uint32_t)bytes, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
    if (bytes)
        memcpy(reply->data, data, bytes);
    return reply;
}
