/* SPDX-License-Identifier: Apache-2.0 */
/* The public calls that start, run and stop a server. */
#include "src/store/server/server.h"

#include <errno.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "shm/anchor.h"
#include "shm/histogram.h"
#include "src/base/error.h"
#include "src/base/opts.h"
#include "src/cache/eviction/policies.h"
#include "src/store/ownership.h"
#include "src/store/server/disk_io.h"
#include "src/store/server/failures.h"
#include "src/store/server/fetches.h"
#include "src/store/server/loop.h"
#include "src/store/server/releases.h"
#include "src/store/server/remote_io.h"
#include "src/store/server/writes.h"

#define KIB        UINT64_C(1024)
#define MIB        (KIB * KIB)
#define CLOSING_NS (10 * KVS_S)

/* A small tier has a record for each unit. A large one has `least`, or one for each `bytes_each`.
 */
static uint32_t count_records(uint64_t bytes, uint64_t least, uint64_t bytes_each)
{
    return 1 +
           (uint32_t)kvs_min64(bytes / KVS_STORE_UNIT_BYTES, kvs_max64(least, bytes / bytes_each));
}

static enum kvshm_status check_opts(const struct kvshm_store_server_opts *opts)
{
    const struct kvs_range ranges[] = {
        {"the memory's size in bytes", opts->memory_bytes, MIB, KVS_STORE_MAX_BYTES},
        {"the disk's size in bytes", opts->disk_bytes, opts->disk_dir ? MIB : 0,
         KVS_STORE_MAX_BYTES},
    };

    if (opts->disk_bytes && !opts->disk_dir)
        return KVS_FAIL(KVSHM_INVALID, "the disk has a size, but no folder");
    if (kvs_opts_flags(opts->flags, 0, "kvshm_store_server_opts"))
        return KVSHM_INVALID;
    return kvs_opts_ranges(ranges, KVS_COUNT(ranges));
}

/* Other processes find the folder through the header, so its path must hold anywhere. */
static enum kvshm_status resolve(const char *given, char path[KVS_STORE_PATH_BYTES])
{
    char *whole = realpath(given, NULL);

    if (!whole)
        return KVS_FAIL_OS(errno, "cannot use %s", given);

    int length = snprintf(path, KVS_STORE_PATH_BYTES, "%s", whole);
    free(whole);
    if (length >= (int)KVS_STORE_PATH_BYTES)
        return KVS_FAIL(KVSHM_INVALID, "the path of %.64s... has over %u bytes", given,
                        KVS_STORE_PATH_BYTES - 1);
    return KVSHM_OK;
}

static enum kvshm_status choose_shape(const struct kvshm_store_server_opts *opts, const char *dir,
                                      struct kvs_store_shape *shape)
{
    struct statfs mount;

    if (statfs(dir, &mount) != 0)
        return KVS_FAIL_OS(errno, "cannot use %s", dir);
    if (mount.f_type != TMPFS_MAGIC && (uint32_t)mount.f_type != HUGETLBFS_MAGIC)
        return KVS_FAIL(KVSHM_INVALID, "%s is on neither a tmpfs nor a hugetlbfs", dir);
    *shape = (struct kvs_store_shape){
        .memory = {(uint32_t)(opts->memory_bytes / KVS_STORE_UNIT_BYTES),
                   count_records(opts->memory_bytes, 1 << 20, 64 * KIB)},
        .n_clients = KVS_STORE_CLIENTS,
        .unit_bytes = KVS_STORE_UNIT_BYTES,
        .page_bytes = kvs_max64(2 * MIB, (uint64_t)mount.f_bsize),
    };
    if (opts->disk_dir)
        shape->disk =
            kvs_disk_shape(opts->disk_bytes, count_records(opts->disk_bytes, 1 << 21, 256 * KIB));
    return KVSHM_OK;
}

