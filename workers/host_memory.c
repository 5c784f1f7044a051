/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/host_memory.h"

#include "shm/segment_rank.h"
#include "src/base/error.h"
#include "src/store/space.h"

/* Pinning takes about 0.1 s a GB, so a step pins only this much. */
#define STEP_PIN_BYTES (64U << 20)
#define RETRY_NS       (100 * KVS_MS)

static enum kvshm_status pin_all(struct kvs_host_memory *memory, char *start, size_t bytes)
{
    enum kvshm_status status = KVSHM_OK;

    kvs_offload_set_region(memory->offload, start, bytes);
    while (!status && !kvs_offload_is_ready(memory->offload))
        status = kvs_offload_pin(memory->offload, memory->device, SIZE_MAX);
    return status;
}

static enum kvshm_status open_arena(struct kvs_host_memory *memory, uint32_t n_blocks)
{
    struct kvs_anonymous *arena = &memory->arena;
    struct kvs_rank *own = memory->link->own;
    uint64_t part_bytes = memory->offload->part_bytes;
    uint64_t bytes = part_bytes <= KVS_STORE_MAX_BYTES / n_blocks ? part_bytes * n_blocks : 0;

    if (!kvs_segment_has_stray_device(&memory->link->segment, memory->link->rank,
                                      atomic_load(&own->arena_restarts),
                                      atomic_load(&own->restarts)) &&
        kvs_anonymous_attach(arena, kvs_anonymous_read_id(&own->arena)) && arena->bytes == bytes)
        return pin_all(memory, arena->start, bytes);
    kvs_anonymous_detach(arena);
    if (!bytes || kvs_anonymous_create(arena, bytes))
        return KVS_FAIL(KVSHM_NO_MEMORY, "cannot hold %u host blocks of %" PRIu64 " bytes: %s",
                        n_blocks, part_bytes, bytes ? kvshm_last_error() : "out of memory");
    kvs_link_show_tier_node(memory->link,
                            kvs_device_place_memory(memory->device, arena->start, bytes));
    kvs_anonymous_show_id(&own->arena, arena->id);
    atomic_store(&own->arena_restarts, atomic_load(&own->restarts)); /* second, in case we die */
    return pin_all(memory, arena->start, bytes);
}

static enum kvshm_status map_store(struct kvs_host_memory *memory)
{
    struct kvs_name name;

    memcpy(name.text, kvs_link_shape(memory->link)->store, sizeof(name.text));
    return kvs_store_open(&memory->store, &name, KVS_STORE_COPIER);
}

static enum kvshm_status open_store(struct kvs_host_memory *memory)
{
    if (memory->link->segment.header->is_relayed)
        return KVS_FAIL(KVSHM_INVALID, "a shared store is of one host, so a group on several hosts "
                                       "can have only host_blocks");
    if (map_store(memory))
        return KVSHM_OK;
    kvs_object_prefault(memory->store.kv.start, memory->store.kv.bytes);
    return pin_all(memory, memory->store.kv.start, memory->store.kv.bytes);
}

static uint64_t digest_part(const struct kvs_host_memory *memory,
                            const struct kvshm_buffer *buffers, uint32_t n_buffers)
{
    struct kvs_space_builder builder;

    kvs_space_begin(&builder, "part");
    kvs_space_add_number(&builder, memory->arena.id.instance);
    for (uint32_t i = 0; i < n_buffers; i++)
        kvs_space_add_number(&builder, buffers[i].page_bytes);

    const struct kvs_key digest = kvs_space_end(&builder);
    return le64toh(kvs_key_word(&digest)) | 1;
}

