/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A probe, get or put of many items. It goes in rounds: each sends every open item to its node, and
 * leaves open those that were redirected, lost their connection, or must now be deleted.
 */
#include "src/store/remote/format.h"
#include "src/store/remote/map.h"
#include "src/store/remote/remote.h"

/* A call may take this long, and a second more for each CALL_BYTES_PER_S that it moves. */
#define CALL_NS          (5 * KVS_S)
#define CALL_BYTES_PER_S (8 << 20)

/* And one more for each host of the URL, since each may turn out to be a replica. */
#define MAX_ROUNDS 6

/* A server's default proto-max-bulk-len is 512 MiB. */
#define MAX_OBJECT_BYTES (((size_t)512 << 20) - sizeof(struct kvs_format_header))

struct kvs_remote_link {
    struct kvs_map map;
};

struct task {
    struct kvs_query query; /* first, so that a query leads back to its task */
    uint32_t slot;
    bool open;
    struct kvs_node *asked_to; /* where an ASK sends it for the next round */
    struct kvs_node *sent_to;  /* in the last round */
    bool redirected;           /* by that node */
};

struct call {
    struct kvs_map *map;
    struct task *tasks;
    uint32_t n_tasks, n_open;
    uint64_t deadline_ns;
    struct kvs_node *replica; /* it has answered READONLY in this round */
};

struct kvs_remote_link *kvs_remote_link_open(const struct kvs_remote *remote)
{
    struct kvs_remote_link *link = calloc(1, sizeof(*link));

    if (link && kvs_map_init(&link->map, remote))
        return link;
    kvs_remote_link_close(link);
    return NULL;
}

void kvs_remote_link_close(struct kvs_remote_link *link)
{
    if (link)
        kvs_map_clear(&link->map);
    free(link);
}

/* A corrupt value is reported as such, whatever becomes of deleting it. */
static void settle(struct call *call, struct task *task, enum kvs_remote_outcome outcome)
{
    task->query.item->outcome = task->query.verb == KVS_VERB_DEL ? KVS_REMOTE_CORRUPT : outcome;
    task->open = false;
    call->n_open--;
}

static bool follow_redirect(struct call *call, struct task *task, const redisReply *error)
{
    struct kvs_node *target = kvs_map_redirect(call->map, task->sent_to, error);

    if (!target)
        return false;
    task->redirected = true;
    if (kvs_reply_is_error(error, "ASK ")) {
        task->asked_to = target;
    } else {
        call->map->owners[task->slot] = target;
        call->map->stale = true;
    }
    return true;
}

static bool hear_error(struct call *call, struct task *task, const redisReply *error)
{
    struct kvs_node *node = task->sent_to;
    enum kvs_verb verb = task->query.verb;

    if (kvs_reply_is_error(error, "MOVED ") || kvs_reply_is_error(error, "ASK "))
        return follow_redirect(call, task, error);
    if (verb == KVS_VERB_GET && kvs_reply_is_error(error, "WRONGTYPE")) {
        task->query.verb = KVS_VERB_DEL;
        return true;
    }
    kvs_node_note_error(node, error);
    if (kvs_reply_is_error(error, "READONLY") && kvs_now_ns() >= node->read_only_until_ns) {
        call->replica = node;
        return true;
    }
    if (kvs_reply_is_error(error, "CLUSTERDOWN"))
        call->map->stale = true;
    kvs_set_error("%s", node->problem);
    settle(call, task, KVS_REMOTE_REFUSED);
    return true;
}

static bool hear_value(struct call *call, struct task *task, const redisReply *value)
{
    if (value && value->type == REDIS_REPLY_NIL)
        settle(call, task, KVS_REMOTE_ABSENT);
    else if (value && value->type != REDIS_REPLY_STRING)
        return false;
    else if (value && kvs_format_unpack(value->str, value->len, task->query.item))
        settle(call, task, KVS_REMOTE_DONE);
    else
        task->query.verb = KVS_VERB_DEL;
    return true;
}

static bool hear(void *context, struct kvs_node *node, struct kvs_query *query,
                 const redisReply *reply)
{
    struct task *task = (struct task *)query;
    bool is_set = query->verb == KVS_VERB_SET;

    (void)node;
    if (reply && reply->type == REDIS_REPLY_ERROR)
        return hear_error(context, task, reply);
    if (query->verb == KVS_VERB_GET)
        return hear_value(context, task, reply);
    if (!reply || reply->type != (is_set ? REDIS_REPLY_STATUS : REDIS_REPLY_INTEGER))
        return false;
    settle(context, task, is_set || reply->integer > 0 ? KVS_REMOTE_DONE : KVS_REMOTE_ABSENT);
    return true;
}

