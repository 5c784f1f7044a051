/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Copies a cache that its leader may be changing. The header's `changes` works as a seqlock: a copy
 * is good if that counter was even, and the same before and after. An idle or slow leader leaves
 * enough time between changes. A busy one is asked to pause.
 */
#include "src/inspect/snapshot.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shm/liveness.h"
#include "src/base/clock.h"
#include "src/base/error.h"

#define POLL_NS (100 * KVS_US)

enum {
    STRIDE_BYTES = 1 << 18,
    PAUSE_RETRY_MS = 1000
};

/*
 * Copy once, and return false at the first change. If the leader died in the middle of a change, no
 * better copy will come, so accept that one.
 */
static bool try_copy(struct kvs_snapshot *snapshot, const struct kvs_segment *segment)
{
    const struct kvs_header *header = segment->header;
    uint64_t changes = atomic_load_explicit(&header->changes, memory_order_acquire);
    uint32_t restarts = atomic_load(&header->leader_restarts);

    if (changes % 2 && kvs_liveness_is_held(segment->fd, KVS_LOCK_LEADER))
        return false;
    memcpy(&snapshot->header, header, sizeof(*header));
    for (size_t at = 0; at < snapshot->memory.bytes; at += STRIDE_BYTES) {
        memcpy(snapshot->memory.start + at, (const char *)segment->cache + at,
               kvs_min64(STRIDE_BYTES, snapshot->memory.bytes - at));
        atomic_thread_fence(memory_order_acquire); /* pairs with the fence in kvs_change_begin() */
        if (atomic_load_explicit(&header->changes, memory_order_relaxed) != changes)
            return false;
    }
    return restarts == atomic_load(&header->leader_restarts);
}

/*
 * An inspector's use of kvs_requests.pause. Only the holder of KVS_LOCK_PAUSE writes that word, so
 * a load and a store are enough to advance it. If the holder dies, the kernel drops the lock, and
 * the leader goes on after KVS_PAUSE_MS. Whether a copy is good never depends on the pause, since
 * try_copy() checks `changes` in any case.
 */
struct pause_request {
    int fd;
    struct kvs_mapping part;
    uint64_t request;
};

/* Ask the leader to pause. KVSHM_WAIT: another inspector holds the lock for doing so. */
static enum kvshm_status request_pause(struct pause_request *pause,
                                       const struct kvs_segment *segment)
{
    char path[32];

    /* Reopen the object for writing through its descriptor: the name may be another group's now. */
    snprintf(path, sizeof(path), "/proc/self/fd/%d", segment->sync_fd);
    pause->fd = open(path, O_RDWR | O_CLOEXEC);
    if (pause->fd < 0)
        return KVS_FAIL_OS(errno, "cannot ask the leader to pause");
    if (kvs_liveness_lock(pause->fd, KVS_LOCK_PAUSE) != 0)
        return KVSHM_WAIT;

    enum kvshm_status status =
        kvs_object_map(pause->fd, segment->sync.bytes - KVS_REGION_BYTES,
                       sizeof(struct kvs_requests), PROT_READ | PROT_WRITE, &pause->part);
    if (status)
        return status;

    struct kvs_requests *requests = (struct kvs_requests *)pause->part.start;
    pause->request = (atomic_load(&requests->pause) + 1) | 1;
    atomic_store(&requests->pause, pause->request);
    return KVSHM_OK;
}

static void end_pause(struct pause_request *pause)
{
    if (pause->request)
        atomic_store(&((struct kvs_requests *)pause->part.start)->pause, pause->request + 1);
    kvs_object_unmap(&pause->part);
    if (pause->fd >= 0)
        close(pause->fd);
}

/* KVSHM_WAIT: another inspector has the pause. KVSHM_TIMED_OUT: it was too short, or never came. */
static enum kvshm_status copy_in_pause(struct kvs_snapshot *snapshot,
                                       const struct kvs_segment *segment, uint64_t deadline_ns)
{
    struct pause_request pause = {.fd = -1};
    enum kvshm_status status = request_pause(&pause, segment);

    while (!status) {
        bool has_paused = atomic_load(&segment->header->paused_for) == pause.request;

        if (try_copy(snapshot, segment))
            break;
        if (has_paused || kvs_now_ns() >= deadline_ns)
            status = KVSHM_TIMED_OUT;
        else
            kvs_sleep_ns(POLL_NS);
    }
    end_pause(&pause);
    return status;
}

/* One pause is enough unless we lose the CPU during it. Ask for another only after a second. */
static enum kvshm_status copy(struct kvs_snapshot *snapshot, const struct kvs_segment *segment,
                              uint64_t deadline_ns)
{
    for (uint64_t retry_ns = 0; !try_copy(snapshot, segment); kvs_sleep_ns(KVS_MS)) {
        enum kvshm_status status =
            kvs_now_ns() < retry_ns ? KVSHM_WAIT : copy_in_pause(snapshot, segment, deadline_ns);

        if (status != KVSHM_WAIT && status != KVSHM_TIMED_OUT)
            return status;
        if (status == KVSHM_TIMED_OUT)
            retry_ns = kvs_deadline_ns(PAUSE_RETRY_MS);
        if (kvs_now_ns() >= deadline_ns)
            return KVS_FAIL(KVSHM_TIMED_OUT,
                            "its leader (pid %d) is stuck in a call, or %.0f MiB cannot be copied "
                            "in a pause of %u ms",
                            atomic_load(&segment->header->leader_pid),
                            (double)snapshot->memory.bytes / (1 << 20), KVS_PAUSE_MS);
    }
    return KVSHM_OK;
}

enum kvshm_status kvs_snapshot_take(const struct kvs_segment *segment,
                                    const struct kvs_cache *cache, uint64_t deadline_ns,
                                    struct kvs_snapshot **snapshot)
{
    struct kvs_snapshot *made = aligned_alloc(_Alignof(struct kvs_snapshot), sizeof(*made));
    size_t bytes = kvs_cache_bytes(&cache->config);

    *snapshot = made;
    if (!made)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    made->memory = (struct kvs_mapping){0};
    made->cache = (struct kvs_cache){0};

    /* MAP_POPULATE, so that the leader's pause is not spent on our page faults. */
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (memory == MAP_FAILED)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for a copy of %zu bytes", bytes);
    made->memory = (struct kvs_mapping){memory, bytes};

    enum kvshm_status status = copy(made, segment, deadline_ns);
    if (status)
        return status;
    kvs_cache_view(&made->cache, &cache->config, memory);
    return kvs_cache_unfold(&made->cache);
}

void kvs_snapshot_free(struct kvs_snapshot *snapshot)
{
    if (!snapshot)
        return;
    kvs_cache_close(&snapshot->cache);
    kvs_object_unmap(&snapshot->memory);
    free(snapshot);
}
