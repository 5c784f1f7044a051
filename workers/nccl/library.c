/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/nccl/library.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "src/base/arith.h"
#include "src/base/error.h"

static const struct {
    const char *symbol;
    size_t offset;
} calls[] = {
#define CALL_ENTRY(result, name, ...) {"nccl" #name, offsetof(struct kvs_nccl, name)},
    KVS_NCCL_CALLS(CALL_ENTRY)};

static enum kvshm_status find_calls(struct kvs_nccl *nccl, void *library)
{
    int version = 0;

    for (size_t i = 0; i < KVS_COUNT(calls); i++) {
        void *address = dlsym(library, calls[i].symbol);

        if (!address)
            return KVS_FAIL(KVSHM_INVALID, "NCCL is too old: it lacks %s", calls[i].symbol);
        memcpy((char *)nccl + calls[i].offset, &address, sizeof(address));
    }
    if (nccl->GetVersion(&version) != 0 || version < KVS_NCCL_VERSION)
        return KVS_FAIL(KVSHM_INVALID, "NCCL is too old: its version is %d, and kvshm needs %d",
                        version, KVS_NCCL_VERSION);
    return KVSHM_OK;
}

/* dlopen() matches a loaded library by its soname, so it finds PyTorch's copy in any folder. */
enum kvshm_status kvs_nccl_load(struct kvs_nccl *nccl)
{
    if (dlsym(RTLD_DEFAULT, calls[0].symbol))
        return find_calls(nccl, RTLD_DEFAULT);

    void *library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library)
        return KVS_FAIL(KVSHM_INVALID, "there is no NCCL: %s", dlerror());

    enum kvshm_status status = find_calls(nccl, library);
    dlclose(library);
    return status;
}

enum kvshm_status kvs_nccl_check(const struct kvs_nccl *nccl, const char *call,
                                 kvs_nccl_result result)
{
    if (result == 0 || result == KVS_NCCL_IN_PROGRESS)
        return result ? KVSHM_WAIT : KVSHM_OK;

    const char *detail = nccl->GetLastError(NULL);
    return KVS_FAIL(result == KVS_NCCL_INVALID_USAGE ? KVSHM_INVALID : KVSHM_DEVICE,
                    "%s failed with \"%.80s\"%s%.200s", call, nccl->GetErrorString(result),
                    *detail ? ": " : "", detail);
}

enum kvshm_status kvs_nccl_init(const struct kvs_nccl *nccl, kvs_nccl_comm *comm, uint32_t n_ranks,
                                const struct kvs_nccl_id *id, uint32_t rank)
{
    struct kvs_nccl_config config = {sizeof(config), KVS_NCCL_MAGIC, KVS_NCCL_VERSION, 0,
                                     INT_MIN,        INT_MIN,        INT_MIN,          NULL};

    return kvs_nccl_check(nccl, "ncclCommInitRankConfig",
                          nccl->CommInitRankConfig(comm, (int)n_ranks, *id, (int)rank, &config));
}

struct abort_job {
    struct kvs_nccl nccl;
    struct kvs_gpu gpu;
    kvs_nccl_comm comm;
};

static void run_abort(const struct abort_job *job)
{
    bool has_entered = job->gpu.driver.CtxPushCurrent(job->gpu.context) == 0;

    job->nccl.CommAbort(job->comm);
    if (has_entered)
        kvs_gpu_leave(&job->gpu, KVSHM_OK);
}

static void *abort_and_free(void *job)
{
    run_abort(job);
    free(job);
    return NULL;
}

void kvs_nccl_abort(const struct kvs_nccl *nccl, const struct kvs_gpu *gpu, kvs_nccl_comm comm)
{
    const struct abort_job own = {*nccl, *gpu, comm};
    struct abort_job *job = malloc(sizeof(*job));
    struct timespec until;
    pthread_t thread;
    sigset_t all;
    sigset_t old;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);

    bool has_thread =
        job && pthread_create(&thread, NULL, abort_and_free, memcpy(job, &own, sizeof(own))) == 0;
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    if (!has_thread) {
        free(job);
        run_abort(&own);
        return;
    }
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec++;
    if (pthread_timedjoin_np(thread, NULL, &until) != 0)
        pthread_detach(thread);
}

enum kvshm_status kvs_nccl_poll(const struct kvs_nccl *nccl, kvs_nccl_comm comm)
{
    kvs_nccl_result state = 0;
    kvs_nccl_result result = nccl->CommGetAsyncError(comm, &state);

    return kvs_nccl_check(nccl, "the communicator", result ? result : state);
}