/* A disk that has objects is of use even if its files cannot have all their room. */
static enum kvshm_status load_disk(struct kvshm_store_server *server, const char *given_dir)
{
    struct kvs_store_header *header = server->store.header;
    uint64_t n_damaged;
    enum kvshm_status status = resolve(given_dir, header->disk_dir);

    if (status ||
        (status = kvs_disk_load(&server->disk, &server->store.disk, server->eviction, &n_damaged)))
        return status;
    if (n_damaged) {
        kvs_total_add(&header->disk.corrupt_objects, n_damaged);
        kvs_set_error("%" PRIu64 " entries of the disk's index were damaged, and were dropped",
                      n_damaged);
        kvs_failures_warn(server);
    }
    status = kvs_disk_reserve(&server->disk, given_dir);
    if (status != KVSHM_NO_MEMORY || !atomic_load(&server->store.disk.head->n_ready))
        return status;
    kvs_set_error("the disk tier %s", kvshm_last_error());
    kvs_failures_warn(server);
    return KVSHM_OK;
}

static enum kvshm_status start_threads(struct kvshm_store_server *server)
{
    static const struct kvs_job_runner *const runners[KVS_JOB_TYPES] = {
        [KVS_JOB_READ] = &kvs_disk_reader,   [KVS_JOB_WRITE] = &kvs_disk_writer,
        [KVS_JOB_FLUSH] = &kvs_disk_flusher, [KVS_JOB_PROBE] = &kvs_remote_prober,
        [KVS_JOB_GET] = &kvs_remote_getter,  [KVS_JOB_PUT] = &kvs_remote_putter,
    };
    enum kvshm_status status = KVSHM_OK;

    for (enum kvs_job_type type = 0; !status && type < KVS_JOB_TYPES; type++)
        if (type < KVS_JOB_PROBE ? server->has_disk : server->remote != NULL)
            status = kvs_jobs_start(&server->jobs, type, runners[type]);
    return status;
}

static enum kvshm_status start_tiers(struct kvshm_store_server *server, const char *disk_dir)
{
    struct kvs_store_header *header = server->store.header;

    atomic_store(&header->heartbeat_ns, 0);
    atomic_store(&header->server_pid, getpid());
    atomic_fetch_add(&header->server_starts, 1);
    atomic_store(&header->has_remote, server->remote != NULL);
    atomic_store(&header->remote_is_up, server->remote != NULL);
    header->warning[0] = '\0';
    kvs_jobs_init(&server->jobs, &header->wakeup, server);

    enum kvshm_status status =
        kvs_tier_open(&server->memory, &server->store.memory, server->eviction, true);
    if (!status && disk_dir)
        status = load_disk(server, disk_dir);
    if (!status)
        status = kvs_fetches_open(server);
    if (!status)
        status = kvs_releases_open(server);
    if (!status)
        status = start_threads(server);
    return status ? status : kvs_writes_open(server);
}

/* All that can be refused is checked before the shared memory is touched. */
static enum kvshm_status start(struct kvshm_store_server *server, const struct kvs_name *name,
                               const struct kvshm_store_server_opts *opts, bool *is_new)
{
    char memory_dir[KVS_STORE_PATH_BYTES];
    struct kvs_store_shape shape;
    enum kvshm_status status = check_opts(opts);

    if (!status)
        status = kvs_eviction_find(opts->eviction, &server->eviction);
    if (!status)
        status = resolve(opts->memory_dir ? opts->memory_dir : KVS_SHM_DIR, memory_dir);
    if (!status)
        status = choose_shape(opts, memory_dir, &shape);
    if (!status && opts->remote_url)
        status = kvs_remote_open(opts->remote_url, &server->remote);
    if (!status && (server->has_disk = opts->disk_dir))
        status = kvs_disk_open(&server->disk, opts->disk_dir);
    if (!status)
        status =
            kvs_store_take_over(&server->store, name, memory_dir, &shape, &server->lock, is_new);
    return status ? status : start_tiers(server, opts->disk_dir);
}

