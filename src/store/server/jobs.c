/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/server/jobs.h"

#include <signal.h>
#include <stdlib.h>

#include "src/base/error.h"

#define MAX_OPEN_JOBS (1U << 18)

void kvs_job_list_add(struct kvs_job_list *list, struct kvs_job *job)
{
    job->next = NULL;
    *(list->first ? &list->last->next : &list->first) = job;
    list->last = job;
}

struct kvs_job *kvs_job_list_take(struct kvs_job_list *list)
{
    struct kvs_job *job = list->first;

    if (job)
        list->first = job->next;
    return job;
}

static void move_all(struct kvs_job_list *from, struct kvs_job_list *to)
{
    if (!from->first)
        return;
    *(to->first ? &to->last->next : &to->first) = from->first;
    to->last = from->last;
    from->first = NULL;
}

static uint32_t take_batch(struct kvs_job_queue *queue, struct kvs_job **batch)
{
    const struct kvs_job_runner *runner = queue->runner;
    uint64_t bytes = 0;
    uint32_t n = 0;

    do {
        batch[n] = kvs_job_list_take(&queue->waiting);
        bytes += batch[n++]->name.bytes;
    } while (queue->waiting.first && n < KVS_MAX_BATCH_JOBS && bytes < runner->batch_bytes &&
             (!runner->joins || runner->joins(batch[n - 1], queue->waiting.first)));
    return n;
}

static void *work(void *argument)
{
    struct kvs_job_queue *queue = argument;
    struct kvs_jobs *jobs = queue->jobs;
    struct kvs_job *batch[KVS_MAX_BATCH_JOBS];
    void *state = NULL;

    pthread_mutex_lock(&jobs->mutex);
    while (!jobs->is_stopping) {
        if (!queue->waiting.first) {
            pthread_cond_wait(&queue->has_work, &jobs->mutex);
            continue;
        }

        uint32_t n = take_batch(queue, batch);
        if (queue->waiting.first) /* each thread wakes the next, so none wakes in vain */
            pthread_cond_signal(&queue->has_work);
        pthread_mutex_unlock(&jobs->mutex);
        queue->runner->run(jobs->context, &state, batch, n);

        pthread_mutex_lock(&jobs->mutex);
        for (uint32_t i = 0; i < n; i++)
            kvs_job_list_add(&jobs->done, batch[i]);
        atomic_store(&jobs->has_done, true);
        pthread_mutex_unlock(&jobs->mutex);
        kvs_wakeup_signal(jobs->wakeup);
        pthread_mutex_lock(&jobs->mutex);
    }
    pthread_mutex_unlock(&jobs->mutex);
    if (queue->runner->free_state)
        queue->runner->free_state(state);
    return NULL;
}

void kvs_jobs_init(struct kvs_jobs *jobs, struct kvs_wakeup *wakeup, const void *context)
{
    *jobs =
        (struct kvs_jobs){.mutex = PTHREAD_MUTEX_INITIALIZER, .wakeup = wakeup, .context = context};
    for (size_t type = 0; type < KVS_JOB_TYPES; type++)
        jobs->queues[type] =
            (struct kvs_job_queue){.jobs = jobs, .has_work = PTHREAD_COND_INITIALIZER};
}

enum kvshm_status kvs_jobs_start(struct kvs_jobs *jobs, enum kvs_job_type type,
                                 const struct kvs_job_runner *runner)
{
    struct kvs_job_queue *queue = &jobs->queues[type];
    sigset_t all;
    sigset_t before;
    int error = 0;

    queue->runner = runner;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (queue->n_threads < runner->n_threads &&
           !(error = pthread_create(&queue->threads[queue->n_threads], NULL, work, queue)))
        queue->n_threads++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error ? KVS_FAIL_OS(error, "cannot start a thread") : KVSHM_OK;
}

void kvs_jobs_stop(struct kvs_jobs *jobs)
{
    pthread_mutex_lock(&jobs->mutex);
    jobs->is_stopping = true;
    pthread_mutex_unlock(&jobs->mutex);
    for (struct kvs_job_queue *queue = jobs->queues; queue < jobs->queues + KVS_JOB_TYPES;
         queue++) {
        pthread_cond_broadcast(&queue->has_work);
        while (queue->n_threads)
            pthread_join(queue->threads[--queue->n_threads], NULL);
    }
}

struct kvs_job *kvs_job_new(struct kvs_jobs *jobs, const struct kvs_object_name *name)
{
    struct kvs_job *job = jobs->n_open < MAX_OPEN_JOBS ? calloc(1, sizeof(*job)) : NULL;

    if (job) {
        job->name = *name;
        jobs->n_open++;
    }
    return job;
}

void kvs_job_free(struct kvs_jobs *jobs, struct kvs_job *job)
{
    jobs->n_open--;
    free(job->why);
    free(job);
}

void kvs_jobs_submit(struct kvs_jobs *jobs, struct kvs_job *job, enum kvs_job_type type)
{
    free(job->why);
    job->why = NULL;
    job->type = type;
    job->outcome = KVS_JOB_MISSED;
    kvs_job_list_add(&jobs->queues[type].unsent, job);
}

struct kvs_job_list kvs_jobs_exchange(struct kvs_jobs *jobs)
{
    struct kvs_job_list done = {0};

    pthread_mutex_lock(&jobs->mutex);
    move_all(&jobs->done, &done);
    atomic_store(&jobs->has_done, false);
    for (struct kvs_job_queue *queue = jobs->queues; queue < jobs->queues + KVS_JOB_TYPES;
         queue++) {
        if (queue->unsent.first)
            pthread_cond_signal(&queue->has_work);
        move_all(&queue->unsent, &queue->waiting);
        if (jobs->is_stopping)
            move_all(&queue->waiting, &done);
    }
    pthread_mutex_unlock(&jobs->mutex);
    return done;
}
