/* SPDX-License-Identifier: Apache-2.0 */
/* The public calls that describe a store from outside, and remove it. */
#include "src/store/store_report.h"

#include <stdlib.h>
#include <unistd.h>

#include "shm/liveness.h"
#include "src/base/error.h"
#include "src/base/text.h"
#include "src/store/ownership.h"

struct report {
    struct kvshm_store_report public; /* first, so that its address is the allocation's */
    struct kvs_name name;
    char memory_dir[KVS_STORE_PATH_BYTES];
    char disk_dir[KVS_STORE_PATH_BYTES];
    char warning[KVS_STORE_TEXT_BYTES];
};

static struct kvshm_tier_report count_tier(const struct kvs_store_index *index,
                                           const struct kvs_tier_totals *totals)
{
    struct kvshm_tier_report tier = {
        .writes = atomic_load(&totals->writes),
        .reads = atomic_load(&totals->reads),
        .dropped_writes = atomic_load(&totals->dropped_writes),
        .corrupt_objects = atomic_load(&totals->corrupt_objects),
        .errors = atomic_load(&totals->errors),
    };

    if (index && index->head) {
        tier.capacity_bytes = (uint64_t)index->shape.n_units * index->unit_bytes;
        tier.used_bytes = (uint64_t)atomic_load(&index->head->used_units) * index->unit_bytes;
        tier.objects = atomic_load(&index->head->n_ready);
        tier.evictions = atomic_load(&index->head->evictions);
    }
    return tier;
}

void kvs_store_count(const struct kvs_store *store, struct kvshm_store_report *report)
{
    const struct kvs_store_header *header = store->header;

    *report = (struct kvshm_store_report){
        .is_serving = kvs_store_is_served(store, kvs_now_ns()),
        .server_pid = atomic_load(&header->server_pid),
        .server_starts = atomic_load(&header->server_starts),
        .has_remote = atomic_load(&header->has_remote),
        .remote_is_up = kvs_store_remote_is_up(store),
        .reserved_objects = atomic_load(&store->memory.head->n_reserved),
        .queued_objects = atomic_load(&header->queued_objects),
        .memory = count_tier(&store->memory, &header->memory),
        .disk = count_tier(&store->disk, &header->disk),
        .remote = count_tier(NULL, &header->remote),
    };
}

static const char *copy_text(char *to, const char *from, size_t bytes)
{
    memcpy(to, from, bytes - 1);
    kvs_make_printable(to);
    return to;
}

/* The heartbeat of a server that has just been killed is still fresh, but its lock is gone. */
static void ask_kernel(const struct kvs_store *store, struct kvshm_store_report *report)
{
    int fd;

    if (kvs_store_reopen(store, &fd))
        return;
    report->is_serving &= kvs_liveness_is_held(fd, KVS_STORE_LOCK_SERVER);
    for (uint32_t c = 0; c < store->shape.n_clients; c++)
        report->n_clients += atomic_load(&store->clients[c].lease) && kvs_liveness_is_held(fd, c);
    close(fd);
}

enum kvshm_status kvshm_store_list(void (*visit)(void *context, const char *name), void *context)
{
    if (!visit)
        return KVS_FAIL_NULL("visit");
    return kvs_name_list_files(KVS_STORE_PREFIX, visit, context);
}

enum kvshm_status kvshm_store_inspect(const char *name, const struct kvshm_store_report **report)
{
    struct kvs_store store;

    if (!report)
        return KVS_FAIL_NULL("report");
    *report = NULL;

    struct report *made = calloc(1, sizeof(*made));
    if (!made)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");

    enum kvshm_status status = kvs_store_read_name(name, &made->name);
    if (status || (status = kvs_store_open(&store, &made->name, KVS_STORE_READER))) {
        free(made);
        return status;
    }
    kvs_store_count(&store, &made->public);
    ask_kernel(&store, &made->public);
    made->public.name = made->name.text;
    made->public.memory_dir =
        copy_text(made->memory_dir, store.header->memory_dir, sizeof(made->memory_dir));
    made->public.disk_dir =
        copy_text(made->disk_dir, store.header->disk_dir, sizeof(made->disk_dir));
    made->public.warning = copy_text(made->warning, store.header->warning, sizeof(made->warning));
    kvs_store_close(&store);
    *report = &made->public;
    return KVSHM_OK;
}

void kvshm_store_report_free(const struct kvshm_store_report *report)
{
    free((void *)report);
}

enum kvshm_status kvshm_store_remove(const char *name)
{
    struct kvs_name checked;
    int fd;
    enum kvshm_status status = kvs_store_read_name(name, &checked);

    if (status)
        return status;
    if ((status = kvs_store_lock_name(&checked, false, &fd)))
        return KVS_FAIL(status, "cannot remove store \"%s\": %s", name, kvshm_last_error());
    kvs_store_unlink(&checked, fd);
    close(fd);
    return KVSHM_OK;
}
