/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A subscriber that is as strict as llm-d's router must score each prompt as the leader does.
 *
 * It derives its own keys from an event's tokens and parent, and skips an event whose parent it
 * lacks or that is shorter than its own block. With replays, it takes batches only in an unbroken
 * order, and forgets everything if an answer does not start at the number that it asked for.
 */
#include <msgpack.h>
#include <signal.h>
#include <sys/wait.h>
#include <time.h>

#include "tests/routers/sockets.h"

enum {
    BLOCK_TOKENS = 4,
    POOL_BLOCKS = 128,
    PROMPT_TOKENS = 16 * BLOCK_TOKENS,
    KEPT_PROMPTS = 32
};

struct entry {
    uint64_t hash;
    uint64_t prefix; /* a digest of all tokens up to the block's end */
};

static struct {
    void *context;
    void *live;
    void *replays; /* or NULL */
    void *other;   /* another subscriber, or NULL */
    uint32_t block_tokens;
    uint64_t last; /* the number of the last batch applied, or zero */
    uint32_t n_rejected_replays;
    uint32_t n_to_lose; /* live batches */
    uint32_t n_entries;
    struct entry entries[2 * POOL_BLOCKS];
} router;

static struct kvshm_leader *leader;
static uint32_t prompts[KEPT_PROMPTS][PROMPT_TOKENS + 1]; /* a hit leaves out the last token */
static uint32_t n_prompts;

/* ---- The router ---- */

static uint64_t extend_digest(uint64_t digest, uint64_t token)
{
    return (digest + token + 1) * 0x9e3779b97f4a7c15U;
}

static struct entry *find(uint64_t hash)
{
    for (uint32_t i = 0; i < router.n_entries; i++)
        if (router.entries[i].hash == hash)
            return &router.entries[i];
    return NULL;
}

static bool is_text(msgpack_object object, const char *text)
{
    return object.via.str.size == strlen(text) && !memcmp(object.via.str.ptr, text, strlen(text));
}

static msgpack_object field(msgpack_object event, const char *name)
{
    for (uint32_t i = 0; i < event.via.map.size; i++)
        if (is_text(event.via.map.ptr[i].key, name))
            return event.via.map.ptr[i].val;
    fail_msg("an event has no %s", name);
    return event;
}

static void apply_stored(msgpack_object event)
{
    msgpack_object_array hashes = field(event, "block_hashes").via.array;
    msgpack_object_array tokens = field(event, "token_ids").via.array;
    msgpack_object parent = field(event, "parent_block_hash");
    const struct entry *before =
        parent.type == MSGPACK_OBJECT_NIL ? &(struct entry){0} : find(parent.via.u64);

    assert_int_equal(tokens.size, hashes.size * field(event, "block_size").via.u64);
    if (!before)
        return;

    uint64_t prefix = before->prefix;
    for (uint32_t i = 0; i < tokens.size - tokens.size % router.block_tokens; i++) {
        uint64_t hash = hashes.ptr[i / BLOCK_TOKENS].via.u64;

        prefix = extend_digest(prefix, tokens.ptr[i].via.u64);
        if ((i + 1) % BLOCK_TOKENS)
            continue;
        assert_null(find(hash)); /* llm-d would count two copies, and outlast one removal */
        assert_true(router.n_entries < COUNT(router.entries));
        router.entries[router.n_entries++] = (struct entry){hash, prefix};
    }
}

static void apply_event(msgpack_object event)
{
    if (is_text(field(event, "type"), "BlockStored")) {
        apply_stored(event);
    } else if (is_text(field(event, "type"), "BlockRemoved")) {
        struct entry *entry = find(field(event, "block_hashes").via.array.ptr[0].via.u64);

        if (entry)
            *entry = router.entries[--router.n_entries];
    } else {
        router.n_entries = 0;
    }
}

static void apply(const struct batch *batch)
{
    msgpack_unpacked unpacked;

    msgpack_unpacked_init(&unpacked);
    assert_int_equal(msgpack_unpack_next(&unpacked, batch->payload, batch->bytes, NULL),
                     MSGPACK_UNPACK_SUCCESS);

    msgpack_object_array events = unpacked.data.via.array.ptr[1].via.array;
    for (uint32_t i = 0; i < events.size; i++)
        apply_event(events.ptr[i]);
    msgpack_unpacked_destroy(&unpacked);
    router.last = batch->number;
}

