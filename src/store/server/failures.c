/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/server/failures.h"

#include <stdio.h>

#include "shm/histogram.h"
#include "src/base/error.h"
#include "src/store/server/writes.h"

static void tell(const struct kvshm_store_server *server, const char *text)
{
    if (server->failures.warn)
        server->failures.warn(server->failures.context, text);
}

void kvs_failures_warn(struct kvshm_store_server *server)
{
    uint64_t now_ns = kvs_now_ns();

    snprintf(server->store.header->warning, KVS_STORE_TEXT_BYTES, "%s", kvshm_last_error());
    if (now_ns < server->failures.quiet_until_ns)
        return;
    server->failures.quiet_until_ns = now_ns + 10 * KVS_S;
    tell(server, kvshm_last_error());
}

static void set_remote_up(struct kvshm_store_server *server, bool is_up)
{
    atomic_store(&server->store.header->remote_is_up, is_up);
    if (is_up && server->failures.has_lost_remote) {
        server->store.header->warning[0] = '\0';
        tell(server, "the remote answers again");
    } else if (!is_up && !server->failures.has_lost_remote) {
        server->failures.quiet_until_ns = 0;
        kvs_writes_forget_remote(server);
    }
    server->failures.has_lost_remote = !is_up;
}

bool kvs_failures_note_job(struct kvshm_store_server *server, struct kvs_job *job)
{
    struct kvs_store_header *header = server->store.header;
    struct kvs_tier_totals *totals = job->type >= KVS_JOB_PROBE ? &header->remote : &header->disk;
    bool is_own_probe = job->type == KVS_JOB_PROBE && !job->counter;

    if (job->outcome == KVS_JOB_FAILED || is_own_probe)
        set_remote_up(server, job->outcome != KVS_JOB_FAILED);
    kvs_total_add(&totals->errors, job->outcome >= KVS_JOB_REFUSED && !is_own_probe);
    if (job->why) {
        kvs_set_error("%s", job->why);
        kvs_failures_warn(server);
    }
    if (is_own_probe) {
        server->failures.next_probe_ns = kvs_now_ns() + KVS_S;
        kvs_job_free(&server->jobs, job);
    }
    return is_own_probe;
}

void kvs_failures_probe_remote(struct kvshm_store_server *server, uint64_t now_ns)
{
    if (!server->remote || now_ns < server->failures.next_probe_ns)
        return;

    /* A new key each time, so that one dead node of a cluster is not always the one that is asked.
     */
    struct kvs_object_name name = {.bytes = 1};
    memcpy(name.key.bytes, &now_ns, sizeof(now_ns));

    struct kvs_job *job = kvs_job_new(&server->jobs, &name);
    if (job) {
        server->failures.next_probe_ns = UINT64_MAX;
        kvs_jobs_submit(&server->jobs, job, KVS_JOB_PROBE);
    }
}
