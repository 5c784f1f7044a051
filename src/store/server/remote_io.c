/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/server/remote_io.h"

#include <stdlib.h>

#include "src/store/server/server.h"

/* The jobs of a batch that are still worth asking the remote about. */
struct request {
    struct kvs_job *jobs[KVS_MAX_BATCH_JOBS];
    struct kvs_remote_item items[KVS_MAX_BATCH_JOBS];
    uint32_t n;
};

static void add(struct request *request, struct kvs_job *job, void *data)
{
    request->jobs[request->n] = job;
    request->items[request->n++] = (struct kvs_remote_item){
        .key = job->name.key.bytes, .data = data, .bytes = job->name.bytes};
}

static void ask(const struct kvshm_store_server *server, void **link, struct request *request,
                void (*call)(struct kvs_remote_link *, struct kvs_remote_item *, uint32_t))
{
    static const enum kvs_job_outcome outcomes[] = {
        [KVS_REMOTE_DONE] = KVS_JOB_DONE,       [KVS_REMOTE_ABSENT] = KVS_JOB_MISSED,
        [KVS_REMOTE_CORRUPT] = KVS_JOB_CORRUPT, [KVS_REMOTE_REFUSED] = KVS_JOB_REFUSED,
        [KVS_REMOTE_FAILED] = KVS_JOB_FAILED,
    };
    struct kvs_job *last_failed = NULL;
    bool has_answered = false;

    if (!request->n || (!*link && !(*link = kvs_remote_link_open(server->remote))))
        return;
    call(*link, request->items, request->n);
    for (uint32_t i = 0; i < request->n; i++)
        has_answered |= request->items[i].outcome != KVS_REMOTE_FAILED;
    for (uint32_t i = 0; i < request->n; i++) {
        struct kvs_job *job = request->jobs[i];

        job->outcome = outcomes[request->items[i].outcome];
        if (job->outcome == KVS_JOB_FAILED && has_answered) /* only one node of a cluster is down */
            job->outcome = KVS_JOB_REFUSED;
        if (job->outcome >= KVS_JOB_REFUSED)
            last_failed = job;
    }
    if (last_failed)
        last_failed->why = strdup(kvshm_last_error());
}

/* Once the remote is down, the queued jobs miss at once. Only the server's own probe goes out. */
static void probe(const void *context, void **link, struct kvs_job **jobs, uint32_t n_jobs)
{
    const struct kvshm_store_server *server = context;
    struct request request = {.n = 0};

    for (uint32_t i = 0; i < n_jobs; i++)
        if (!jobs[i]->counter || kvs_store_remote_is_up(&server->store))
            add(&request, jobs[i], NULL);
    ask(server, link, &request, kvs_remote_probe);
}

static void get(const void *context, void **link, struct kvs_job **jobs, uint32_t n_jobs)
{
    const struct kvshm_store_server *server = context;
    struct request request = {.n = 0};

    for (uint32_t i = 0; i < n_jobs && kvs_store_remote_is_up(&server->store); i++)
        add(&request, jobs[i], kvs_server_bytes(server, jobs[i]->in_memory));
    ask(server, link, &request, kvs_remote_get);
}

/* What is sent cannot be taken back, so each object is first copied, and seen to be still itself.
 */
static void put(const void *context, void **link, struct kvs_job **jobs, uint32_t n_jobs)
{
    const struct kvshm_store_server *server = context;
    struct request request = {.n = 0};

    for (uint32_t i = 0; i < n_jobs && kvs_store_remote_is_up(&server->store); i++) {
        void *copy = malloc(jobs[i]->name.bytes);

        if (copy)
            memcpy(copy, kvs_server_bytes(server, jobs[i]->in_memory), jobs[i]->name.bytes);
        if (copy &&
            kvs_store_index_holds(&server->store.memory, kvs_found_receipt(jobs[i]->in_memory)))
            add(&request, jobs[i], copy);
        else
            free(copy);
    }
    ask(server, link, &request, kvs_remote_put);
    for (uint32_t i = 0; i < request.n; i++)
        free(request.items[i].data);
}

static void close_link(void *link)
{
    kvs_remote_link_close(link);
}

const struct kvs_job_runner kvs_remote_prober = {2, UINT64_MAX, NULL, probe, close_link};
const struct kvs_job_runner kvs_remote_getter = {4, 4 << 20, NULL, get, close_link};
const struct kvs_job_runner kvs_remote_putter = {2, 4 << 20, NULL, put, close_link};