/* An empty answer is good enough only for batch 0. */
static bool replay(uint64_t first)
{
    static struct batch batch;
    uint64_t expected = first;
    bool is_unbroken = true;

    request(router.replays, first);
    for (receive(router.replays, &batch); batch.bytes; receive(router.replays, &batch)) {
        is_unbroken &= batch.number == expected++;
        if (is_unbroken)
            apply(&batch);
    }
    if (is_unbroken && (!first || expected > first))
        return true;
    router.last = router.n_entries = 0;
    router.n_rejected_replays++;
    return false;
}

static void take_live_batch(void)
{
    static struct batch batch;

    receive(router.live, &batch);
    if (router.n_to_lose) {
        router.n_to_lose--;
        return;
    }
    if (router.replays && batch.number > router.last + 1 &&
        !replay(router.last ? router.last + 1 : 0))
        return;
    if (!router.replays || !router.last || batch.number == router.last + 1)
        apply(&batch);
}

static uint32_t score(const uint32_t *prompt)
{
    uint64_t prefix = 0;

    for (uint32_t n = 0; n < PROMPT_TOKENS; n += BLOCK_TOKENS) {
        bool is_known = false;

        for (uint32_t i = n; i < n + BLOCK_TOKENS; i++)
            prefix = extend_digest(prefix, prompt[i]);
        for (uint32_t i = 0; i < router.n_entries; i++)
            is_known |= router.entries[i].prefix == prefix;
        if (!is_known)
            return n;
    }
    return PROMPT_TOKENS;
}

static void start_router(int (*join_with)(void *, const char *), bool has_replays)
{
    router.context = zmq_ctx_new();
    router.block_tokens = BLOCK_TOKENS;
    router.live = open_socket(router.context, ZMQ_SUB, join_with);
    router.replays = has_replays ? open_socket(router.context, ZMQ_DEALER, zmq_connect) : NULL;
}

static int stop_all(void **state)
{
    zmq_close(router.live);
    zmq_close(router.replays);
    zmq_close(router.other);
    zmq_ctx_term(router.context);
    memset(&router, 0, sizeof(router));
    n_prompts = 0;
    return close_all(state);
}

/* ---- The group ---- */

static void open_leader(void)
{
    leader = OPEN(.block_tokens = BLOCK_TOKENS, .n_blocks = POOL_BLOCKS, .event_slots = 1024);
}

static kvshm_seq create(const uint32_t *prompt, uint32_t n_tokens)
{
    const struct kvshm_seq_opts opts = {sizeof(opts), .tokens = prompt, .n_tokens = n_tokens};
    kvshm_seq seq;

    assert_ok(kvshm_seq_create(leader, &opts, &seq));
    return seq;
}

static void compute(const uint32_t *prompt, uint32_t n_tokens)
{
    kvshm_seq seq = create(prompt, n_tokens);

    prefill(leader, seq);
    assert_ok(kvshm_seq_free(leader, seq));
}

static void forget(const uint32_t *prompt, uint32_t n_tokens)
{
    kvshm_seq seq = create(prompt, n_tokens);

    assert_ok(kvshm_seq_forget(leader, seq, 0, NULL));
    assert_ok(kvshm_seq_free(leader, seq));
}

/* Compute prompts that start as the one before does. */
static void serve(uint32_t n)
{
    static uint64_t seed = 1;

    for (; n--; n_prompts++) {
        uint32_t *prompt = prompts[n_prompts % KEPT_PROMPTS];
        const uint32_t *earlier = prompts[(n_prompts - 1) % KEPT_PROMPTS];
        uint32_t n_shared = next_random(&seed, 4) ? next_random(&seed, PROMPT_TOKENS) : 0;

        for (uint32_t i = 0; i <= PROMPT_TOKENS; i++)
            prompt[i] = i < n_shared ? earlier[i] : next_random(&seed, 100000);
        compute(prompt, PROMPT_TOKENS + 1);
    }
}

static uint32_t hit(const uint32_t *prompt)
{
    kvshm_seq seq = create(prompt, PROMPT_TOKENS + 1);
    uint32_t n_tokens;

    assert_ok(kvshm_seq_lookup(leader, seq, &n_tokens, NULL));
    assert_ok(kvshm_seq_free(leader, seq));
    return n_tokens;
}

static bool agrees(void)
{
    for (uint32_t i = 0; i < n_prompts && i < KEPT_PROMPTS; i++)
        if (score(prompts[i]) != hit(prompts[i]))
            return false;
    return true;
}

static void follow(void)
{
    for (time_t end = time(NULL) + PATIENCE_MS / 1000; !agrees(); take_live_batch())
        assert_true(time(NULL) < end);
}

/* ---- The tests ---- */