static void destroy(struct kvshm_store_server *server)
{
    if (server->has_disk)
        kvs_disk_close(&server->disk);
    kvs_remote_close(server->remote);
    kvs_writes_close(server);
    kvs_releases_close(server);
    kvs_fetches_close(server);
    kvs_tier_close(&server->memory);
    kvs_store_close(&server->store);
    kvs_anchor_release(server->lock);
    free(server);
}

enum kvshm_status kvshm_store_server_create(const struct kvshm_store_server_opts *opts,
                                            struct kvshm_store_server **server)
{
    struct kvshm_store_server_opts own;
    struct kvs_name name;
    bool is_new = false;

    if (!server)
        return KVS_FAIL_NULL("server");
    *server = NULL;
    if (kvs_opts_copy(&own, sizeof(own), opts, "kvshm_store_server_opts") ||
        kvs_store_read_name(own.name, &name))
        return KVS_FAIL(KVSHM_INVALID, "cannot serve a store: %s", kvshm_last_error());

    struct kvshm_store_server *made = calloc(1, sizeof(*made));
    if (!made)
        return KVS_FAIL(KVSHM_NO_MEMORY, "cannot serve store \"%s\": out of memory", name.text);
    made->failures = (struct kvs_failures){.warn = own.warn, .context = own.context};

    enum kvshm_status status = start(made, &name, &own, &is_new);
    if (!status) {
        atomic_store(&made->store.header->heartbeat_ns, kvs_now_ns());
        *server = made;
        return KVSHM_OK;
    }

    struct kvs_error_text why;
    kvs_save_error(&why);
    if (made->jobs.wakeup)
        kvs_jobs_stop(&made->jobs);
    is_new &= made->store.header != NULL;
    destroy(made);
    if (is_new)
        kvshm_store_remove(name.text);
    return KVS_FAIL(status, "cannot serve store \"%s\": %s", name.text, why.text);
}

enum kvshm_status kvshm_store_server_run(struct kvshm_store_server *server, uint32_t timeout_ms)
{
    if (!server)
        return KVS_FAIL_NULL("server");

    struct kvs_store_header *header = server->store.header;
    for (uint64_t deadline_ns = kvs_deadline_ns(timeout_ms);;
         kvs_server_sleep(server, deadline_ns)) {
        uint64_t now_ns = kvs_now_ns();

        if (now_ns >= server->next_sweep_ns && kvs_store_is_removed(&server->store))
            return KVS_FAIL(KVSHM_STALE, "the shared memory of store \"%s\" has been removed",
                            server->store.name.text);
        /* Every leader reads this line in every step, so it is not written more than need be. */
        if (now_ns >
            atomic_load_explicit(&header->heartbeat_ns, memory_order_relaxed) + 20 * KVS_MS)
            atomic_store_explicit(&header->heartbeat_ns, now_ns, memory_order_relaxed);
        kvs_server_work(server, now_ns);
        if (now_ns >= deadline_ns)
            return KVSHM_OK;
    }
}

static void finish_jobs(struct kvshm_store_server *server, uint64_t deadline_ns)
{
    for (uint64_t now_ns; (now_ns = kvs_now_ns()) < deadline_ns;) {
        kvs_server_work(server, now_ns);
        if (!server->jobs.n_open && !kvs_writes_backlog(server))
            break;
        kvs_server_sleep(server, deadline_ns);
    }
}

void kvshm_store_server_close(struct kvshm_store_server *server)
{
    if (!server)
        return;

    uint64_t deadline_ns = kvs_now_ns() + CLOSING_NS;
    atomic_store(&server->store.header->heartbeat_ns, 0);
    server->next_sweep_ns = UINT64_MAX;
    finish_jobs(server, deadline_ns - KVS_S);
    /* The last flush is a thread's too, since a write can raise SIGXFSZ and threads block it. */
    server->writes.next_flush_ns = 0;
    finish_jobs(server, deadline_ns);
    kvs_jobs_stop(&server->jobs);
    kvs_server_work(server, kvs_now_ns()); /* takes back the jobs that are left */
    destroy(server);
}
