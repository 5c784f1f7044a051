/* SPDX-License-Identifier: Apache-2.0 */
/* What the tests share. Every helper fails the test on a status that it does not expect. */
#ifndef TESTS_SUPPORT_H
#define TESTS_SUPPORT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

#include <cmocka.h>

#include <kvshm/kvshm.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

/* Long enough never to pass on a busy machine. It only keeps a broken test from hanging. */
#define PATIENCE_MS 60000

#define TEST(name) static void name(void **state __attribute__((unused)))
#define CASE(name) cmocka_unit_test_teardown(name, close_all)

#define assert_status(call, expected) check_status(call, expected, #call, __FILE__, __LINE__)
#define assert_ok(call)               assert_status(call, KVSHM_OK)
#define assert_error_has(text)        check_text(kvshm_last_error(), text, __FILE__, __LINE__)

void check_status(enum kvshm_status got, enum kvshm_status expected, const char *call,
                  const char *file, int line);
void check_text(const char *text, const char *part, const char *file, int line);

/* Wait until another thread or process makes the condition true. Fails after PATIENCE_MS. */
#define assert_eventually(condition)                                                               \
    for (int n_sleeps_ = 0; !(condition); usleep(100))                                             \
        if (++n_sleeps_ > 10 * PATIENCE_MS)                                                        \
    fail_msg("never came true: %s", #condition)

/* In a child process, where cmocka's assertions must not be used. */
#define REQUIRE(condition) ((condition) ? (void)0 : unmet(#condition, __LINE__))
_Noreturn void unmet(const char *condition, int line);

/* A group of these options, closed by the test's teardown. `size` is filled in. */
struct kvshm_leader *open_group(struct kvshm_leader_opts opts, struct kvshm_pool_opts pool);

/* The same with no ranks, `usable` blocks besides the null one, and sequences of up to 1024. */
struct kvshm_leader *open_pool(uint32_t usable);

#define GROUP(...)                                                                                 \
    {                                                                                              \
        sizeof(struct kvshm_group_opts), .kind = __VA_ARGS__                                       \
    }
#define GROUPS(...)                                                                                \
    .groups = (const struct kvshm_group_opts[]){__VA_ARGS__},                                      \
    .n_groups =                                                                                    \
        sizeof((const struct kvshm_group_opts[]){__VA_ARGS__}) / sizeof(struct kvshm_group_opts)

/* A pool of these options with no ranks, and by default of 256 blocks. */
#define OPEN(...) open_alone((struct kvshm_pool_opts){__VA_ARGS__})
struct kvshm_leader *open_alone(struct kvshm_pool_opts pool);

/* Detached by the teardown as well. */
struct kvshm_worker *attach(struct kvshm_leader *leader, int rank, const char *device);
struct kvshm_worker *attach_with(struct kvshm_leader *leader, int rank,
                                 struct kvshm_worker_opts opts);

void close_group(struct kvshm_leader *leader);
void hand_over_group(struct kvshm_leader *leader);
void detach(struct kvshm_worker *worker);
int close_all(void **state);

/* A prompt of the tokens first, first + 1, ... Its request id is `first`. */
kvshm_seq new_seq(struct kvshm_leader *leader, uint32_t first, uint32_t n_tokens);

/* Admit all of the prompt, and return the hit. */
uint32_t admit(struct kvshm_leader *leader, kvshm_seq seq);

/* Plan a running sequence's last token, and drafts behind it. */
enum kvshm_status extend_with_drafts(struct kvshm_leader *leader, kvshm_seq seq, uint32_t n_drafts);

/* Compute a sequence's tokens up to `end` in one step, admitting it if need be. */
void compute_to(struct kvshm_leader *leader, kvshm_seq seq, uint32_t end);

/* Compute all its tokens, in chunks that KVSHM_SLOT_ALIGN may shorten. Returns its hit. */
uint32_t prefill(struct kvshm_leader *leader, kvshm_seq seq);

/* The hit that such a prompt would get. */
uint32_t probe(struct kvshm_leader *leader, uint32_t first, uint32_t n_tokens);

/* Commit the oldest step. Each sequence rejects its drafts and samples the token that counts on. */
void commit(struct kvshm_leader *leader);

/* Publish the plan and commit it, with `worker`, if there is one, in between. */
void run_step(struct kvshm_leader *leader, struct kvshm_worker *worker);

/* Take, upload and finish one step. */
const struct kvshm_step *work(struct kvshm_worker *worker);

/* Compute a prompt and free it, which leaves its blocks cached. */
void cache_prompt(struct kvshm_leader *leader, uint32_t first, uint32_t n_tokens);

/* Also audits. */
uint32_t free_blocks(struct kvshm_leader *leader);

const struct kvshm_seq_info *info_of(struct kvshm_leader *leader, kvshm_seq seq);

#define assert_row(leader, seq, group, ...)                                                        \
    check_row(leader, seq, group, (const int32_t[]){__VA_ARGS__},                                  \
              sizeof((const int32_t[]){__VA_ARGS__}))
void check_row(struct kvshm_leader *leader, kvshm_seq seq, uint32_t group, const int32_t *ids,
               size_t bytes);

/* A hash of all of the cache's shared memory, to show that a call changed nothing. */
uint64_t cache_digest(const struct kvshm_leader *leader);

/* The calls of a connector that keeps nothing, though it may say that it saves all. */
void save_all(void *context, const struct kvshm_transfer *transfer,
              const struct kvshm_seq_info *seq, struct kvshm_move *moves);
void save_nothing(void *context, const struct kvshm_transfer *transfer,
                  const struct kvshm_seq_info *seq, struct kvshm_move *moves);
void end_nothing(void *context, const struct kvshm_transfer *transfer,
                 const struct kvshm_move *moves, uint32_t valid_tokens);

/* A name for this process alone. */
const char *test_name(void);
bool object_exists(const char *name, const char *suffix);

/* Whether either object of the group has these bytes anywhere. */
bool objects_contain(const char *name, const char *text);

/* Run body in a child, which the teardown kills if it is still there. */
pid_t spawn(void (*body)(const void *argument), const void *argument);

/* Wait for it. Its exit code, or 128 + the signal that ended it. */
int join(pid_t pid);

/* A child's body: be rank *argument of group test_name(), until it closes. */
void serve_as_rank(const void *argument);

uint32_t next_random(uint64_t *state, uint32_t below);

#endif
