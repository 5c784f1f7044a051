/* SPDX-License-Identifier: Apache-2.0 */
/* Builds the members' environment. All memory is allocated before the supervisor is forked. */
#include "src/launch/environment.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "src/base/arith.h"
#include "src/base/error.h"
#include "src/base/opts.h"

enum {
    VARIABLE_BYTES = 32 + KVSHM_MAX_NAME
};

/* kvshm's variables, and then those that torchrun would set. */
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

enum kvshm_status kvs_environment_init(struct kvs_environment *environment, bool may_restart)
{
    static char recovery[] = KVS_ENV_RECOVERY "=300000";
    size_t n = 0;

    while (environ && environ[n])
        n++;
    environment->n_inherited = 0;
    environment->entries = calloc(n + KVS_COUNT(variables) + 2, sizeof(*environment->entries));
    if (!environment->entries)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    for (size_t i = 0; i < n; i++)
        if (!is_set_by_launcher(environ[i]))
            environment->entries[environment->n_inherited++] = environ[i];
    if (may_restart && !getenv(KVS_ENV_RECOVERY))
        environment->entries[environment->n_inherited++] = recovery;
    return KVSHM_OK;
}

void kvs_environment_destroy(struct kvs_environment *environment)
{
    free(environment->entries);
    environment->entries = NULL;
}

void kvs_environment_exec(const struct kvs_environment *environment,
                          const struct kvs_member_place *place, char *const *argv)
{
    const uint32_t numbers[] = {[RANK_COUNT] = place->group_ranks,
                                [OWN_RANK] = (uint32_t)place->rank,
                                [LOCAL_COUNT] = place->n_ranks,
                                [LOCAL_RANK] = (uint32_t)place->rank - place->first_rank};
    char texts[KVS_COUNT(variables)][VARIABLE_BYTES];
    char **next = environment->entries + environment->n_inherited;

    for (size_t i = 0; i < KVS_COUNT(variables); i++) {
        if (variables[i].ranks_only && place->rank < 0)
            continue;
        if (variables[i].value == GROUP_NAME)
            snprintf(texts[i], VARIABLE_BYTES, "%s=%s", variables[i].name, place->group_name);
        else
            snprintf(texts[i], VARIABLE_BYTES, "%s=%u", variables[i].name,
                     numbers[variables[i].value]);
        *next++ = texts[i];
    }
    execvpe(argv[0], argv, environment->entries);
}
