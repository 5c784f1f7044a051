/* SPDX-License-Identifier: Apache-2.0 */
/* Writes a rank's part of the sync object for a worker that takes its steps from the engine. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <kvshm/inspect.h>

#include "shm/segment_rank.h"
#include "src/base/clock.h"
#include "src/base/error.h"

struct kvshm_beacon {
    struct kvs_segment segment;
    struct kvs_rank *own;
};

static void set_phase(struct kvs_rank *own, enum kvs_phase phase)
{
    uint64_t now_ns = kvs_now_ns();

    atomic_store_explicit(&own->phase_since_ns, now_ns, memory_order_relaxed);
    atomic_store_explicit(&own->worked_ns, now_ns, memory_order_relaxed);
    atomic_store_explicit(&own->beat, KVSHM_BEAT_PLAIN, memory_order_relaxed);
    kvs_total_add(&own->n_phases, 1);
    atomic_store_explicit(&own->phase, phase, memory_order_release);
}

enum kvshm_status kvshm_beacon_open(const char *name, uint32_t rank, struct kvshm_beacon **beacon)
{
    struct kvs_name checked;

    if (!name || !beacon)
        return KVS_FAIL_NULL("name or beacon");

    struct kvshm_beacon *made = calloc(1, sizeof(*made));
    *beacon = NULL;
    if (!made)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");

    enum kvshm_status status = kvs_name_choose(name, &checked);
    if (!status)
        status = kvs_segment_attach_beacon(&made->segment, &checked, rank);
    if (status) {
        free(made);
        return KVS_FAIL(status, "cannot open beacon %u of group \"%s\": %s", rank, name,
                        kvshm_last_error());
    }
    made->own = kvs_segment_rank(&made->segment, 0);
    atomic_store(&made->own->pid, getpid());
    atomic_store(&made->own->capacity, KVS_UNLIMITED);
    set_phase(made->own, KVS_PHASE_IDLE);
    *beacon = made;
    return KVSHM_OK;
}

void kvshm_beacon_close(struct kvshm_beacon *beacon)
{
    if (!beacon)
        return;
    set_phase(beacon->own, KVS_PHASE_DETACHED);
    kvs_segment_close(&beacon->segment);
    free(beacon);
}

enum kvshm_status kvshm_beacon_enter(struct kvshm_beacon *beacon, uint64_t step, const char *phase)
{
    if (!beacon || !phase)
        return KVS_FAIL_NULL("beacon or phase");

    size_t bytes = strlen(phase);
    if (!bytes || bytes >= KVS_PHASE_BYTES)
        return KVS_FAIL(KVSHM_INVALID, "a phase's name has 1 to %u bytes, not %zu",
                        KVS_PHASE_BYTES - 1, bytes);
    memcpy(beacon->own->declared, phase, bytes + 1);
    atomic_store_explicit(&beacon->own->step, step, memory_order_relaxed);
    set_phase(beacon->own, KVS_PHASE_RUNNING);
    return KVSHM_OK;
}

enum kvshm_status kvshm_beacon_leave(struct kvshm_beacon *beacon, uint64_t done)
{
    if (!beacon)
        return KVS_FAIL_NULL("beacon");
    atomic_store_explicit(&beacon->own->done, done, memory_order_relaxed);
    set_phase(beacon->own, KVS_PHASE_IDLE);
    return KVSHM_OK;
}

enum kvshm_status kvshm_beacon_beat(struct kvshm_beacon *beacon, enum kvshm_beat beat)
{
    if (!beacon)
        return KVS_FAIL_NULL("beacon");
    if ((uint32_t)beat > KVSHM_BEAT_BUSY)
        return KVS_FAIL(KVSHM_INVALID, "there is no beat %u", beat);

    uint64_t now_ns = kvs_now_ns();
    if (beat == KVSHM_BEAT_BUSY)
        atomic_store(&beacon->own->worked_ns, now_ns);
    atomic_store(&beacon->own->beat_ns, now_ns);
    atomic_store(&beacon->own->beat, beat);
    return KVSHM_OK;
}
