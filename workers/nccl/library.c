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

#define SONAME "libnccl.so.2"
#define NEEDED "kvshm needs NCCL 2.27 or later: upgrade it, or name a newer one in LD_PRELOAD"

static const struct {
    const char *symbol;
    size_t offset;
} calls[] = {
#define CALL_ENTRY(result, name, ...) {"nccl" #name, offsetof(struct kvs_nccl, name)},
    KVS_NCCL_CALLS(CALL_ENTRY)};

/* Before 2.9, a version's code had one digit for the minor number. */
static enum kvshm_status check_version(const struct kvs_nccl *nccl, const char *path)
{
    int code = 0;

    if (nccl->GetVersion(&code) == 0 && code >= KVS_NCCL_MIN_VERSION)
        return KVSHM_OK;

    int major_unit = code < 10000 ? 1000 : 10000;
    return KVS_FAIL(KVSHM_INVALID,
                    "%s is NCCL %d.%d.%d, whose non-blocking communicators are unsafe; " NEEDED,
                    path, code / major_unit, code % major_unit / 100, code % 100);
}

/* The version is checked before the other calls are missed, since it makes the better message. */
static enum kvshm_status find_calls(struct kvs_nccl *nccl, void *library)
{
    Dl_info found = {.dli_fname = SONAME};
    enum kvshm_status status = KVSHM_OK;

    for (size_t i = 0; !status && i < KVS_COUNT(calls); i++) {
        void *address = dlsym(library, calls[i].symbol);

        if (!address)
            return KVS_FAIL(KVSHM_INVALID, "%s lacks %s; " NEEDED, found.dli_fname,
                            calls[i].symbol);
        memcpy((char *)nccl + calls[i].offset, &address, sizeof(address));
        if (calls[i].offset == offsetof(struct kvs_nccl, GetVersion)) {
            dladdr(address, &found);
            status = check_version(nccl, found.dli_fname);
        }
    }
    return status;
}

/*
 * dlopen() matches a loaded library by its soname, so it finds PyTorch's copy in any folder. For
 * the same reason a library that we refuse must not stay: PyTorch would get it in place of its own.
 */
enum kvshm_status kvs_nccl_load(struct kvs_nccl *nccl)
{
    if (dlsym(RTLD_DEFAULT, calls[0].symbol))
        return find_calls(nccl, RTLD_DEFAULT);

    void *library = dlopen(SONAME, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return KVS_FAIL(KVSHM_INVALID,
                        "there is no NCCL: %s; load it first, as importing torch does, or add its "
                        "folder to LD_LIBRARY_PATH",
                        dlerror());

    enum kvshm_status status = find_calls(nccl, library);
    if (status)
        dlclose(library);
    return status;
}

/* Retaining a primary context that is not active would create it, at a cost in GPU memory. */
enum kvshm_status kvs_nccl_check_context(const struct kvs_gpu *gpu)
{
    kvs_cu_context primary = NULL;
    unsigned flags;
    int is_active = 0;
    int ordinal = 0;
    enum kvshm_status status = CU(gpu, CtxGetDevice, &ordinal);

    if (!status)
        status = CU(gpu, DevicePrimaryCtxGetState, ordinal, &flags, &is_active);
    if (!status && is_active && !(status = CU(gpu, DevicePrimaryCtxRetain, &primary, ordinal)))
        gpu->driver.DevicePrimaryCtxRelease(ordinal);
    if (status || primary == gpu->context)
        return status;
    return KVS_FAIL(KVSHM_INVALID,
                    "its CUDA context is not the primary one of GPU %d, which NCCL works in; "
                    "attach with the context of cuDevicePrimaryCtxRetain or cudaSetDevice",
                    ordinal);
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
    struct kvs_nccl_config config = {.size = sizeof(config),
                                     .magic = KVS_NCCL_MAGIC,
                                     .version = KVS_NCCL_CONFIG_VERSION,
                                     .blocking = 0,
                                     .cluster_size = INT_MIN, /* "not set" */
                                     .min_ctas = INT_MIN,
                                     .max_ctas = INT_MIN};

    return kvs_nccl_check(nccl, "ncclCommInitRankConfig",
                          nccl->CommInitRankConfig(comm, (int)n_ranks, *id, (int)rank, &config));
}

struct end_job {
    kvs_nccl_result (*call)(kvs_nccl_comm);
    struct kvs_gpu gpu;
    kvs_nccl_comm comm;
};

/* NCCL restores the thread's device. In a thread with no context it would make one on GPU 0. */
static void run_end(const struct end_job *job)
{
    bool has_entered = job->gpu.driver.CtxPushCurrent(job->gpu.context) == 0;

    job->call(job->comm);
    if (has_entered)
        kvs_gpu_leave(&job->gpu, KVSHM_OK);
}

static void *run_end_and_free(void *job)
{
    run_end(job);
    free(job);
    return NULL;
}

/* Make the call in a thread of its own, and leave that behind after a second. */
static void end_in_time(const struct end_job *own)
{
    struct end_job *job = malloc(sizeof(*job));
    struct timespec until;
    pthread_t thread;
    sigset_t all;
    sigset_t old;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);

    bool has_thread =
        job && pthread_create(&thread, NULL, run_end_and_free, memcpy(job, own, sizeof(*own))) == 0;
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    if (!has_thread) {
        free(job);
        run_end(own);
        return;
    }
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec++;
    if (pthread_timedjoin_np(thread, NULL, &until) != 0)
        pthread_detach(thread);
}

void kvs_nccl_abort(const struct kvs_nccl *nccl, const struct kvs_gpu *gpu, kvs_nccl_comm comm)
{
    end_in_time(&(struct end_job){nccl->CommAbort, *gpu, comm});
}

void kvs_nccl_destroy(const struct kvs_nccl *nccl, const struct kvs_gpu *gpu, kvs_nccl_comm comm)
{
    end_in_time(&(struct end_job){nccl->CommDestroy, *gpu, comm});
}

enum kvshm_status kvs_nccl_poll(const struct kvs_nccl *nccl, kvs_nccl_comm comm)
{
    kvs_nccl_result state = 0;
    kvs_nccl_result result = nccl->CommGetAsyncError(comm, &state);

    return kvs_nccl_check(nccl, "the communicator", result ? result : state);
}
