/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A process's rank and its worker group's name and size, from the environment variables of kvshm
 * run, torchrun, Open MPI, MPICH or Slurm.
 */
#ifndef KVS_BASE_JOB_H
#define KVS_BASE_JOB_H

#include <kvshm/types.h>

#define KVS_UNKNOWN UINT32_MAX

struct kvs_job {
    uint32_t rank; /* these three may be KVS_UNKNOWN */
    uint32_t n_ranks;
    uint32_t local_rank; /* as the launcher gives it, for choosing a GPU */
    /* The local size if each process is meant for one GPU, as torchrun's are. Otherwise zero. */
    uint32_t n_gpu_processes;
    char name[KVSHM_MAX_NAME + 2]; /* unchecked; empty if the environment gives none */
};

/* KVSHM_INVALID: a variable does not hold a number. The message names it. */
enum kvshm_status kvs_job_read(struct kvs_job *job);

#endif
