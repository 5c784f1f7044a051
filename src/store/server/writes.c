/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The disk follows the memory's uses in their order: it writes an object that it lacks, and counts
 * a use of one that it has. So its policy sees the traffic that a larger memory would.
 */
#include "src/store/server/writes.h"

#include <stdlib.h>

#include "shm/histogram.h"
#include "src/base/error.h"
#include "src/store/server/releases.h"

#define MAX_USES          (1U << 20)
#define MAX_WRITING_BYTES (UINT64_C(64) << 20)
#define MAX_JOBS_FOR_PUTS (1U << 17) /* which leaves the other half to fetches */

/* In the ring of uses: this is the one that has set KVS_COPY_TO_DISK. No record has this bit. */
#define ASKS_WRITE (UINT64_C(1) << 31)
/* And this one is a receipt of the disk, for an object that was not in memory. */
#define IS_OF_DISK (UINT64_C(1) << 30)

static void change_copies(struct kvshm_store_server *server, uint64_t receipt, unsigned set,
                          unsigned clear)
{
    _Atomic uint16_t *copies = &server->store.memory.records[(uint32_t)receipt].copies;

    if (kvs_store_index_holds(&server->store.memory, receipt))
        atomic_store(copies, (uint16_t)((atomic_load(copies) | set) & ~clear));
}

/* A record as it is, or as it will be once it is committed. */
static struct kvs_found when_ready(const struct kvs_record *record, uint32_t id)
{
    uint32_t version = kvs_round_down(atomic_load(&record->version), KVS_OBJECT_STATES);

    return (struct kvs_found){id, version + KVS_OBJECT_READY, record->first_unit,
                              record->name.bytes};
}

static void note_for_disk(struct kvshm_store_server *server, struct kvs_record *record, uint32_t id)
{
    struct kvs_writes *writes = &server->writes;
    bool asks = !(record->copies & KVS_COPY_TO_DISK) &&
                !kvs_store_index_find(&server->store.disk, &record->name.key).record;

    if (kvs_writes_backlog(server) == MAX_USES) {
        kvs_total_add(&server->store.header->disk.dropped_writes, asks);
        return;
    }
    if (asks)
        record->copies |= KVS_COPY_TO_DISK;
    writes->uses[writes->n_added++ % MAX_USES] =
        kvs_found_receipt(when_ready(record, id)) | (asks ? ASKS_WRITE : 0);
}

static void note_for_remote(struct kvshm_store_server *server, struct kvs_record *record,
                            uint32_t id)
{
    if (record->copies & (KVS_COPY_TO_REMOTE | KVS_COPY_ON_REMOTE))
        return;

    struct kvs_job *job =
        kvs_store_remote_is_up(&server->store) && server->jobs.n_open < MAX_JOBS_FOR_PUTS
            ? kvs_job_new(&server->jobs, &record->name)
            : NULL;
    if (!job) {
        kvs_total_add(&server->store.header->remote.dropped_writes,
                      kvs_tier_state(&server->memory, id) == KVS_OBJECT_RESERVED);
        return;
    }
    record->copies |= KVS_COPY_TO_REMOTE;
    job->in_memory = when_ready(record, id);
    kvs_jobs_submit(&server->jobs, job, KVS_JOB_PUT);
}

void kvs_writes_note_use(struct kvshm_store_server *server, uint32_t record)
{
    if (server->has_disk)
        note_for_disk(server, &server->store.memory.records[record], record);
    if (server->remote)
        note_for_remote(server, &server->store.memory.records[record], record);
}

void kvs_writes_note_miss(struct kvshm_store_server *server, uint64_t key_word)
{
    struct kvs_writes *writes = &server->writes;
    uint32_t id = server->has_disk ? kvs_tier_find_word(&server->disk.tier, key_word) : 0;

    if (id && kvs_writes_backlog(server) < MAX_USES)
        writes->uses[writes->n_added++ % MAX_USES] =
            kvs_found_receipt(when_ready(&server->store.disk.records[id], id)) | IS_OF_DISK;
}

