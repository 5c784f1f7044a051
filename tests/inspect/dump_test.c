/* SPDX-License-Identifier: Apache-2.0 */
/* Dumps: what goes in comes out, and nothing else is taken for one. */
#include <sys/stat.h>

#include "src/base/sha256.h"
#include "src/inspect/dump_format.h"
#include "src/inspect/dump_read.h"
#include "tests/support/reports.h"

#define SECRET_TOKEN 0x5ec2e700U

static uint8_t file[1 << 14];
static size_t file_bytes;

static const char *path(void)
{
    static char text[128];

    snprintf(text, sizeof(text), "tests/inspect/%s.dump", test_name());
    return text;
}

static void save_and_read_back(const struct kvshm_report *report)
{
    assert_ok(kvshm_report_save(report, path()));

    FILE *saved = fopen(path(), "r");
    file_bytes = fread(file, 1, sizeof(file), saved);
    fclose(saved);
    unlink(path());
    assert_in_range(file_bytes, 100, sizeof(file) - 100);
}

static const struct kvshm_report *dump_sample(uint8_t key[KVSHM_KEY_BYTES])
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){0},
                   (struct kvshm_pool_opts){
                       .n_blocks = 200, GROUPS(GROUP("full"), GROUP("window", .span_tokens = 20))});
    struct kvshm_worker *worker = attach(leader, 0, "host");
    kvshm_seq seq = new_seq(leader, SECRET_TOKEN - 5, 900);
    const struct kvshm_step *step;

    memcpy(key, info_of(leader, seq)->keys, KVSHM_KEY_BYTES);
    admit(leader, seq);
    run_step(leader, worker);
    assert_ok(kvshm_step_publish(leader, &(uint32_t){SECRET_TOKEN}, 4));
    assert_ok(kvshm_worker_next(worker, 0, &step));
    assert_ok(kvshm_worker_fail(worker, "caf\xc3\xa9 \033[2J\xff", 0));

    const struct kvshm_report *report = report_on(kvshm_leader_name(leader));
    save_and_read_back(report);
    return report;
}

static enum kvshm_status parse(const uint8_t *bytes, size_t n_bytes)
{
    const struct kvshm_report *report = NULL;
    enum kvshm_status status = kvs_dump_parse(bytes, n_bytes, &report);

    kvshm_report_free(report);
    return status;
}

/* Put a new checksum behind the first body_bytes. */
static void seal(size_t body_bytes)
{
    struct sha256_ctx sha;

    sha256_init(&sha);
    sha256_update(&sha, body_bytes, file);
    kvs_sha256_finish(&sha, file + body_bytes);
    file_bytes = body_bytes + SHA256_DIGEST_SIZE;
}

TEST(a_dump_gives_back_its_report_and_has_no_token_or_key)
{
    uint8_t key[KVSHM_KEY_BYTES];
    const struct kvshm_report *made = dump_sample(key);
    const struct kvshm_report *read;
    size_t first = offsetof(struct kvshm_report, time_ms);
    size_t second = offsetof(struct kvshm_report, epoch);

    assert_ok(kvs_dump_parse(file, file_bytes, &read));
    assert_string_equal(read->name, made->name);
    assert_memory_equal(&read->time_ms, &made->time_ms,
                        offsetof(struct kvshm_report, warning) - first);
    assert_true(read->node == made->node && read->ranks->staging_node == made->ranks->staging_node);
    assert_string_equal(read->ranks->cpus, made->ranks->cpus);
    assert_memory_equal(&read->epoch, &made->epoch,
                        offsetof(struct kvshm_report, n_findings) - second);
    assert_memory_equal(read->pool, made->pool, sizeof(*made->pool));
    assert_memory_equal(read->blocks, made->blocks, 200 * sizeof(*made->blocks));
    assert_memory_equal(read->map, made->map, 199 * sizeof(*made->map));
    assert_memory_equal(read->rows[1].blocks, made->rows[1].blocks, 57 * sizeof(int32_t));
    assert_true(read->groups[1].span_tokens == 20 && read->ranks->failed_step == 2);
    assert_string_equal(read->ranks->failure, "caf\xc3\xa9 ?[2J?");

    assert_null(memmem(file, file_bytes, key, 8));
    assert_null(memmem(file, file_bytes, &(uint32_t){SECRET_TOKEN}, 4));
    assert_null(memmem(file, file_bytes, "\x80\xce\x8b\xf6\x05", 5)); /* that token, as a number */
    kvshm_report_free(made);
    kvshm_report_free(read);
}

static const char *name_in_dump(const struct kvshm_report *made, uint32_t i)
{
    static char name[KVSHM_MAX_REQUEST_NAME + 2];
    const struct kvshm_report *read;

    save_and_read_back(made);
    assert_ok(kvs_dump_parse(file, file_bytes, &read));
    assert_int_equal(read->n_request_names, made->n_rows);
    snprintf(name, sizeof(name), "%s", read->request_names[i]);
    kvshm_report_free(read);
    return name;
}

