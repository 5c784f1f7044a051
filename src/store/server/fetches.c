/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/server/fetches.h"

#include <stdlib.h>

#include "shm/histogram.h"
#include "src/base/error.h"
#include "src/store/server/failures.h"
#include "src/store/server/writes.h"

enum kvshm_status kvs_fetches_open(struct kvshm_store_server *server)
{
    server->fetch_of = calloc(server->store.shape.memory.n_records, sizeof(struct kvs_job *));
    if (!server->fetch_of)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    for (uint32_t c = 0; c < KVS_STORE_CLIENTS; c++) /* an earlier server's are over */
        for (uint32_t tag = 0; tag < KVS_STORE_FETCH_TAGS; tag++)
            atomic_store(&server->store.clients[c].fetching[tag], 0);
    return KVSHM_OK;
}

void kvs_fetches_close(struct kvshm_store_server *server)
{
    free(server->fetch_of);
}

static void end(struct kvshm_store_server *server, struct kvs_job *job)
{
    while (job) {
        struct kvs_job *next = job->followers;

        /* A client that sees its count fall must find the object ready. */
        if (atomic_fetch_sub_explicit(job->counter, 1, memory_order_release) == 1)
            server->has_news |= UINT64_C(1) << job->client;
        kvs_job_free(&server->jobs, job);
        job = next;
    }
}

/* If the object has been reserved in memory meanwhile, follow that fetch, or end. */
static bool is_needless(struct kvshm_store_server *server, struct kvs_job *job)
{
    uint32_t id = kvs_store_index_find(&server->store.memory, &job->name.key).record;
    struct kvs_job *first = server->fetch_of[id];

    if (first) {
        struct kvs_job *last = job;

        while (last->followers)
            last = last->followers;
        last->followers = first->followers;
        first->followers = job;
    } else if (id) {
        end(server, job);
    }
    return id;
}

static void reserve_and_submit(struct kvshm_store_server *server, struct kvs_job *job,
                               enum kvs_job_type type)
{
    job->in_memory = kvs_tier_reserve(&server->memory, &job->name, KVS_OWNER_SERVER, NULL);
    if (!job->in_memory.record) {
        end(server, job);
        return;
    }
    server->fetch_of[job->in_memory.record] = job;
    kvs_jobs_submit(&server->jobs, job, type);
}

static void ask_remote(struct kvshm_store_server *server, struct kvs_job *job)
{
    if (kvs_store_remote_is_up(&server->store))
        kvs_jobs_submit(&server->jobs, job, KVS_JOB_PROBE);
    else
        end(server, job);
}

void kvs_fetches_start(struct kvshm_store_server *server, const struct kvs_object_name *name,
                       uint32_t client, uint32_t tag)
{
    struct kvs_job *job = kvs_job_new(&server->jobs, name);

    if (!job)
        return;
    job->client = client;
    job->counter = &server->store.clients[client].fetching[tag];
    atomic_fetch_add_explicit(job->counter, 1, memory_order_relaxed);
    if (is_needless(server, job))
        return;
    job->on_disk = kvs_store_index_hit(&server->store.disk, &name->key, name->bytes);
    if (!job->on_disk.record) {
        ask_remote(server, job);
        return;
    }
    job->checksum = server->disk.checksums[job->on_disk.record];
    kvs_tier_touch(&server->disk.tier, job->on_disk.record);
    reserve_and_submit(server, job, KVS_JOB_READ);
}

static void count_corrupt(struct kvshm_store_server *server, const struct kvs_job *job)
{
    struct kvs_store_header *header = server->store.header;
    bool is_disk = job->type == KVS_JOB_READ;

    kvs_total_add(is_disk ? &header->disk.corrupt_objects : &header->remote.corrupt_objects, 1);
    kvs_set_error("an object %s failed its checksum, and was dropped",
                  is_disk ? "on the disk" : "from the remote");
    kvs_failures_warn(server);
}

/* A read also fails if its object was evicted from the disk meanwhile. That is no damage. */
static void fail_read(struct kvshm_store_server *server, struct kvs_job *job)
{
    if (job->outcome != KVS_JOB_MISSED &&
        kvs_store_index_holds(&server->store.disk, kvs_found_receipt(job->on_disk))) {
        kvs_tier_drop(&server->disk.tier, job->on_disk.record);
        if (job->outcome == KVS_JOB_CORRUPT)
            count_corrupt(server, job);
    }
    ask_remote(server, job);
}

static void finish_read_or_get(struct kvshm_store_server *server, struct kvs_job *job)
{
    struct kvs_store_header *header = server->store.header;
    uint32_t id = job->in_memory.record;
    bool is_disk = job->type == KVS_JOB_READ;

    server->fetch_of[id] = NULL;
    if (job->outcome == KVS_JOB_DONE) {
        server->store.memory.records[id].copies = is_disk ? 0 : KVS_COPY_ON_REMOTE;
        kvs_tier_commit(&server->memory, id);
        kvs_writes_note_use(server, id);
        kvs_total_add(is_disk ? &header->disk.reads : &header->remote.reads, 1);
        end(server, job);
        return;
    }
    kvs_tier_drop(&server->memory, id);
    if (is_disk) {
        fail_read(server, job);
        return;
    }
    if (job->outcome == KVS_JOB_CORRUPT)
        count_corrupt(server, job);
    end(server, job);
}

void kvs_fetches_continue(struct kvshm_store_server *server, struct kvs_job *job)
{
    if (job->type != KVS_JOB_PROBE)
        finish_read_or_get(server, job);
    else if (job->outcome != KVS_JOB_DONE)
        end(server, job);
    else if (!is_needless(server, job))
        reserve_and_submit(server, job, KVS_JOB_GET);
}