void kvs_writes_forget_remote(struct kvshm_store_server *server)
{
    const struct kvs_store_index *memory = &server->store.memory;

    for (uint32_t id = 1, end = kvs_store_index_end(memory); id < end; id++) {
        _Atomic uint16_t *copies = &memory->records[id].copies;

        atomic_store_explicit(copies, (uint16_t)(*copies & ~KVS_COPY_ON_REMOTE),
                              memory_order_relaxed);
    }
}

enum kvshm_status kvs_writes_open(struct kvshm_store_server *server)
{
    const struct kvs_store_index *memory = &server->store.memory;

    if (server->has_disk && !(server->writes.uses = calloc(MAX_USES, sizeof(uint64_t))))
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");

    /* Queue again what an earlier server had queued. It may have had another remote. */
    kvs_writes_forget_remote(server);
    for (uint32_t id = 1, end = kvs_store_index_end(memory); id < end; id++) {
        if (!memory->records[id].copies)
            continue;
        memory->records[id].copies = 0;
        if (kvs_tier_state(&server->memory, id) == KVS_OBJECT_READY)
            kvs_writes_note_use(server, id);
    }
    return KVSHM_OK;
}

void kvs_writes_close(struct kvshm_store_server *server)
{
    free(server->writes.uses);
}

static void drop_write(struct kvshm_store_server *server, uint64_t receipt)
{
    change_copies(server, receipt, 0, KVS_COPY_TO_DISK);
    kvs_total_add(&server->store.header->disk.dropped_writes, 1);
}

static void start_write(struct kvshm_store_server *server, uint64_t receipt)
{
    const struct kvs_record *record = &server->store.memory.records[(uint32_t)receipt];
    struct kvs_job *job = kvs_job_new(&server->jobs, &record->name);

    if (job)
        job->on_disk = kvs_tier_reserve(&server->disk.tier, &job->name, KVS_OWNER_SERVER, NULL);
    if (!job || !job->on_disk.record) {
        if (job)
            kvs_job_free(&server->jobs, job);
        drop_write(server, receipt);
        return;
    }
    job->in_memory = when_ready(record, (uint32_t)receipt);
    server->writes.writing_bytes += kvs_store_span(&server->store, job->name.bytes);
    /* An evicted object's entry goes before its bytes do, so a killed server leaves no damage. */
    if (kvs_disk_has_stale_entries(&server->disk))
        kvs_job_list_add(&server->writes.unflushed, job);
    else
        kvs_jobs_submit(&server->jobs, job, KVS_JOB_WRITE);
}

static void follow_use(struct kvshm_store_server *server, uint64_t receipt, bool asks_write)
{
    if (!kvs_store_index_holds(&server->store.memory, receipt)) {
        kvs_total_add(&server->store.header->disk.dropped_writes, asks_write);
        return;
    }

    const struct kvs_found on_disk = kvs_store_index_find(
        &server->store.disk, &server->store.memory.records[(uint32_t)receipt].name.key);
    if (on_disk.record)
        kvs_tier_touch(&server->disk.tier, on_disk.record);
    if (asks_write && on_disk.record)
        change_copies(server, receipt, 0, KVS_COPY_TO_DISK);
    else if (asks_write)
        start_write(server, receipt);
}

/* The object may still be only reserved on the disk. */
static void follow_miss(struct kvshm_store_server *server, uint64_t receipt)
{
    uint32_t id = (uint32_t)receipt;

    if (kvs_tier_state(&server->disk.tier, id) != KVS_OBJECT_FREE &&
        kvs_found_receipt(when_ready(&server->store.disk.records[id], id)) == receipt)
        kvs_tier_touch(&server->disk.tier, id);
}

