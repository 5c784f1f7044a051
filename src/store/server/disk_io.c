/* SPDX-License-Identifier: Apache-2.0 */
/* Objects that are neighbours on the disk move in one call, straight from or to the shared memory.
 */
#include "src/store/server/disk_io.h"

#include <errno.h>
#include <sys/uio.h>

#include "src/base/error.h"
#include "src/store/checksum.h"
#include "src/store/server/server.h"

static uint32_t end_unit(const struct kvs_job *job)
{
    return job->on_disk.first_unit + kvs_ceil_div(job->name.bytes, KVS_STORE_UNIT_BYTES);
}

/*
 * A run may descend, since a prefix is evicted from its end. It cannot turn round, because no two
 * jobs of a queue have the same units while both objects are there.
 */
static bool is_neighbour(const struct kvs_job *last, const struct kvs_job *job)
{
    return end_unit(last) == job->on_disk.first_unit || end_unit(job) == last->on_disk.first_unit;
}

static void refuse(struct kvs_job **jobs, uint32_t n_jobs, int error, const char *what)
{
    kvs_set_os_error(error, "cannot %s", what);
    for (uint32_t i = 0; i < n_jobs; i++)
        jobs[i]->outcome = KVS_JOB_REFUSED;
    jobs[n_jobs - 1]->why = strdup(kvshm_last_error());
}

/* Read or write a run. Returns 0 or an errno value, which is zero for a read past the file's end.
 */
static int move_run(const struct kvshm_store_server *server, struct kvs_job **jobs, uint32_t n_jobs,
                    bool writes)
{
    struct iovec parts[KVS_MAX_BATCH_JOBS];
    bool descends = jobs[0]->on_disk.first_unit > jobs[n_jobs - 1]->on_disk.first_unit;
    const struct kvs_job *lowest = jobs[descends ? n_jobs - 1 : 0];
    size_t bytes = 0;

    for (uint32_t i = 0; i < n_jobs; i++) {
        const struct kvs_job *job = jobs[descends ? n_jobs - 1 - i : i];

        parts[i] = (struct iovec){kvs_server_bytes(server, job->in_memory),
                                  kvs_store_span(&server->store, job->name.bytes)};
        bytes += parts[i].iov_len;
    }

    ssize_t moved = (writes ? pwritev : preadv)(
        server->disk.data_fd, parts, (int)n_jobs,
        (off_t)kvs_store_index_offset(&server->store.disk, lowest->on_disk));
    if (moved < 0)
        return errno;
    return writes && (size_t)moved < bytes ? ENOSPC : 0;
}

static uint64_t checksum_of(const struct kvshm_store_server *server, const struct kvs_job *job)
{
    return kvs_object_checksum(job->name.key.bytes, kvs_server_bytes(server, job->in_memory),
                               job->name.bytes);
}

/* What a short read has left unfilled fails its checksum, like any other damage. */
static void read_objects(const void *context, void **state, struct kvs_job **jobs, uint32_t n_jobs)
{
    int error = move_run(context, jobs, n_jobs, false);

    (void)state;
    if (error)
        refuse(jobs, n_jobs, error, "read from the disk");
    for (uint32_t i = 0; !error && i < n_jobs; i++)
        jobs[i]->outcome =
            checksum_of(context, jobs[i]) == jobs[i]->checksum ? KVS_JOB_DONE : KVS_JOB_CORRUPT;
}

/* An object can be evicted from memory meanwhile. The main thread finds that by its version. */
static void write_objects(const void *context, void **state, struct kvs_job **jobs, uint32_t n_jobs)
{
    int error = move_run(context, jobs, n_jobs, true);

    (void)state;
    if (error)
        refuse(jobs, n_jobs, error, "write to the disk");
    for (uint32_t i = 0; !error && i < n_jobs; i++) {
        jobs[i]->checksum = checksum_of(context, jobs[i]);
        jobs[i]->outcome = KVS_JOB_DONE;
    }
}

static void flush_index(const void *context, void **state, struct kvs_job **jobs, uint32_t n_jobs)
{
    const struct kvshm_store_server *server = context;
    int error = kvs_disk_write_flush(&server->disk, jobs[0]->flush);

    (void)state;
    jobs[0]->outcome = KVS_JOB_DONE;
    if (error)
        refuse(jobs, n_jobs, error, "write the disk's index");
}

const struct kvs_job_runner kvs_disk_reader = {16, 1 << 20, is_neighbour, read_objects, NULL};
const struct kvs_job_runner kvs_disk_writer = {4, 4 << 20, is_neighbour, write_objects, NULL};
const struct kvs_job_runner kvs_disk_flusher = {1, 0, NULL, flush_index, NULL};