enum kvshm_status kvs_host_memory_open(struct kvs_host_memory *memory, struct kvs_link *link,
                                       struct kvs_offload *offload, const struct kvs_device *device,
                                       const struct kvshm_buffer *buffers, uint32_t n_buffers)
{
    uint32_t host_blocks = kvs_link_shape(link)->host_blocks;

    *memory = (struct kvs_host_memory){.link = link, .offload = offload, .device = device};

    enum kvshm_status status =
        kvs_segment_lock_device(&link->segment, link->rank, &memory->device_anchor);
    if (status || (status = host_blocks ? open_arena(memory, host_blocks) : open_store(memory)))
        return status;
    kvs_anonymous_hold(&memory->index, kvs_anonymous_read_id(&link->segment.header->store.index));
    atomic_store(&link->own->part_bytes, offload->part_bytes);
    atomic_store(&link->own->part_digest, digest_part(memory, buffers, n_buffers));
    kvs_link_wake_leader(link);
    return KVSHM_OK;
}

void kvs_host_memory_close(struct kvs_host_memory *memory)
{
    kvs_lease_leave(&memory->lease);
    kvs_store_close(&memory->store);
    kvs_anonymous_detach(&memory->arena);
    kvs_anonymous_detach(&memory->index);
    kvs_object_unmap(&memory->device_anchor);
    *memory = (struct kvs_host_memory){0};
}

static bool unmap_store(struct kvs_host_memory *memory)
{
    if (memory->offload->region && kvs_offload_drop_region(memory->offload, memory->device))
        return false;
    kvs_store_close(&memory->store);
    return true;
}

/* A leader changes its lease only while it has no transfer open, so no copy is running. */
static void change_lease(struct kvs_host_memory *memory, uint64_t number)
{
    kvs_lease_leave(&memory->lease);
    if (number && memory->store.header && !kvs_lease_join(&memory->lease, &memory->store, number))
        return;
    if (!unmap_store(memory) || !number)
        return;
    if (map_store(memory) || kvs_lease_join(&memory->lease, &memory->store, number)) {
        kvs_store_close(&memory->store);
        memory->next_try_ns = kvs_now_ns() + RETRY_NS;
        return;
    }
    kvs_offload_set_region(memory->offload, memory->store.kv.start, memory->store.kv.bytes);
}

bool kvs_host_memory_follow(struct kvs_host_memory *memory, const struct kvs_frame_head *head)
{
    if (!memory->link)
        return false;
    if (memory->arena.start) {
        if (head->n_store_transfers)
            kvs_anonymous_hold(&memory->index,
                               kvs_anonymous_read_id(&memory->link->segment.header->store.index));
        return true;
    }
    if (head->store_lease != memory->lease.number && !kvs_offload_is_busy(memory->offload) &&
        kvs_now_ns() >= memory->next_try_ns)
        change_lease(memory, head->store_lease);
    if (!head->store_lease || head->store_lease != memory->lease.number)
        return false;
    if (!kvs_offload_is_ready(memory->offload) && kvs_now_ns() >= memory->next_try_ns &&
        kvs_offload_pin(memory->offload, memory->device, STEP_PIN_BYTES))
        memory->next_try_ns = kvs_now_ns() + RETRY_NS;
    return kvs_offload_is_ready(memory->offload);
}

bool kvs_host_memory_locate(const struct kvs_host_memory *memory, const struct kvshm_move *wanted,
                            struct kvs_move *move)
{
    const struct kvs_link *link = memory->link;
    const struct kvs_stage stage = link->stage;
    const struct kvs_group_shape *group = &kvs_link_shape(link)->groups[wanted->group];
    const struct kvs_store_use *use = &link->segment.header->store;

    if (wanted->place == KVSHM_NO_PLACE || /* it was evicted, and the leader knows */
        !kvs_stage_has_group(stage.number, group))
        return false;
    move->block = wanted->block;
    if (memory->arena.start) {
        move->offset = wanted->place * memory->offload->part_bytes;
        return true;
    }
    move->offset =
        wanted->place + kvs_stage_part_offset(kvs_link_params(link), use, group, stage.number);
    if (!(group->flags & KVSHM_GROUP_REPLICATED)) {
        move->offset += use->part_sums[link->rank] - use->part_sums[stage.first_rank];
        return true;
    }
    /* There is one part for all ranks of the stage, and they take turns to save it. */
    return !move->is_save ||
           (uint32_t)wanted->block % kvs_stage_ranks(stage) == link->rank - stage.first_rank;
}
