/* SPDX-License-Identifier: Apache-2.0 */
/* --mpi: this process's share of a group that is on several hosts. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "src/cli/common/cli.h"

int find_hosts(struct hosts *hosts, uint32_t host_ranks, uint32_t restarts)
{
    static const char *const pairs[][2] = {{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                           {"PMI_RANK", "PMI_SIZE"},
                                           {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}};
    size_t i = 0;

    if (restarts)
        return FAIL(EXIT_USAGE, "--restart does not work with --mpi: start the whole job again");
    while (i < COUNT(pairs) && !(getenv(pairs[i][0]) && getenv(pairs[i][1])))
        i++;
    if (i == COUNT(pairs))
        return FAIL(EXIT_USAGE, "--mpi needs mpirun or srun, with one process on each host");
    if (!parse_count(pairs[i][1], getenv(pairs[i][1]), 1, INT32_MAX, &hosts->n_hosts) ||
        !parse_count(pairs[i][0], getenv(pairs[i][0]), 0, hosts->n_hosts - 1, &hosts->host))
        return EXIT_USAGE;
    if ((uint64_t)hosts->n_hosts * host_ranks > KVSHM_MAX_RANKS)
        return FAIL(EXIT_USAGE,
                    "%u hosts of %u ranks are more than the %u ranks that a group can have",
                    hosts->n_hosts, host_ranks, KVSHM_MAX_RANKS);
    return EXIT_OK;
}

/* It lies beside this program. In a build folder, libtool keeps this one a level further down. */
static bool find_relay(char path[PATH_MAX])
{
    const char *own = own_program();
    int length = (int)(strrchr(own, '/') - own);

    if (length > 6 && strncmp(own + length - 6, "/.libs", 6) == 0)
        length -= 6;
    snprintf(path, PATH_MAX, "%.*s/kvshm-relay", length, own);
    return access(path, X_OK) == 0;
}

int run_group(const struct kvshm_launch_opts *opts, const struct hosts *hosts,
              struct group_result *result)
{
    struct kvshm_launch_opts own = *opts;
    char name[2 * KVSHM_MAX_NAME];
    char path[PATH_MAX];
    char host_ranks[16];

    if (!hosts->n_hosts)
        return run_to_end(opts, result);
    if (!find_relay(path))
        return FAIL(EXIT_USAGE,
                    "--mpi needs %s, which is built where there is MPI (Debian: libopenmpi-dev)",
                    path);
    snprintf(host_ranks, sizeof(host_ranks), "%u", own.n_ranks);
    own.relay_argv = (char *[]){path, host_ranks, NULL};
    own.first_rank = hosts->host * own.n_ranks;
    own.group_ranks = hosts->n_hosts * own.n_ranks;
    if (hosts->host)
        own.leader_argv = NULL;
    if (hosts->host && own.name) { /* several "hosts" can share one /dev/shm */
        snprintf(name, sizeof(name), "%s.host%u", opts->name, hosts->host);
        own.name = name;
    }

    int status = run_to_end(&own, result);
    if (!status)
        result->hosts = *hosts;
    return status;
}
