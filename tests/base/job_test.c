/* SPDX-License-Identifier: Apache-2.0 */
/* Other launchers' variables. tests/cli/hosts.sh and scripts/check-engines run the real ones. */
#include "src/base/job.h"
#include "tests/support/support.h"

#define TORCHRUN "LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 RANK=5 WORLD_SIZE=8 MASTER_PORT=29500 "
#define OPEN_MPI "OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_NAMESPACE=7 "
#define SBATCH   "SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0 "
#define SRUN     SBATCH "SLURM_STEP_ID=0 SLURM_LOCALID=3 SLURM_STEP_TASKS_PER_NODE=4(x3),5,6(x2) "

static struct kvs_job job;

static enum kvshm_status read_in(const char *variables)
{
    static char text[1024];

    clearenv();
    snprintf(text, sizeof(text), "%s", variables);
    for (char *rest = text, *word; (word = strtok_r(rest, " ", &rest));)
        putenv(word);
    return kvs_job_read(&job);
}

static void assert_place(const char *variables, uint32_t rank, uint32_t n_ranks)
{
    assert_ok(read_in(variables));
    assert_int_equal(job.rank, rank);
    assert_int_equal(job.n_ranks, n_ranks);
}

TEST(the_innermost_launcher_gives_both_the_local_rank_and_the_local_size)
{
    assert_place(SRUN OPEN_MPI TORCHRUN "KVSHM_RANK=6 KVSHM_RANKS=7", 6, 7);
    assert_place(SRUN OPEN_MPI TORCHRUN, 1, 2);
    assert_place(SRUN OPEN_MPI "LOCAL_RANK=0", 2, 3);
    assert_place(SRUN "MPI_LOCALRANKID=1 MPI_LOCALNRANKS=9", 1, 9);
    assert_place(SRUN, 3, 4);
    assert_place(SBATCH, KVS_UNKNOWN, KVS_UNKNOWN);
    assert_string_equal(job.name, "");
    assert_place(OPEN_MPI "KVSHM_RANKS=7", KVS_UNKNOWN, 7);
}

TEST(slurms_list_is_read_at_this_node)
{
    assert_place(SRUN "SLURM_NODEID=2", 3, 4);
    assert_place(SRUN "SLURM_NODEID=3", 3, 5);
    assert_place(SRUN "SLURM_NODEID=5", 3, 6);
    assert_status(read_in(SRUN "SLURM_NODEID=6"), KVSHM_INVALID);
    assert_status(read_in(SRUN "SLURM_STEP_TASKS_PER_NODE=many"), KVSHM_INVALID);
    assert_error_has("$SLURM_STEP_TASKS_PER_NODE is \"many\"");
}

TEST(a_jobs_ranks_agree_on_a_name_that_is_no_other_jobs)
{
    assert_ok(read_in(TORCHRUN "TORCHELASTIC_RUN_ID=none"));

    const struct kvs_job first = job;
    assert_ok(read_in(TORCHRUN "TORCHELASTIC_RUN_ID=none LOCAL_RANK=0"));
    assert_string_equal(job.name, first.name);
    assert_ok(read_in(TORCHRUN "TORCHELASTIC_RUN_ID=none MASTER_PORT=29501"));
    assert_string_not_equal(job.name, first.name);
    assert_ok(read_in(TORCHRUN "KVSHM_NAME=chat"));
    assert_string_equal(job.name, "chat");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(the_innermost_launcher_gives_both_the_local_rank_and_the_local_size),
        CASE(slurms_list_is_read_at_this_node),
        CASE(a_jobs_ranks_agree_on_a_name_that_is_no_other_jobs),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
