/* SPDX-License-Identifier: Apache-2.0 */
/* Other launchers' variables. tests/cli/hosts.sh and scripts/check-engines run the real ones. */
#include "src/base/job.h"
#include "tests/support/support.h"
#include "workers/worker.h"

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

/* The second of three nodes with 3, 2 and 1 processes. */
#define VIRTUAL        "LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none CUDA_VISIBLE_DEVICES=1 "
#define ERRORS(folder) "TORCHELASTIC_ERROR_FILE=/tmp/7/attempt_0/" folder "/error.json "

TEST(torchruns_virtual_local_rank_chooses_the_gpu_but_not_the_rank)
{
    assert_place(VIRTUAL ERRORS("1") "RANK=4", 1, 2);
    assert_int_equal(job.local_rank, 0);
    assert_place(VIRTUAL ERRORS("0") "RANK=3", 0, 2);
    assert_place(VIRTUAL ERRORS("1") "RANK=4 KVSHM_RANK=5 KVSHM_RANKS=6", 5, 6);
}

#define EQUAL_NODES "WORLD_SIZE=6 GROUP_WORLD_SIZE=3 "

TEST(without_a_usable_error_file_only_equal_nodes_give_the_rank)
{
    assert_place(VIRTUAL EQUAL_NODES "TORCHELASTIC_ERROR_FILE= RANK=3", 1, 2);
    assert_place(VIRTUAL EQUAL_NODES "TORCHELASTIC_ERROR_FILE= RANK=4", 0, 2);
    assert_place(VIRTUAL EQUAL_NODES ERRORS("2") "RANK=3", 1, 2);
    assert_place(VIRTUAL EQUAL_NODES ERRORS("node0") "RANK=3", 1, 2);
    assert_place(VIRTUAL "WORLD_SIZE=5 GROUP_WORLD_SIZE=2 RANK=3", 0, 2);
    assert_status(read_in(VIRTUAL "RANK=x"), KVSHM_INVALID);
    assert_error_has("$RANK");
}

TEST(a_true_local_rank_of_zero_stays)
{
    assert_place(VIRTUAL EQUAL_NODES "RANK=3 CUDA_VISIBLE_DEVICES=0,1", 0, 2);
    assert_place(VIRTUAL EQUAL_NODES "RANK=3 CUDA_VISIBLE_DEVICES=", 0, 2);
    assert_place(VIRTUAL EQUAL_NODES "RANK=3 TORCHELASTIC_RUN_ID=", 0, 2);
    assert_place(VIRTUAL ERRORS("1") "RANK=4 LOCAL_WORLD_SIZE=1", 0, 1);
}

/* The number from which an explicit rank of a group of four would choose its GPU. */
static uint32_t gpu_of(int rank, const char *variables)
{
    struct kvshm_leader *leader =
        open_group((struct kvshm_leader_opts){.n_ranks = 4, .name = test_name()},
                   (struct kvshm_pool_opts){.n_blocks = 8, .max_seq_tokens = 16});

    read_in(variables);

    uint32_t number = attach(leader, rank, "host")->device.local_rank;
    close_all(NULL);
    clearenv();
    return number;
}

TEST(an_explicit_rank_takes_the_gpu_that_the_launcher_meant_for_its_process)
{
    clearenv();
    assert_int_equal(gpu_of(1, "LOCAL_RANK=5 LOCAL_WORLD_SIZE=8"), 5);
    assert_int_equal(gpu_of(3, "LOCAL_RANK=0 LOCAL_WORLD_SIZE=4"), 0);
    assert_int_equal(gpu_of(1, "MPI_LOCALRANKID=5 MPI_LOCALNRANKS=8"), 5);
    assert_int_equal(gpu_of(3, "KVSHM_RANK=3 KVSHM_RANKS=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2"), 1);
}

TEST(the_ranks_of_a_process_that_has_several_take_a_gpu_each)
{
    clearenv();
    assert_int_equal(gpu_of(2, ""), 2);
    assert_int_equal(gpu_of(2, "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1"), 2);
    assert_int_equal(gpu_of(1, "LOCAL_RANK=0 LOCAL_WORLD_SIZE=2"), 1);
    assert_int_equal(gpu_of(3, "LOCAL_RANK=1 LOCAL_WORLD_SIZE=2"), 3);
    for (int rank = 0; rank < 4; rank++) /* each task is an engine that starts its own ranks */
        assert_int_equal(gpu_of(rank, SRUN), rank);
}

TEST(a_bad_variable_stops_only_a_rank_that_needs_the_launcher)
{
    struct kvshm_worker *worker;

    clearenv();
    assert_int_equal(gpu_of(2, "LOCAL_RANK=-1 LOCAL_WORLD_SIZE=4"), 2);
    assert_int_equal(gpu_of(2, "LOCAL_RANK=1 LOCAL_WORLD_SIZE=all"), 2);
    read_in("LOCAL_RANK=-1 LOCAL_WORLD_SIZE=4");
    assert_status(kvshm_worker_attach(NULL, 2, NULL, 0, &worker), KVSHM_INVALID);
    assert_error_has("$LOCAL_RANK");
    read_in("LOCAL_RANK=1 LOCAL_WORLD_SIZE=4");
    assert_status(kvshm_worker_attach(test_name(), 2, NULL, 1, &worker), KVSHM_TIMED_OUT);
    assert_error_has("there is no such group");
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
        CASE(torchruns_virtual_local_rank_chooses_the_gpu_but_not_the_rank),
        CASE(without_a_usable_error_file_only_equal_nodes_give_the_rank),
        CASE(a_true_local_rank_of_zero_stays),
        CASE(an_explicit_rank_takes_the_gpu_that_the_launcher_meant_for_its_process),
        CASE(the_ranks_of_a_process_that_has_several_take_a_gpu_each),
        CASE(a_bad_variable_stops_only_a_rank_that_needs_the_launcher),
        CASE(slurms_list_is_read_at_this_node),
        CASE(a_jobs_ranks_agree_on_a_name_that_is_no_other_jobs),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
