/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The writer of an index is killed before each single store to shared memory, one run for each,
 * while it takes the index over and executes a batch of commands. The next writer must leave the
 * client with just the reservations that it is told of.
 *
 * The store is a private one, which is quick to make and runs the same code as a server.
 */
#include <signal.h>

#include "src/cache/eviction/policies.h"
#include "src/store/channel.h"
#include "src/store/commands.h"
#include "src/store/index/tier_audit.h"
#include "tests/support/support.h"
#include "tests/support/traps.h"

#define N_KEYS 7

enum {
    N_UNITS = 12
};

static struct kvs_channel channel;
static struct kvs_store writers_view;
static long stores_left;

static void execute_and_die(const void *id)
{
    struct kvs_tier tier;

    REQUIRE(kvs_store_attach_private(&writers_view, *(const struct kvs_anonymous_id *)id));

    const struct kvs_mapping guarded = {writers_view.segment.start, writers_view.segment.bytes};
    die_after_stores(stores_left, &guarded, 1);
    REQUIRE(kvs_tier_open(&tier, &writers_view.memory, &kvs_eviction_adaptive, true) == KVSHM_OK);
    kvs_commands_execute(&writers_view, &tier, 0, NULL);
}

/* Whether the writer died before it was done. */
static bool dies_at(long n_stores)
{
    stores_left = n_stores;

    int status = join(spawn(execute_and_die, &channel.store.segment.id));
    assert_true(status == 0 || status == 128 + SIGKILL);
    return status;
}

static void execute(void)
{
    struct kvs_tier tier;

    kvs_channel_send(&channel, false);
    assert_ok(kvs_tier_open(&tier, &channel.store.memory, &kvs_eviction_adaptive, true));
    kvs_commands_execute(&channel.store, &tier, 0, NULL);
    assert_ok(kvs_tier_audit(&tier));
    kvs_tier_close(&tier);
}

static const uint32_t sizes[N_KEYS] = {1, 3, 2, 6, 6, 2, 1};
static uint64_t receipts[N_KEYS];

static struct kvs_found find(uint8_t key)
{
    return kvs_store_index_find(&channel.store.memory, &(struct kvs_key){{key}});
}

static void reserve(uint8_t key)
{
    kvs_channel_reserve(&channel, &(struct kvs_object_name){{{key}}, .bytes = sizes[key]});
}

static void settle(uint8_t key, bool is_whole)
{
    kvs_channel_settle(&channel, receipts[key], is_whole);
    receipts[key] = 0;
}

/* Each reservation must be told of exactly once, to the command that asked for it. */
static void take_receipts(void)
{
    for (struct kvs_answer answer; kvs_channel_read(&channel, &answer);) {
        uint8_t key = channel.client->commands[answer.number].name.key.bytes[0];

        if (answer.op == KVS_COMMAND_RESERVE && answer.value) {
            assert_int_equal(receipts[key], 0);
            receipts[key] = answer.value;
        }
    }
    for (uint8_t key = 0; key < N_KEYS; key++)
        assert_int_equal(receipts[key],
                         kvs_found_is_ready(find(key)) ? 0 : kvs_found_receipt(find(key)));
}

/* The store is full of keys 0 to 3, and then gets a batch with every sort of command. */
static void send_batch(void)
{
    memset(receipts, 0, sizeof(receipts));
    assert_ok(kvs_store_create_private(&channel.store, N_UNITS));
    kvs_channel_take_private(&channel);
    for (uint8_t key = 0; key < 4; key++)
        reserve(key);
    execute();
    take_receipts();

    reserve(4); /* refused at first, but not when it is repeated after the abort */
    settle(3, false);
    reserve(4);
    settle(1, true);
    settle(0, true);
    kvs_channel_touch(&channel, 0);
    reserve(5);
    reserve(6);
    kvs_channel_send(&channel, false);
}

static void assert_recovers(void)
{
    execute();
    take_receipts();
    assert_true(kvs_found_is_ready(find(0)) && !find(1).record && !find(3).record);
    assert_true(receipts[2] && receipts[4] && receipts[5] && receipts[6]);
    for (uint8_t key = 0; key < N_KEYS; key++)
        if (receipts[key])
            settle(key, key % 2);
    execute();
    take_receipts();
    assert_int_equal(channel.store.memory.head->n_reserved, 0);
    assert_int_equal(channel.n_unsettled, 0);
    kvs_store_close(&channel.store);
}

static void kill_at_every_store(bool kills_successor)
{
    uint64_t random = 1;
    long n_stores = 0;

#ifndef __x86_64__
    skip();
#endif
    for (bool has_died = true; has_died; n_stores++) {
        send_batch();
        has_died = dies_at(n_stores);
        if (kills_successor)
            dies_at(next_random(&random, 100));
        assert_recovers();
    }
    assert_true(n_stores > 100);
}

TEST(writer_may_die_before_any_store)
{
    kill_at_every_store(false);
}

TEST(its_successor_may_die_too)
{
    kill_at_every_store(true);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(writer_may_die_before_any_store),
        CASE(its_successor_may_die_too),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