static struct kvs_node *node_of(const struct call *call, const struct task *task)
{
    return task->asked_to ? task->asked_to : call->map->owners[task->slot];
}

static void queue_or_fail(struct call *call, struct task *task, uint64_t now_ns)
{
    struct kvs_node *node = node_of(call, task);

    if (kvs_node_usable(node, now_ns)) {
        task->query.asking = task->asked_to != NULL;
        task->asked_to = NULL;
        task->sent_to = node;
        task->redirected = false;
        kvs_node_queue(node, &task->query);
        return;
    }
    if (node || (node = call->map->unreachable))
        kvs_set_error("%s", node->problem);
    else
        kvs_set_error("no node of the remote cluster serves slot %u", task->slot);
    settle(call, task, KVS_REMOTE_FAILED);
}

static void run_round(struct call *call)
{
    const struct kvs_listener listener = {hear, call};
    struct kvs_map *map = call->map;
    uint64_t now_ns = kvs_now_ns();

    for (uint32_t i = 0; i < call->n_tasks; i++)
        if (call->tasks[i].open && !kvs_node_usable(node_of(call, &call->tasks[i]), now_ns))
            map->stale = true;
    kvs_map_refresh(map, call->deadline_ns);

    for (uint32_t i = 0; i < call->n_tasks; i++)
        if (call->tasks[i].open)
            queue_or_fail(call, &call->tasks[i], now_ns);
    if (!kvs_exchange(map->nodes, map->n_nodes, &listener, call->deadline_ns))
        map->refresh_after_ns = 0; /* another node may have taken over */
    if (call->replica)
        kvs_map_demote(map, call->replica);
    call->replica = NULL;
}

/* For a task that is still open when the rounds or the time have run out. */
static void give_up(struct call *call, struct task *task)
{
    if (task->redirected)
        kvs_set_error("the remote cluster keeps redirecting slot %u", task->slot);
    else if (task->sent_to && *task->sent_to->problem)
        kvs_set_error("%s", task->sent_to->problem);
    else
        kvs_set_error("the remote answers too slowly");
    settle(call, task, KVS_REMOTE_FAILED);
}

static void open_tasks(struct call *call, enum kvs_verb verb, struct kvs_remote_item *items)
{
    uint64_t all_bytes = 0;

    for (uint32_t i = 0; i < call->n_tasks; i++) {
        uint32_t bytes = verb == KVS_VERB_EXISTS ? 0 : items[i].bytes;

        call->tasks[i] = (struct task){
            .query = {.verb = verb, .item = &items[i]},
            .slot = kvs_map_slot(items[i].key),
            .open = true,
        };
        if (bytes <= MAX_OBJECT_BYTES) {
            all_bytes += sizeof(struct kvs_format_name) + bytes;
            continue;
        }
        kvs_set_error("an object of %u bytes is too large for the remote, which takes %zu", bytes,
                      MAX_OBJECT_BYTES);
        settle(call, &call->tasks[i], KVS_REMOTE_REFUSED);
    }
    call->deadline_ns = kvs_now_ns() + CALL_NS + all_bytes * (KVS_S / CALL_BYTES_PER_S);
}

static void run_call(struct kvs_map *map, enum kvs_verb verb, struct kvs_remote_item *items,
                     uint32_t n)
{
    struct call call = {.map = map, .n_tasks = n, .n_open = n};
    uint32_t n_rounds = MAX_ROUNDS + map->n_listed;

    if (n == 0)
        return;
    if (!(call.tasks = reallocarray(NULL, n, sizeof(*call.tasks)))) {
        kvs_set_error("out of memory for %u requests to the remote", n);
        for (uint32_t i = 0; i < n; i++)
            items[i].outcome = KVS_REMOTE_FAILED;
        return;
    }
    open_tasks(&call, verb, items);
    while (call.n_open > 0 && n_rounds-- > 0 && kvs_now_ns() < call.deadline_ns)
        run_round(&call);
    for (uint32_t i = 0; i < n; i++)
        if (call.tasks[i].open)
            give_up(&call, &call.tasks[i]);
    kvs_map_end_call(map);
    free(call.tasks);
}

void kvs_remote_probe(struct kvs_remote_link *link, struct kvs_remote_item *items, uint32_t n)
{
    run_call(&link->map, KVS_VERB_EXISTS, items, n);
}

void kvs_remote_get(struct kvs_remote_link *link, struct kvs_remote_item *items, uint32_t n)
{
    run_call(&link->map, KVS_VERB_GET, items, n);
}

void kvs_remote_put(struct kvs_remote_link *link, struct kvs_remote_item *items, uint32_t n)
{
    run_call(&link->map, KVS_VERB_SET, items, n);
}
