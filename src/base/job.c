/* SPDX-License-Identifier: Apache-2.0 */
/* Reads the variables of each launcher that kvshm knows. docs/hosts.md has them in a table. */
#include "src/base/job.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "src/base/arith.h"
#include "src/base/error.h"
#include "src/base/opts.h"
#include "src/base/sha256.h"

/*
 * The first launcher whose variables are set counts. They are listed innermost first, as in srun
 * starting mpirun starting torchrun, because each passes on the variables of the outer ones. A
 * segment is shared within one host, so these are the local rank and the local size.
 */
static const struct launcher {
    const char *rank;
    const char *n_ranks;
    const char *ids[3]; /* variables that tell this job from others on the host */
    /*
     * The Linux namespace within which those ids are unique. They come from a port or a pid, which
     * a job in another container with the same /dev/shm can have too.
     */
    const char *namespace;
} launchers[] = {
    {"LOCAL_RANK",
     "LOCAL_WORLD_SIZE",
     {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"},
     "/proc/self/ns/net"},
    {"OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     {"PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR"},
     "/proc/self/ns/pid"},
    {"MPI_LOCALRANKID", "MPI_LOCALNRANKS", {NULL}, "/proc/self/ns/pid"},
    /* An sbatch script has SLURM_LOCALID too, but only srun sets the second variable. */
    {"SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE", {"SLURM_JOB_ID", "SLURM_STEP_ID"}, NULL},
};

/* "2(x3),1" stands for three nodes with two tasks each, and a fourth with one. */
static enum kvshm_status read_slurm_list(const char *variable, uint32_t *n_ranks)
{
    const char *text = kvs_env_text(variable);
    uint32_t node = 0;
    enum kvshm_status status = kvs_env_number("SLURM_NODEID", &node);

    for (const char *at = text; !status && strspn(at, "0123456789");) {
        char *end;
        unsigned long n_tasks = strtoul(at, &end, 10);
        unsigned long n_nodes = strncmp(end, "(x", 2) == 0 ? strtoul(end + 2, &end, 10) : 1;

        if (node < n_nodes) {
            *n_ranks = (uint32_t)kvs_min64(n_tasks, KVS_UNKNOWN - 1);
            return KVSHM_OK;
        }
        node -= (uint32_t)n_nodes;
        at = end + strspn(end, "),");
    }
    if (status)
        return status;
    return KVS_FAIL(KVSHM_INVALID, "$%s is \"%.40s\", which has no count for $SLURM_NODEID",
                    variable, text);
}

/*
 * Derive a name on which all processes of the job agree. It starts with "auto-", so a dead job's
 * objects are removed automatically, like those of any generated name.
 */
static void name_after(const struct launcher *launcher, struct kvs_job *job)
{
    struct stat namespace = {0};
    char text[1024];

    if (launcher->namespace)
        stat(launcher->namespace, &namespace);
    snprintf(text, sizeof(text), "%ju ", (uintmax_t) namespace.st_ino);

    size_t ids_at = strlen(text);
    for (size_t i = 0; i < KVS_COUNT(launcher->ids) && launcher->ids[i]; i++)
        if (kvs_env_text(launcher->ids[i]))
            snprintf(text + strlen(text), sizeof(text) - strlen(text), "%zu%s ", i,
                     kvs_env_text(launcher->ids[i]));
    if (!text[ids_at])
        snprintf(text + ids_at, sizeof(text) - ids_at, "%d", getppid());
    snprintf(job->name, sizeof(job->name), KVS_AUTO_PREFIX "%016" PRIx64, kvs_sha256_short(text));
}

/* torchrun gives each process the error file DIR/N/error.json, where N is its true local rank. */
static uint32_t rank_of_error_file(void)
{
    const char *path = kvs_env_text("TORCHELASTIC_ERROR_FILE");
    const char *file = path ? strrchr(path, '/') : NULL;
    const char *digits = file;

    if (!file || strcmp(file, "/error.json") != 0)
        return KVS_UNKNOWN;
    while (digits > path && digits[-1] >= '0' && digits[-1] <= '9')
        digits--;
    if (digits == file || digits == path || digits[-1] != '/')
        return KVS_UNKNOWN;
    return (uint32_t)kvs_min64(strtoul(digits, NULL, 10), KVS_UNKNOWN);
}

/* RANK gives the local rank only if the nodes are of one size. */
static enum kvshm_status rank_among_equal_nodes(struct kvs_job *job)
{
    uint32_t rank = 0;
    uint32_t world_size = 0;
    uint32_t n_nodes = 1;

    if (kvs_env_number("RANK", &rank) || kvs_env_number("WORLD_SIZE", &world_size) ||
        kvs_env_number("GROUP_WORLD_SIZE", &n_nodes))
        return KVSHM_INVALID;
    if (world_size == (uint64_t)n_nodes * job->n_ranks)
        job->rank = rank % job->n_ranks;
    return KVSHM_OK;
}

/*
 * torchrun --virtual-local-rank shows each process one GPU and sets LOCAL_RANK to 0. No variable
 * says that it is on, so what follows must be right without it too.
 */
static enum kvshm_status undo_virtual_rank(struct kvs_job *job)
{
    const char *gpus = kvs_env_text("CUDA_VISIBLE_DEVICES");
    uint32_t rank = rank_of_error_file();

    if (job->rank || job->n_ranks < 2 || !kvs_env_text("TORCHELASTIC_RUN_ID") || !gpus ||
        strchr(gpus, ','))
        return KVSHM_OK;
    if (rank >= job->n_ranks)
        return rank_among_equal_nodes(job);
    job->rank = rank;
    return KVSHM_OK;
}

static enum kvshm_status read_launcher(const struct launcher *launcher, struct kvs_job *job)
{
    enum kvshm_status status = kvs_env_number(launcher->rank, &job->rank);

    name_after(launcher, job);
    job->local_rank = job->rank;
    if (status)
        return status;
    status = strncmp(launcher->n_ranks, "SLURM", 5) == 0
                 ? read_slurm_list(launcher->n_ranks, &job->n_ranks)
                 : kvs_env_number(launcher->n_ranks, &job->n_ranks);
    if (status || launcher != launchers)
        return status;
    job->n_gpu_processes = job->n_ranks;
    return undo_virtual_rank(job);
}

enum kvshm_status kvs_job_read(struct kvs_job *job)
{
    const struct launcher *launcher = launchers;
    enum kvshm_status status = KVSHM_OK;

    *job = (struct kvs_job){KVS_UNKNOWN, KVS_UNKNOWN, KVS_UNKNOWN, 0, ""};
    while (launcher < launchers + KVS_COUNT(launchers) &&
           !(kvs_env_text(launcher->rank) && kvs_env_text(launcher->n_ranks)))
        launcher++;
    if (launcher < launchers + KVS_COUNT(launchers))
        status = read_launcher(launcher, job);

    /* The leader under kvshm run has no rank, even if mpirun started kvshm run. */
    if (kvs_env_text(KVS_ENV_RANKS))
        job->rank = KVS_UNKNOWN;
    if (kvs_env_text(KVS_ENV_NAME))
        snprintf(job->name, sizeof(job->name), "%s", kvs_env_text(KVS_ENV_NAME));
    if (!status)
        status = kvs_env_number(KVS_ENV_RANK, &job->rank);
    return status ? status : kvs_env_number(KVS_ENV_RANKS, &job->n_ranks);
}