/* New objects are flushed at once, and mere uses and evictions once a second. */
static void start_flush(struct kvshm_store_server *server, uint64_t now_ns)
{
    struct kvs_writes *writes = &server->writes;

    if (writes->is_flushing ||
        (!writes->unflushed.first && (!server->disk.n_dirty || now_ns < writes->next_flush_ns)))
        return;

    struct kvs_job *job = kvs_job_new(&server->jobs, &(struct kvs_object_name){0});
    if (job && !(job->flush = kvs_disk_begin_flush(&server->disk))) {
        kvs_job_free(&server->jobs, job);
    } else if (job) {
        writes->flushing = writes->unflushed;
        writes->unflushed = (struct kvs_job_list){0};
        writes->is_flushing = true;
        writes->next_flush_ns = now_ns + KVS_S;
        kvs_jobs_submit(&server->jobs, job, KVS_JOB_FLUSH);
    }
}

void kvs_writes_submit(struct kvshm_store_server *server, uint64_t now_ns)
{
    struct kvs_writes *writes = &server->writes;
    uint64_t most_bytes = kvs_min64(MAX_WRITING_BYTES, (uint64_t)server->store.shape.disk.n_units *
                                                           KVS_STORE_UNIT_BYTES / 4);

    if (!server->has_disk)
        return;
    while (kvs_writes_backlog(server) && writes->writing_bytes < most_bytes) {
        uint64_t use = writes->uses[writes->n_taken++ % MAX_USES];

        if (use & IS_OF_DISK)
            follow_miss(server, use & ~IS_OF_DISK);
        else
            follow_use(server, use & ~ASKS_WRITE, use & ASKS_WRITE);
        kvs_releases_pass_on(server);
    }
    kvs_releases_pass_on(server);
    start_flush(server, now_ns);
}

/* An object is ready on the disk only once both its bytes and its entry have been written. */
static void end_write(struct kvshm_store_server *server, struct kvs_job *job, bool is_whole)
{
    uint64_t receipt = kvs_found_receipt(job->in_memory);

    if (is_whole) {
        kvs_tier_commit(&server->disk.tier, job->on_disk.record);
        change_copies(server, receipt, 0, KVS_COPY_TO_DISK);
        kvs_total_add(&server->store.header->disk.writes, 1);
    } else {
        kvs_tier_drop(&server->disk.tier, job->on_disk.record);
        drop_write(server, receipt);
    }
    server->writes.writing_bytes -= kvs_store_span(&server->store, job->name.bytes);
    kvs_job_free(&server->jobs, job);
}

static void finish_write(struct kvshm_store_server *server, struct kvs_job *job)
{
    if (job->outcome != KVS_JOB_DONE ||
        !kvs_store_index_holds(&server->store.memory, kvs_found_receipt(job->in_memory))) {
        end_write(server, job, false);
        return;
    }
    kvs_disk_note_written(&server->disk, job->on_disk.record, job->checksum);
    kvs_job_list_add(&server->writes.unflushed, job);
}

static void finish_flush(struct kvshm_store_server *server, struct kvs_job *job)
{
    for (struct kvs_job *write; (write = kvs_job_list_take(&server->writes.flushing));) {
        if (job->outcome == KVS_JOB_DONE && !server->disk.is_written[write->on_disk.record])
            kvs_jobs_submit(&server->jobs, write, KVS_JOB_WRITE);
        else
            end_write(server, write, job->outcome == KVS_JOB_DONE);
    }
    kvs_disk_end_flush(&server->disk, job->flush, job->outcome != KVS_JOB_DONE);
    server->writes.is_flushing = false;
    kvs_job_free(&server->jobs, job);
}

static void finish_put(struct kvshm_store_server *server, struct kvs_job *job)
{
    struct kvs_tier_totals *totals = &server->store.header->remote;
    bool is_there = job->outcome == KVS_JOB_DONE;

    change_copies(server, kvs_found_receipt(job->in_memory), is_there ? KVS_COPY_ON_REMOTE : 0,
                  KVS_COPY_TO_REMOTE);
    kvs_total_add(is_there ? &totals->writes : &totals->dropped_writes, 1);
    kvs_job_free(&server->jobs, job);
}

void kvs_writes_finish(struct kvshm_store_server *server, struct kvs_job *job)
{
    if (job->type == KVS_JOB_WRITE)
        finish_write(server, job);
    else if (job->type == KVS_JOB_FLUSH)
        finish_flush(server, job);
    else
        finish_put(server, job);
}
