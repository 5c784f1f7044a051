/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/server/loop.h"

#include <stdio.h>

#include "src/base/error.h"
#include "src/store/commands.h"
#include "src/store/index/tier_audit.h"
#include "src/store/server/failures.h"
#include "src/store/server/fetches.h"
#include "src/store/server/leases.h"
#include "src/store/server/releases.h"
#include "src/store/server/writes.h"

#define SWEEP_PERIOD_NS (100 * KVS_MS)

/*
 * For this long after a command, the server looks at the rings at that period. So a busy leader has
 * nobody to wake, and its steps make no system call.
 */
#define POLL_SPAN_NS   (250 * KVS_MS)
#define POLL_PERIOD_NS KVS_MS

static void on_used(void *context, uint32_t record)
{
    kvs_writes_note_use(context, record);
}

static void on_missed(void *context, uint64_t key_word)
{
    kvs_writes_note_miss(context, key_word);
}

static void on_released(void *server, uint64_t key_word, uint32_t flags)
{
    kvs_releases_add(server, key_word, flags);
}

static void on_fetch(void *context, const struct kvs_object_name *name, uint32_t client,
                     uint32_t tag)
{
    kvs_fetches_start(context, name, client, tag);
}

static enum kvshm_status on_audit(void *context)
{
    struct kvshm_store_server *server = context;
    const char *tier = kvs_tier_audit(&server->memory)      ? "memory"
                       : kvs_tier_audit(&server->disk.tier) ? "disk"
                                                            : NULL;

    if (!tier)
        return KVSHM_OK;
    kvs_set_error("in the index of its %s, %s", tier, kvshm_last_error());
    kvs_failures_warn(server);
    return KVSHM_CORRUPT;
}

static void execute_commands(struct kvshm_store_server *server, uint64_t now_ns)
{
    const struct kvs_command_hooks hooks = {on_used,  on_missed, on_released,
                                            on_fetch, on_audit,  server};

    for (uint32_t c = 0; c < KVS_STORE_CLIENTS; c++) {
        if (!kvs_commands_are_waiting(&server->store.clients[c]))
            continue;
        kvs_commands_execute(&server->store, &server->memory, c, &hooks);
        server->has_news |= UINT64_C(1) << c;
        server->worked_ns = now_ns;
    }
}

/* A job that is taken back can lead to another, so this goes on until none comes back. */
static void exchange_jobs(struct kvshm_store_server *server, uint64_t now_ns)
{
    for (bool has_taken = true; has_taken;) {
        kvs_writes_submit(server, now_ns);

        struct kvs_job_list done = kvs_jobs_exchange(&server->jobs);
        has_taken = done.first;
        for (struct kvs_job *job; (job = kvs_job_list_take(&done));) {
            if (kvs_failures_note_job(server, job))
                continue;
            if (job->counter) {
                kvs_fetches_continue(server, job);
            } else {
                kvs_writes_finish(server, job);
                server->has_news = UINT64_MAX; /* any client may be waiting for it */
            }
        }
        if (has_taken && !server->jobs.is_stopping && kvs_now_ns() > now_ns + POLL_PERIOD_NS) {
            atomic_store(&server->jobs.has_done, true); /* the clients come first */
            return;
        }
    }
}

static void wake_clients(struct kvshm_store_server *server)
{
    for (; server->has_news; server->has_news &= server->has_news - 1)
        kvs_wakeup_signal(&server->store.clients[__builtin_ctzll(server->has_news)].wakeup);
}

void kvs_server_work(struct kvshm_store_server *server, uint64_t now_ns)
{
    struct kvs_store_header *header = server->store.header;

    execute_commands(server, now_ns);
    wake_clients(server);
    if (now_ns >= server->next_sweep_ns) {
        server->next_sweep_ns = now_ns + SWEEP_PERIOD_NS;
        kvs_leases_sweep(server, now_ns);
        kvs_failures_probe_remote(server, now_ns);
    }
    exchange_jobs(server, now_ns);
    atomic_store_explicit(&header->queued_objects,
                          server->jobs.n_open + kvs_writes_backlog(server) -
                              (server->failures.next_probe_ns == UINT64_MAX),
                          memory_order_relaxed);
    wake_clients(server);
}

static bool has_work(void *context)
{
    const struct kvshm_store_server *server = context;

    for (uint32_t c = 0; c < KVS_STORE_CLIENTS; c++)
        if (kvs_commands_are_waiting(&server->store.clients[c]))
            return true;
    return atomic_load(&server->jobs.has_done);
}

static enum kvshm_status end_sleep(void *context, bool was_suspended)
{
    (void)context;
    (void)was_suspended;
    return KVSHM_TIMED_OUT;
}

/* A client that still sees is_polling set, and so sends no wakeup, waits one sleep at most. */
void kvs_server_sleep(struct kvshm_store_server *server, uint64_t deadline_ns)
{
    struct kvs_store_header *header = server->store.header;
    uint64_t now_ns = kvs_now_ns();
    bool polls = now_ns < server->worked_ns + POLL_SPAN_NS;
    const struct kvs_wait wait = {has_work, end_sleep, server, 0,
                                  polls ? kvs_min64(deadline_ns, now_ns + POLL_PERIOD_NS)
                                        : deadline_ns};

    if (atomic_load_explicit(&header->is_polling, memory_order_relaxed) != polls)
        atomic_store(&header->is_polling, polls);
    kvs_wakeup_wait(&header->wakeup, &wait);
}
