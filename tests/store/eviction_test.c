/* SPDX-License-Identifier: Apache-2.0 */
/* The eviction policy in a store's memory and on its disk. */
#include "tests/store/stores.h"

enum {
    N_DOCUMENTS = 12,
    DOCUMENT = 16, /* objects */
    SCAN = 60
};

#define OBJECT_BYTES (4 * KIB)

/* Twelve documents would fit, but texts that never return pass between their uses. */
static uint32_t percent_of_hits(const struct client *client, enum kvshm_tier tier, int n_rounds)
{
    static uint32_t next_scan = 1000;
    static uint64_t random = 1;
    uint32_t n_hits = 0;

    for (int round = 0; round < n_rounds; round++) {
        uint32_t first = DOCUMENT * next_random(&random, N_DOCUMENTS);

        n_hits += count_in(client, first, DOCUMENT, tier);
        put(client, first, DOCUMENT);
        put(client, next_scan += SCAN, SCAN);
        wait_for(client, next_scan, SCAN, tier);
    }
    return 100 * n_hits / (DOCUMENT * (uint32_t)n_rounds);
}

TEST(the_memory_learns_what_comes_back_and_a_new_server_knows_it_too)
{
    pid_t server = serve(SERVER(.memory_bytes = MIB));
    const struct client *client =
        CLIENT(.flags = KVSHM_STORE_WHOLE_PREFIXES, .object_bytes = OBJECT_BYTES);

    percent_of_hits(client, KVSHM_TIER_MEMORY, 200);
    assert_in_range(percent_of_hits(client, KVSHM_TIER_MEMORY, 100), 90, 100);
    kill_child(server);
    serve(SERVER(.memory_bytes = MIB));
    assert_in_range(percent_of_hits(client, KVSHM_TIER_MEMORY, 20), 90, 100);
    assert_ok(kvshm_store_check(test_name(), NULL));
}

TEST(lru_can_be_chosen_and_another_name_is_refused)
{
    assert_status(refusal(SERVER(.eviction = "mru")), KVSHM_INVALID);
    assert_error_has("choose from: adaptive lru");
    serve(SERVER(.memory_bytes = MIB, .eviction = "lru"));

    const struct client *client =
        CLIENT(.flags = KVSHM_STORE_WHOLE_PREFIXES, .object_bytes = OBJECT_BYTES);
    assert_in_range(percent_of_hits(client, KVSHM_TIER_MEMORY, 200), 1, 35);
}

TEST(a_client_that_may_split_its_prefixes_gets_lru)
{
    serve(SERVER(.memory_bytes = MIB));
    assert_in_range(percent_of_hits(CLIENT(.object_bytes = OBJECT_BYTES), KVSHM_TIER_MEMORY, 200),
                    15, 35);
}

/* The memory is large, so that no object is evicted before it is written. */
TEST(the_disk_learns_it_as_well)
{
    serve(
        SERVER(.memory_bytes = 128 * MIB, .disk_dir = test_folder(), .disk_bytes = MIB + MIB / 8));

    const struct client *client =
        CLIENT(.flags = KVSHM_STORE_WHOLE_PREFIXES, .object_bytes = OBJECT_BYTES);
    uint32_t n_on_disk = 0;

    percent_of_hits(client, KVSHM_TIER_DISK, 200);
    for (uint32_t first = 0; first < N_DOCUMENTS * DOCUMENT; first += DOCUMENT)
        n_on_disk += wait_for(client, first, DOCUMENT, KVSHM_TIER_DISK);
    assert_in_range(n_on_disk, N_DOCUMENTS * DOCUMENT * 3 / 4, N_DOCUMENTS * DOCUMENT);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        STORE_CASE(the_memory_learns_what_comes_back_and_a_new_server_knows_it_too),
        STORE_CASE(lru_can_be_chosen_and_another_name_is_refused),
        STORE_CASE(a_client_that_may_split_its_prefixes_gets_lru),
        STORE_CASE(the_disk_learns_it_as_well),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
