/* SPDX-License-Identifier: Apache-2.0 */
/*
 * SIGKILLs at random moments, start-up and recovery included, over the leader and the ranks of a
 * replay with --restart, and over its store's server. Each replay must serve every request once,
 * and leave nothing behind.
 *
 * $KVSHM_TEST_KILLS sets the number of kills, and $KVSHM_TEST_SEED their timing.
 */
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>

#include "tests/store/stores.h"

enum {
    DEFAULT_KILLS = 120,
    KILLS_PER_REPLAY = 40,
    MAX_MEMBERS = 8
};

static const char *const mixes[] = {
    "--blocks 600",
    "--blocks 900 --group full --group window=200 --host-blocks 8k --events 1k",
    "--blocks 900 --group full --group mamba,block-size=64 --hash-size 8 --draft-tokens 2",
    "--blocks 900 -n 4 --stages 2 --group full --group window=200,stage=1 --host-blocks 8k",
};

/* They share one store, which holds far less than they save. */
static const char *const store_mixes[] = {
    "--blocks 600",
    "--blocks 900 --stages 3 --group full --group window=200,stage=1 --events 1k",
    "--blocks 900 --group full --group mamba,block-size=64 --hash-size 8 --draft-tokens 2",
};

struct tally {
    uint64_t n_killed; /* members */
    uint64_t n_leaders;
    uint64_t n_restarts;
    uint64_t n_servers;
    uint64_t loaded_tokens;
};

static struct tally tally;
static pid_t server; /* or zero */
static uint64_t random_state;
static int output[2];

static void replay(const void *options)
{
    char command[512];

    snprintf(command, sizeof(command),
             "exec ./kvshm replay --synthetic chat --limit 120 -n 3 --max-seqs 12 --batch-tokens "
             "400 --device host --json --name %s %s 2>&1",
             test_name(), (const char *)options);
    dup2(output[1], STDOUT_FILENO);
    execl("/bin/sh", "sh", "-c", command, NULL);
    _exit(127);
}

/* Find the leader and the ranks, which alone have this test's name in their environment. */
static int find_members(pid_t members[MAX_MEMBERS])
{
    static char environment[1 << 16];
    char wanted[128];
    int wanted_bytes = 1 + snprintf(wanted, sizeof(wanted), "KVSHM_NAME=%s", test_name());
    DIR *proc = opendir("/proc");
    int n = 0;

    for (const struct dirent *entry; n < MAX_MEMBERS && (entry = readdir(proc));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        char path[64];

        snprintf(path, sizeof(path), "/proc/%d/environ", pid);

        int fd = pid > 0 ? open(path, O_RDONLY) : -1;
        if (fd < 0)
            continue;

        ssize_t bytes = read(fd, environment, sizeof(environment));
        close(fd);
        if (bytes > 0 && memmem(environment, bytes, wanted, wanted_bytes))
            members[n++] = pid;
    }
    closedir(proc);
    return n;
}

static uint64_t figure(const char *text, const char *key)
{
    char quoted[64];

    snprintf(quoted, sizeof(quoted), "\"%s\": ", key);
    check_text(text, quoted, __FILE__, __LINE__);
    return strtoull(strstr(text, quoted) + strlen(quoted), NULL, 10);
}

static void run_server(const void *unused)
{
    (void)unused;
    dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO);
    execl("./kvshm", "kvshm", "store", "serve", test_name(), "--memory", "8M", "--disk",
          test_folder(), "--disk-size", "32M", NULL);
    _exit(127);
}

/* The next kill may find the new one still starting. Now and then the shared memory goes too. */
static void replace_server(void)
{
    assert_int_equal(kill(server, SIGKILL), 0);
    assert_int_equal(join(server), 128 + SIGKILL);
    if (next_random(&random_state, 8) == 0)
        kvshm_store_remove(test_name());
    server = spawn(run_server, NULL);
    tally.n_servers++;
}

/* Half the kills follow the last one at once, and so fall into its recovery. */
static void kill_members(pid_t launcher, int n_kills)
{
    siginfo_t info = {0};

    while (n_kills && waitid(P_PID, launcher, &info, WEXITED | WNOHANG | WNOWAIT) == 0 &&
           !info.si_pid) {
        pid_t members[MAX_MEMBERS];

        usleep(next_random(&random_state, next_random(&random_state, 2) ? 4000 : 60000));

        if (server && next_random(&random_state, 4) == 0) {
            replace_server();
            n_kills--;
            continue;
        }

        int n = find_members(members);
        n_kills -= n && kill(members[next_random(&random_state, n)], SIGKILL) == 0;
    }
}

