/* SPDX-License-Identifier: Apache-2.0 */
/* How the copy kernel divides its work, on grids of any shape. */
#include "tests/support/support.h"
#include "workers/device/copy.h"

enum {
    N_BUFFERS = 5,
    N_MOVES = 8,
    MOST_PAGE_BYTES = 4 * KVS_COPY_CHUNK_BYTES,
    MOST_PART_BYTES = N_BUFFERS * MOST_PAGE_BYTES
};

struct memory {
    _Alignas(16) char kv[N_BUFFERS][N_MOVES * MOST_PAGE_BYTES];
    char region[N_MOVES * MOST_PART_BYTES];
};

static struct memory memory;
static struct kvs_copy_buffer buffers[N_BUFFERS];
static struct kvs_move ring[N_MOVES];

/* Move i has block N_MOVES - 1 - i and part i. The even ones are saves. */
static struct kvs_copy set_up_copy(const uint32_t page_bytes[N_BUFFERS])
{
    uint64_t part_bytes = 0;

    for (uint32_t i = 0; i < N_BUFFERS; part_bytes += page_bytes[i++])
        buffers[i] = (struct kvs_copy_buffer){memory.kv[i], page_bytes[i], part_bytes};
    for (uint32_t i = 0; i < N_MOVES; i++)
        ring[i] = (struct kvs_move){i * part_bytes, (int32_t)(N_MOVES - 1 - i), i % 2 == 0};
    return (struct kvs_copy){buffers, ring, memory.region, N_BUFFERS, N_MOVES, 0, N_MOVES};
}

static void predict(struct kvs_copy copy, struct memory *expected)
{
    *expected = memory;
    for (uint32_t m = 0; m < copy.n_moves; m++)
        for (uint32_t i = 0; i < N_BUFFERS; i++) {
            const struct kvs_move move = ring[(copy.first_move + m) % N_MOVES];
            char *page = expected->kv[i] + (size_t)move.block * buffers[i].page_bytes;
            char *part = expected->region + move.offset + buffers[i].offset;

            memcpy(move.is_save ? part : page, move.is_save ? page : part, buffers[i].page_bytes);
        }
}

TEST(any_grid_copies_every_byte_of_its_moves_and_no_other)
{
    static struct memory expected;
    uint64_t random = 1;

    for (int round = 0; round < 100; round++) {
        uint32_t unit = (const uint32_t[]){1, 16, KVS_COPY_CHUNK_BYTES}[round % 3];
        uint32_t n_teams = 1 + next_random(&random, 20);
        uint32_t n_threads = 1 + next_random(&random, round % 4 ? 100 : 3);
        uint32_t page_bytes[N_BUFFERS];

        for (uint32_t i = 0; i < N_BUFFERS; i++)
            page_bytes[i] = unit * (1 + next_random(&random, MOST_PAGE_BYTES / unit));
        for (size_t i = 0; i < sizeof(memory); i++)
            ((char *)&memory)[i] = (char)(i * 2654435761U >> 13);

        struct kvs_copy copy = set_up_copy(page_bytes);
        copy.first_move = next_random(&random, N_MOVES);
        copy.n_moves = 1 + next_random(&random, N_MOVES);
        predict(copy, &expected);
        for (uint32_t index = 0; index < n_teams; index++)
            for (struct kvs_team team = {0, n_threads}; team.thread < n_threads; team.thread++)
                kvs_copy_pages(copy, index, n_teams, team);
        assert_true(memcmp(&memory, &expected, sizeof(memory)) == 0);
    }
}

/* A thread has work if it changes some byte when it runs alone. */
TEST(pages_of_4_kib_leave_no_thread_idle)
{
    const struct kvs_copy copy = set_up_copy((const uint32_t[]){4096, 4096, 4096, 4096, 4096});

    for (uint32_t i = 0; i < N_MOVES; i++)
        ring[i].is_save = true;
    memset(memory.kv, 1, sizeof(memory.kv));
    for (uint32_t i = 0; i < KVS_COPY_TEAM_THREADS; i++) {
        memset(memory.region, 0, sizeof(memory.region));
        kvs_copy_pages(copy, 0, 1, (struct kvs_team){i, KVS_COPY_TEAM_THREADS});
        assert_non_null(memchr(memory.region, 1, sizeof(memory.region)));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(any_grid_copies_every_byte_of_its_moves_and_no_other),
        CASE(pages_of_4_kib_leave_no_thread_idle),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