TEST(a_late_router_follows_and_replays_the_batches_that_it_loses)
{
    static const uint32_t old[PROMPT_TOKENS + 1];

    open_leader();

    kvshm_seq running = create(old, COUNT(old));
    prefill(leader, running);
    serve(20);
    spawn(publish, kvshm_leader_name(leader));
    start_router(zmq_connect, true);
    follow();
    for (uint32_t round = 0; round < 50; round++) {
        /* No later event shows the last of these gaps. An empty batch has to. */
        router.n_to_lose = round % 25 == 24;
        serve(router.n_to_lose ? 1 : 8);
        follow();
    }
    assert_int_equal(router.n_rejected_replays, 0);

    /* The publisher has dropped thousands of keys, but not these. */
    assert_int_equal(score(old), PROMPT_TOKENS);
    assert_ok(kvshm_seq_free(leader, running));
    forget(old, COUNT(old));
    serve(1);
    follow();
    assert_int_equal(score(old), 0);
}

static void follow_a_restart(void (*body)(const void *name))
{
    open_leader();
    for (int i = 0; i < 2; i++) {
        uint64_t last = router.last;

        serve(12);

        pid_t pid = spawn(body, kvshm_leader_name(leader));
        follow();
        assert_true(router.last > last + 100); /* Dynamo drops a number that goes back */
        kill(pid, SIGKILL);
        join(pid);
    }
}

TEST(a_router_with_replays_follows_a_new_publisher)
{
    start_router(zmq_connect, true);
    follow_a_restart(publish);
}

static void publish_to_router(const void *name)
{
    execl("./kvshm", "kvshm", "events", name, "--connect", endpoint("live"), "--topic", TOPIC,
          NULL);
    _exit(127);
}

TEST(a_router_that_binds_follows_a_new_publisher)
{
    start_router(zmq_bind, false);
    follow_a_restart(publish_to_router);
}

/* The first one stays connected, so the topic is not new to the publisher. */
TEST(a_second_router_with_larger_blocks_gets_whole_prompts)
{
    open_leader();
    serve(1);
    spawn(publish, kvshm_leader_name(leader));
    start_router(zmq_connect, false);
    follow();

    router.other = router.live;
    router.live = open_socket(router.context, ZMQ_SUB, zmq_connect);
    router.n_entries = 0;
    router.block_tokens = 4 * BLOCK_TOKENS;
    follow();
}

TEST(blocks_that_outlived_their_parent_count_once_it_is_back)
{
    const uint32_t head_tokens = 2 * BLOCK_TOKENS + 1;

    open_leader();
    serve(1);
    spawn(publish, kvshm_leader_name(leader));
    start_router(zmq_connect, false);
    follow();
    for (int joins_anew = 0; joins_anew < 2; joins_anew++) {
        forget(prompts[0], head_tokens);
        follow();
        if (joins_anew) {
            zmq_close(router.live);
            router.live = open_socket(router.context, ZMQ_SUB, zmq_connect);
            while (router.n_entries)
                take_live_batch();
        }
        compute(prompts[0], head_tokens);
        assert_int_equal(hit(prompts[0]), PROMPT_TOKENS);
        follow();
    }
}

TEST(a_router_follows_a_publisher_that_falls_behind)
{
    open_leader();
    serve(8);

    pid_t pid = spawn(publish, kvshm_leader_name(leader));
    start_router(zmq_connect, false);
    follow();
    /* First a prompt comes and goes within one batch, and then the ring overflows. */
    for (uint32_t n_later = 1; n_later <= 200; n_later *= 200) {
        kill(pid, SIGSTOP);
        waitpid(pid, NULL, WUNTRACED);
        serve(1);
        forget(prompts[(n_prompts - 1) % KEPT_PROMPTS], PROMPT_TOKENS + 1);
        serve(n_later);
        kill(pid, SIGCONT);
        follow();
    }
}

#define ROUTER_CASE(name) cmocka_unit_test_teardown(name, stop_all)

int main(void)
{
    const struct CMUnitTest tests[] = {
        ROUTER_CASE(a_late_router_follows_and_replays_the_batches_that_it_loses),
        ROUTER_CASE(a_router_with_replays_follows_a_new_publisher),
        ROUTER_CASE(a_router_that_binds_follows_a_new_publisher),
        ROUTER_CASE(a_second_router_with_larger_blocks_gets_whole_prompts),
        ROUTER_CASE(blocks_that_outlived_their_parent_count_once_it_is_back),
        ROUTER_CASE(a_router_follows_a_publisher_that_falls_behind),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