/* Its output ends only when every process that has the pipe is gone, so an orphan is a hang. */
static const char *run_replay(const char *mix, int n_kills)
{
    static char text[1 << 16];
    char options[256];
    size_t bytes = 0;
    ssize_t got;

    snprintf(options, sizeof(options), n_kills ? "%s --restart 1k --step-time 0.2" : "%s", mix);
    assert_int_equal(pipe2(output, O_CLOEXEC), 0);

    pid_t launcher = spawn(replay, options);
    close(output[1]);
    kill_members(launcher, n_kills);
    alarm(PATIENCE_MS / 1000);
    while ((got = read(output[0], text + bytes, sizeof(text) - 1 - bytes)) > 0)
        bytes += got;
    alarm(0);
    close(output[0]);
    text[bytes] = '\0';
    if (join(launcher) != 0)
        fail_msg("the replay failed:\n%s", text + (bytes > 900 ? bytes - 900 : 0));
    assert_false(object_exists(test_name(), "") || object_exists(test_name(), ".sync"));
    assert_int_equal(find_members((pid_t[MAX_MEMBERS]){0}), 0);
    return text;
}

static uint64_t count(const char *text, const char *part)
{
    uint64_t n = 0;

    for (; (text = strstr(text, part)); text++)
        n++;
    return n;
}

/* Run the mixes in turn, each with `more` options, until there have been enough kills. */
static void soak(const char *const *options, size_t n_mixes, const char *more)
{
    const char *kills = getenv("KVSHM_TEST_KILLS");
    const char *seed = getenv("KVSHM_TEST_SEED");
    uint64_t n_wanted = kills ? strtoull(kills, NULL, 10) : DEFAULT_KILLS;
    const char *calm = run_replay(mixes[0], 0);
    uint64_t prompt_tokens = figure(calm, "prompt_tokens");
    uint64_t output_tokens = figure(calm, "output_tokens");

    random_state = seed ? strtoull(seed, NULL, 10) : 1;
    tally = (struct tally){0};
    for (size_t i = 0; tally.n_killed + tally.n_servers < n_wanted || i < n_mixes; i++) {
        const char *text = run_replay(TEXT("%s %s", options[i % n_mixes], more), KILLS_PER_REPLAY);

        assert_int_equal(figure(text, "completed"), 120);
        assert_int_equal(figure(text, "prompt_tokens"), prompt_tokens);
        assert_int_equal(figure(text, "output_tokens"), output_tokens);
        assert_int_equal(figure(text, "mismatches") + figure(text, "leaked_blocks"), 0);
        assert_true(figure(text, "restarts") > 0);
        tally.n_killed += count(text, "by signal 9");
        tally.n_leaders += count(text, "kvshm: the leader (pid");
        tally.n_restarts += figure(text, "restarts");
        tally.loaded_tokens += figure(text, "loaded_tokens");
    }
    print_message("%lu kills of members and %lu of the server; %lu restarts, %lu of them of the "
                  "leader; %lu tokens loaded\n",
                  tally.n_killed, tally.n_servers, tally.n_restarts, tally.n_leaders,
                  tally.loaded_tokens);
    assert_true(tally.n_leaders > 0 && tally.n_leaders < tally.n_restarts && tally.loaded_tokens);
}

TEST(every_request_completes_once_whoever_is_killed_and_whenever)
{
    soak(mixes, COUNT(mixes), "");
}

static bool is_served(void)
{
    const struct kvshm_store_report *report;
    bool is_serving = kvshm_store_inspect(test_name(), &report) == KVSHM_OK && report->is_serving;

    kvshm_store_report_free(report);
    return is_serving;
}

TEST(so_it_does_on_a_shared_store_which_is_left_whole_and_with_nothing_reserved)
{
    server = spawn(run_server, NULL);
    soak(store_mixes, COUNT(store_mixes), TEXT("--store %s --model-id soak", test_name()));
    assert_true(tally.n_servers > 0);
    assert_eventually(is_served());
    assert_eventually(!report_of(test_name())->reserved_objects);
    assert_int_equal(report_of(test_name())->n_clients, 0);
    assert_int_equal(report_of(test_name())->disk.corrupt_objects, 0);
    assert_ok(kvshm_store_check(test_name(), NULL));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(every_request_completes_once_whoever_is_killed_and_whenever),
        STORE_CASE(so_it_does_on_a_shared_store_which_is_left_whole_and_with_nothing_reserved),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
