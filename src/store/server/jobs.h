/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The server's main thread never waits for a disk or a network. It hands jobs to threads, through a
 * queue for each sort of work, and later takes them back. A thread touches only its jobs and the
 * bytes that they name, and never changes an index.
 */
#ifndef KVS_STORE_SERVER_JOBS_H
#define KVS_STORE_SERVER_JOBS_H

#include <pthread.h>

#include "src/store/index/store_index.h"

#define KVS_MAX_BATCH_JOBS 256U
#define KVS_MAX_THREADS    16U

enum kvs_job_type {
    KVS_JOB_READ,  /* from the disk */
    KVS_JOB_WRITE, /* to it */
    KVS_JOB_FLUSH, /* of its index */
    KVS_JOB_PROBE, /* whether the remote has an object */
    KVS_JOB_GET,
    KVS_JOB_PUT,
    KVS_JOB_TYPES
};

enum kvs_job_outcome {
    KVS_JOB_DONE,
    KVS_JOB_MISSED,  /* the object was not at its source, or has left it meanwhile */
    KVS_JOB_CORRUPT, /* its bytes failed their checksum */
    KVS_JOB_REFUSED, /* the tier has answered with an error */
    KVS_JOB_FAILED,  /* the remote has not answered */
};

struct kvs_job {
    struct kvs_job *next;
    enum kvs_job_type type;
    enum kvs_job_outcome outcome;
    char *why; /* the last job of a batch that failed may have a message, which it owns */

    struct kvs_object_name name;
    struct kvs_found in_memory;
    struct kvs_found on_disk;
    uint64_t checksum;
    struct kvs_disk_flush *flush;

    /* For a fetch: whom to tell, and the other fetches of the same object. */
    _Atomic uint32_t *counter;
    uint32_t client;
    struct kvs_job *followers;
};

struct kvs_job_list {
    struct kvs_job *first;
    struct kvs_job *last;
};

void kvs_job_list_add(struct kvs_job_list *list, struct kvs_job *job);

/* NULL if it is empty. */
struct kvs_job *kvs_job_list_take(struct kvs_job_list *list);

/* What the threads of one queue do. */
struct kvs_job_runner {
    uint32_t n_threads;
    uint64_t batch_bytes; /* a batch ends once it has this much */
    /* Whether `job` may join a batch that ends with `last`. Default: any may. */
    bool (*joins)(const struct kvs_job *last, const struct kvs_job *job);
    /* Set each job's outcome. *state is the thread's own, and NULL at first. */
    void (*run)(const void *context, void **state, struct kvs_job **jobs, uint32_t n_jobs);
    void (*free_state)(void *state); /* may be NULL */
};

struct kvs_job_queue {
    struct kvs_jobs *jobs;
    const struct kvs_job_runner *runner;
    struct kvs_job_list unsent; /* the main thread's own */
    struct kvs_job_list waiting;
    pthread_cond_t has_work;
    pthread_t threads[KVS_MAX_THREADS];
    uint32_t n_threads;
};

struct kvs_jobs {
    pthread_mutex_t mutex; /* guards the `waiting` lists, `done` and `is_stopping` */
    struct kvs_job_queue queues[KVS_JOB_TYPES];
    struct kvs_job_list done;
    bool is_stopping;
    _Atomic bool has_done;
    struct kvs_wakeup *wakeup; /* of the main thread */
    const void *context;
    uint64_t n_open; /* made and not yet freed */
};

void kvs_jobs_init(struct kvs_jobs *jobs, struct kvs_wakeup *wakeup, const void *context);

/* Start the threads for one type of job. They block all signals. */
enum kvshm_status kvs_jobs_start(struct kvs_jobs *jobs, enum kvs_job_type type,
                                 const struct kvs_job_runner *runner);

/* Wait for the running batches. The jobs that have not run come back as missed. */
void kvs_jobs_stop(struct kvs_jobs *jobs);

/* NULL if there are too many already. */
struct kvs_job *kvs_job_new(struct kvs_jobs *jobs, const struct kvs_object_name *name);
void kvs_job_free(struct kvs_jobs *jobs, struct kvs_job *job);

/* The job reaches its threads at the next kvs_jobs_exchange(). */
void kvs_jobs_submit(struct kvs_jobs *jobs, struct kvs_job *job, enum kvs_job_type type);

/* Pass on what was submitted, and return what is done. */
struct kvs_job_list kvs_jobs_exchange(struct kvs_jobs *jobs);

#endif