TEST(a_request_s_name_is_copied_cut_made_printable_and_not_left_to_the_next_in_its_row)
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){.flags = KVSHM_LEADER_NO_RANKS},
                   (struct kvshm_pool_opts){.n_blocks = 20});
    char given[200];
    char kept[KVSHM_MAX_REQUEST_NAME + 1] = "";
    char split[200] = "";

    memset(kept, 'a', KVSHM_MAX_REQUEST_NAME);
    snprintf(split, sizeof(split), "%s\xe2\x82\xac", kept + 2);

    const char *const cases[][2] = {{kept, kept},
                                    {NULL, ""},
                                    {split, kept + 2},
                                    {"caf\xc3\xa9\033[2J\n\xff", "caf\xc3\xa9?[2J??"}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        const struct kvshm_seq_opts opts = {.size = sizeof(opts),
                                            .tokens = &(uint32_t){7},
                                            .n_tokens = 1,
                                            .data = "data",
                                            .data_bytes = 4,
                                            .request_name = cases[i][0] ? given : NULL};
        kvshm_seq seq;

        snprintf(given, sizeof(given), "%s", cases[i][0] ? cases[i][0] : "");
        assert_ok(kvshm_seq_create(leader, &opts, &seq));
        given[0] = '!';
        admit(leader, seq);

        const struct kvshm_report *report = report_on(kvshm_leader_name(leader));
        assert_string_equal(report->request_names[0], cases[i][1]);
        assert_string_equal(name_in_dump(report, 0), cases[i][1]);
        kvshm_report_free(report);
        assert_ok(kvshm_seq_free(leader, seq));
    }
}

TEST(every_truncation_and_every_changed_byte_is_refused)
{
    kvshm_report_free(dump_sample((uint8_t[KVSHM_KEY_BYTES]){0}));
    for (size_t at = 0; at < file_bytes; at++) {
        assert_status(parse(file, at), KVSHM_CORRUPT);
        file[at] ^= 4;
        assert_status(parse(file, file_bytes), KVSHM_CORRUPT);
        file[at] ^= 4;
    }
    assert_error_has("its checksum is wrong");
    file[KVS_DUMP_MAGIC_BYTES] = 2;
    assert_status(parse(file, file_bytes), KVSHM_CORRUPT);
    assert_error_has("it has format 2");
}

TEST(records_of_a_later_release_are_passed_over_and_malformed_ones_refused)
{
    kvshm_report_free(dump_sample((uint8_t[KVSHM_KEY_BYTES]){0}));

    size_t end = file_bytes - SHA256_DIGEST_SIZE;
    const struct {
        uint8_t bytes[8];
        size_t n_bytes;
        enum kvshm_status status;
    } extras[] = {
        {{99, 2, 7, 7}, 4, KVSHM_OK},
        {{KVS_DUMP_CELL, 4, 1, 1, 1, 7}, 6, KVSHM_OK},
        {{KVS_DUMP_CELL, 2, 1, 1}, 4, KVSHM_CORRUPT},
        {{KVS_DUMP_REQUEST_NAME, 2, 1, 'a'}, 4, KVSHM_CORRUPT},
        {{KVS_DUMP_BLOCK, 6}, 8, KVSHM_CORRUPT},
        {{KVS_DUMP_FINDING, 0x7f}, 4, KVSHM_CORRUPT},
    };
    for (size_t i = 0; i < COUNT(extras); i++) {
        memcpy(file + end, extras[i].bytes, extras[i].n_bytes);
        seal(end + extras[i].n_bytes);
        assert_status(parse(file, file_bytes), extras[i].status);
    }
}

TEST(a_dump_replaces_only_a_regular_file_and_follows_a_link)
{
    const struct kvshm_report *report = dump_sample((uint8_t[KVSHM_KEY_BYTES]){0});
    const struct kvshm_report *read;
    char link[160];
    struct stat found;

    assert_status(kvshm_report_save(report, "tests"), KVSHM_INVALID);
    assert_status(kvshm_report_save(report, "no/such/folder"), KVSHM_SYSTEM);
    assert_error_has("cannot write a dump to no/such/folder: No such file");

    snprintf(link, sizeof(link), "%s.link", path());
    fclose(fopen(path(), "w"));
    assert_int_equal(symlink(strrchr(path(), '/') + 1, link), 0);
    assert_ok(kvshm_report_save(report, link));
    assert_true(lstat(link, &found) == 0 && S_ISLNK(found.st_mode));
    assert_ok(kvshm_report_load(path(), &read));
    unlink(link);
    unlink(path());
    kvshm_report_free(report);
    kvshm_report_free(read);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_dump_gives_back_its_report_and_has_no_token_or_key),
        CASE(a_request_s_name_is_copied_cut_made_printable_and_not_left_to_the_next_in_its_row),
        CASE(every_truncation_and_every_changed_byte_is_refused),
        CASE(records_of_a_later_release_are_passed_over_and_malformed_ones_refused),
        CASE(a_dump_replaces_only_a_regular_file_and_follows_a_link),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
