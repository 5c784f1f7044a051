/* SPDX-License-Identifier: Apache-2.0 */
#include "src/base/error.h"
#include "src/base/opts.h"
#include "tests/support/support.h"

struct old_opts {
    uint32_t size;
    uint32_t first;
};

struct new_opts {
    uint32_t size;
    uint32_t first;
    uint64_t second;
};

TEST(fields_that_an_older_caller_lacks_become_zero)
{
    const struct old_opts given = {sizeof(given), 7};
    struct new_opts read = {1, 1, 1};

    assert_ok(kvs_opts_copy(&read, sizeof(read), &given, "opts"));
    assert_int_equal(read.first, 7);
    assert_int_equal(read.second, 0);
}

TEST(fields_of_a_newer_caller_must_be_zero)
{
    struct new_opts given = {sizeof(given), 7, 0};
    struct old_opts read;

    assert_ok(kvs_opts_copy(&read, sizeof(read), &given, "opts"));
    given.second = UINT64_MAX;
    assert_status(kvs_opts_copy(&read, sizeof(read), &given, "opts"), KVSHM_INVALID);
    assert_error_has("byte 8");
}

TEST(a_forgotten_or_wild_size_is_refused)
{
    static const uint32_t sizes[] = {0, 3, 10, UINT32_MAX};
    struct new_opts read;

    for (size_t i = 0; i < COUNT(sizes); i++) {
        const struct new_opts given = {.size = sizes[i]};

        assert_status(kvs_opts_copy(&read, sizeof(read), &given, "opts"), KVSHM_INVALID);
        assert_error_has("sizeof(struct opts)");
    }
}

/* Or a later release could not append a pointer, and would refuse the callers of this one. */
TEST(every_struct_of_options_ends_where_a_pointer_could_begin)
{
    static const size_t sizes[] = {
        sizeof(struct kvshm_tables_opts),  sizeof(struct kvshm_launch_opts),
        sizeof(struct kvshm_leader_opts),  sizeof(struct kvshm_key_opts),
        sizeof(struct kvshm_seq_opts),     sizeof(struct kvshm_retain_opts),
        sizeof(struct kvshm_slot_opts),    sizeof(struct kvshm_group_opts),
        sizeof(struct kvshm_pool_opts),    sizeof(struct kvshm_layer_opts),
        sizeof(struct kvshm_layout_opts),  sizeof(struct kvshm_sched_opts),
        sizeof(struct kvshm_request_opts), sizeof(struct kvshm_connector),
        sizeof(struct kvshm_worker_opts),
    };

    for (size_t i = 0; i < COUNT(sizes); i++)
        assert_int_equal(sizes[i] % sizeof(void *), 0);
}

TEST(a_variable_that_is_no_number_is_refused)
{
    static const char *const texts[] = {"-1", "2x", " 2", "99999999999"};
    uint32_t value = 5;

    for (size_t i = 0; i < COUNT(texts); i++) {
        setenv("KVSHM_TEST", texts[i], 1);
        assert_status(kvs_env_number("KVSHM_TEST", &value), KVSHM_INVALID);
    }
    assert_int_equal(value, 5);
}

TEST(a_message_cannot_steer_a_terminal)
{
    kvs_set_error("%s", "a\033[2J\n\xc2\x9b caf\xc3\xa9");
    assert_string_equal(kvshm_last_error(), "a?[2J??? caf\xc3\xa9");
}

TEST(every_status_has_a_name_of_its_own)
{
    for (int a = KVSHM_OK; a <= KVSHM_SYSTEM; a++)
        for (int b = a + 1; b <= KVSHM_SYSTEM + 1; b++)
            assert_string_not_equal(kvshm_status_name(a), kvshm_status_name(b));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(fields_that_an_older_caller_lacks_become_zero),
        CASE(fields_of_a_newer_caller_must_be_zero),
        CASE(a_forgotten_or_wild_size_is_refused),
        CASE(every_struct_of_options_ends_where_a_pointer_could_begin),
        CASE(a_variable_that_is_no_number_is_refused),
        CASE(a_message_cannot_steer_a_terminal),
        CASE(every_status_has_a_name_of_its_own),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
