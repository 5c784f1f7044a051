/* SPDX-License-Identifier: Apache-2.0 */
/* One member's environment and start. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "src/base/arith.h"
#include "src/base/error.h"
#include "src/base/opts.h"
#include "src/launch/supervisor.h"

enum {
    VARIABLE_BYTES = 32 + KVSHM_MAX_NAME
};

/* Ours, then the same under torchrun's names. */
static const struct {
    const char *name;
    enum {
        GROUP_NAME,
        RANK_COUNT,
        OWN_RANK,
        LOCAL_COUNT,
        LOCAL_RANK
    } value;
    bool ranks_only;
} variables[] = {
    {KVS_ENV_NAME, GROUP_NAME, false},       {KVS_ENV_RANKS, RANK_COUNT, false},
    {KVS_ENV_RANK, OWN_RANK, true},          {"RANK", OWN_RANK, true},
    {"LOCAL_RANK", LOCAL_RANK, true},        {"WORLD_SIZE", RANK_COUNT, true},
    {"LOCAL_WORLD_SIZE", LOCAL_COUNT, true},
};

static bool is_set_by_launcher(const char *entry)
{
    for (size_t i = 0; i < KVS_COUNT(variables); i++) {
        size_t length = strlen(variables[i].name);

        if (strncmp(entry, variables[i].name, length) == 0 && entry[length] == '=')
            return true;
    }
    return false;
}

char *const *kvs_launch_spec_argv(const struct kvs_launch_spec *spec, int32_t rank)
{
    if (rank == KVSHM_THE_RELAY && spec->relay_argv)
        return spec->relay_argv;
    return rank < 0 ? spec->leader_argv : spec->rank_argv;
}

enum kvshm_status kvs_launch_spec_make_env(struct kvs_launch_spec *spec)
{
    static char recovery[] = KVS_ENV_RECOVERY "=300000";
    size_t n = 0;

    while (environ && environ[n])
        n++;
    spec->env = calloc(n + KVS_COUNT(variables) + 2, sizeof(*spec->env));
    if (!spec->env)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    for (size_t i = 0; i < n; i++)
        if (!is_set_by_launcher(environ[i]))
            spec->env[spec->n_env++] = environ[i];
    if (spec->restarts && !getenv(KVS_ENV_RECOVERY))
        spec->env[spec->n_env++] = recovery;
    return KVSHM_OK;
}

void kvs_launch_spec_free_env(struct kvs_launch_spec *spec)
{
    free(spec->env);
    spec->env = NULL;
}

/* Standard input goes to whoever leads. Shared among all, each would get random pieces. */
static bool set_input(const struct kvs_launch_spec *spec, int32_t rank)
{
    if (spec->passes_input && rank == (spec->leader_argv ? KVSHM_THE_LEADER : 0))
        return true;

    int null = open("/dev/null", O_RDONLY);
    return null == STDIN_FILENO ||
           (null >= 0 && dup2(null, STDIN_FILENO) == STDIN_FILENO && close(null) == 0);
}

/* Returns only if it fails. */
static void become_member(const struct kvs_launch_spec *spec, int32_t rank, pid_t pgid,
                          pid_t supervisor)
{
    char texts[KVS_COUNT(variables)][VARIABLE_BYTES];
    char *const *argv = kvs_launch_spec_argv(spec, rank);
    const uint32_t numbers[] = {[RANK_COUNT] = spec->group_ranks,
                                [OWN_RANK] = (uint32_t)rank,
                                [LOCAL_COUNT] = spec->n_ranks,
                                [LOCAL_RANK] = (uint32_t)rank - spec->first_rank};
    char **env = spec->env + spec->n_env;
    sigset_t none;

    /* A keeper that died before the prctl() would have sent nothing. */
    if ((setpgid(0, pgid) != 0 && setpgid(0, 0) != 0) || prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 ||
        getppid() != supervisor || !set_input(spec, rank))
        return;

    for (size_t i = 0; i < KVS_COUNT(variables); i++) {
        if (variables[i].ranks_only && rank < 0)
            continue;
        if (variables[i].value == GROUP_NAME)
            snprintf(texts[i], VARIABLE_BYTES, "%s=%s", variables[i].name, spec->name.text);
        else
            snprintf(texts[i], VARIABLE_BYTES, "%s=%u", variables[i].name,
                     numbers[variables[i].value]);
        *env++ = texts[i];
    }

    /* A signal that the launcher ignores would otherwise be lost on its way to us. */
    for (int signo = 1; signo < NSIG; signo++)
        signal(signo, SIG_DFL);
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    execvpe(argv[0], argv, spec->env);
}

int kvs_member_start(const struct kvs_launch_spec *spec, int32_t rank, pid_t pgid, pid_t *pid)
{
    pid_t supervisor = getpid();
    int failure[2]; /* exec closes it; a failure writes errno into it */
    int error = 0;

    if (pipe2(failure, O_CLOEXEC) != 0)
        return errno;

    pid_t child = fork();
    if (child == 0) {
        become_member(spec, rank, pgid, supervisor);
        error = errno;
        _exit(write(failure[1], &error, sizeof(error)) == sizeof(error) ? 127 : 126);
    }
    if (child < 0)
        error = errno;
    close(failure[1]);
    if (child > 0 && read(failure[0], &error, sizeof(error)) != sizeof(error))
        *pid = child;
    close(failure[0]);
    return error;
}
