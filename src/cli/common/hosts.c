/* SPDX-License-Identifier: Apache-2.0 */
/* Reads this process's host number and the count of hosts from the MPI launcher's variables. */
#include "src/cli/common/hosts.h"

#include <stdlib.h>

#include <kvshm/kvshm.h>

#include "src/cli/common/errors.h"
#include "src/cli/common/memory.h"
#include "src/cli/common/options.h"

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
