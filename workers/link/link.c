/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/link/link.h"

#include <string.h>
#include <unistd.h>

#include "shm/leftovers.h"
#include "shm/model.h"
#include "src/base/clock.h"
#include "src/base/error.h"

/* There is nothing to sleep on before the objects exist, so this polls at growing intervals. */
enum kvshm_status kvs_link_attach(struct kvs_link *link, const struct kvs_name *name, uint32_t rank,
                                  const char *model_id, uint64_t deadline_ns)
{
    uint64_t pause_ns = KVS_MS / 2;
    enum kvshm_status status;

    while ((status = kvs_segment_attach(&link->segment, name, rank, model_id)) == KVSHM_WAIT) {
        uint64_t now_ns = kvs_now_ns();

        if (now_ns >= deadline_ns)
            return KVSHM_TIMED_OUT;
        kvs_sleep_ns(kvs_min64(pause_ns, deadline_ns - now_ns));
        pause_ns = kvs_min64(2 * pause_ns, 20 * KVS_MS);
    }
    if (status)
        return status;
    link->own = kvs_segment_rank(&link->segment, 0);
    link->rank = rank;
    link->stage = kvs_stage_of(&link->segment.params, rank);
    return KVSHM_OK;
}

void kvs_link_announce(struct kvs_link *link, uint32_t gpu_node, const struct kvs_placer *placer)
{
    struct kvs_rank *own = link->own;
    cpu_set_t cpus;

    if (sched_getaffinity(0, sizeof(cpus), &cpus) == 0)
        kvs_cpus_format(&cpus, own->cpus, sizeof(own->cpus));
    memcpy(own->warning, placer->warning, sizeof(own->warning));
    atomic_store(&own->gpu_node, gpu_node);
    atomic_store(&own->pid, getpid());
    atomic_store(&own->step, 0); /* an earlier process of this rank may have left its own */
    kvs_link_set_phase(link, KVS_PHASE_STARTING);
}

void kvs_link_detach(struct kvs_link *link)
{
    const struct kvs_name name = link->segment.name;

    kvs_link_set_phase(link, KVS_PHASE_DETACHED);
    kvs_segment_close(&link->segment);
    kvs_leftovers_erase(name.text);
}

void kvs_link_set_model(struct kvs_link *link, const char *id)
{
    link->model = (struct kvs_model){0};
    link->model_id_bytes = (uint32_t)strlen(id);
    memcpy(link->model.id, id, link->model_id_bytes);
    kvs_model_write(&link->own->model, &link->model);
}

void kvs_link_report_capacity(struct kvs_link *link, uint32_t n_blocks)
{
    link->capacity = n_blocks;
    kvs_link_set_phase(link, KVS_PHASE_IDLE);
    atomic_store_explicit(&link->own->capacity, n_blocks, memory_order_release);
    kvs_link_wake_leader(link);
}

enum kvshm_status kvs_link_map_pool(struct kvs_link *link)
{
    const struct kvshm_pool_info *pool = &link->segment.shape.pool;
    enum kvshm_status status = kvs_segment_map_ring(&link->segment);

    if (!status && link->capacity < pool->n_blocks)
        return KVS_FAIL(KVSHM_NEVER_FITS, "it has room for %u blocks, not for a pool of %u",
                        link->capacity, pool->n_blocks);
    return status;
}

void kvs_link_show_staging_node(struct kvs_link *link, uint32_t node)
{
    atomic_store(&link->own->staging_node, node);
}

void kvs_link_show_tier_node(struct kvs_link *link, uint32_t node)
{
    atomic_store(&link->own->tier_node, node);
}

static void show_phase(struct kvs_link *link, enum kvs_phase phase, uint64_t now_ns)
{
    atomic_store_explicit(&link->own->phase_since_ns, now_ns, memory_order_relaxed);
    atomic_store_explicit(&link->own->phase, phase, memory_order_release);
}

void kvs_link_set_phase(struct kvs_link *link, enum kvs_phase phase)
{
    uint64_t now_ns = kvs_now_ns();

    atomic_store_explicit(&link->own->worked_ns, now_ns, memory_order_relaxed);
    show_phase(link, phase, now_ns);
}

void kvs_link_note_progress(struct kvs_link *link)
{
    kvs_link_set_phase(link, atomic_load(&link->own->phase));
}

void kvs_link_set_listening(struct kvs_link *link, bool is_listening)
{
    show_phase(link, is_listening ? KVS_PHASE_LISTENING : KVS_PHASE_RUNNING, kvs_now_ns());
}

enum kvshm_status kvs_link_declare(struct kvs_link *link, const char *phase, uint32_t limit_ms)
{
    struct kvs_rank *own = link->own;

    if (phase && (!*phase || strlen(phase) >= KVS_PHASE_BYTES))
        return KVS_FAIL(KVSHM_INVALID, "a phase's name has 1 to %u bytes, not %zu",
                        KVS_PHASE_BYTES - 1, strlen(phase));

    kvs_link_note_progress(link); /* whether the phase begins or ends */
    if (phase) {
        memcpy(own->declared, phase, strlen(phase) + 1);
        atomic_store(&own->declared_since_ns, kvs_now_ns());
    }
    atomic_store(&own->declared_until_ns, phase ? kvs_deadline_ns(limit_ms) : 0);
    return KVSHM_OK;
}

struct kvs_activity kvs_link_activity(const struct kvs_link *link)
{
    return kvs_health_activity(link->own);
}

enum kvshm_status kvs_link_check_reply(const struct kvs_link *link, const void *data, size_t bytes)
{
    if (bytes && !data)
        return KVS_FAIL(KVSHM_INVALID, "a reply of %zu bytes is NULL", bytes);
    if (bytes > link->segment.params.reply_bytes)
        return KVS_FAIL(KVSHM_TOO_LARGE, "a reply has %zu bytes, and the group's reply_bytes is %u",
                        bytes, link->segment.params.reply_bytes);
    return KVSHM_OK;
}

struct kvs_reply *kvs_link_write_reply(struct kvs_link *link, uint32_t ring_entry, const void *data,
                                       size_t bytes)
{
    struct kvs_reply *reply = kvs_layout_reply(&link->segment.params, link->own, ring_entry);

    /* The size goes first, so that the leader knows how much to erase if we die in the copy. */
    atomic_store_explicit(&reply->bytes, (uint32_t)bytes, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
    if (bytes)
        memcpy(reply->data, data, bytes);
    return reply;
}

enum kvshm_status kvs_link_check_leader(struct kvs_link *link)
{
    return kvs_segment_check_leader(&link->segment) == KVSHM_PEER_DEAD ? KVSHM_PEER_DEAD : KVSHM_OK;
}

void kvs_link_restart_leader_timeout(struct kvs_link *link)
{
    link->segment.leader_lost_ns = 0;
}

enum kvshm_status kvs_link_fail_timed_out(const struct kvs_link *link, const char *what)
{
    return KVS_FAIL(KVSHM_TIMED_OUT, "no %s has come from the leader (pid %d)%s", what,
                    atomic_load(&link->segment.header->leader_pid),
                    link->segment.leader_lost_ns ? ", which is gone and may yet be replaced" : "");
}
