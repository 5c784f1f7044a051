/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/workers/fake_nccl.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/workers/fake_cuda.h"
#include "workers/nccl/library.h"

/* Check our declarations against nccl.h, except for the two calls that take our own structs. */
#define SAME(name)                                                                                 \
    _Static_assert(__builtin_types_compatible_p(__typeof__(&nccl##name), OURS(name)), #name)
#define OURS(name) __typeof__(((struct kvs_nccl *)0)->name)
#define SAME_PLACE(theirs, ours)                                                                   \
    (offsetof(ncclConfig_t, theirs) == offsetof(struct kvs_nccl_config, ours))

SAME(GetVersion);
SAME(GetErrorString);
SAME(GetLastError);
SAME(CommGetAsyncError);
SAME(AllReduce);
SAME(CommFinalize);
SAME(CommDestroy);
SAME(CommAbort);
_Static_assert(sizeof(ncclUniqueId) == sizeof(struct kvs_nccl_id) && SAME_PLACE(magic, magic) &&
                   SAME_PLACE(version, version) && SAME_PLACE(blocking, blocking) &&
                   SAME_PLACE(cgaClusterSize, cluster_size) && SAME_PLACE(minCTAs, min_ctas) &&
                   SAME_PLACE(maxCTAs, max_ctas) && SAME_PLACE(netName, net_name),
               "structs");
_Static_assert((int)ncclInProgress == KVS_NCCL_IN_PROGRESS && (int)ncclUint64 == KVS_NCCL_UINT64 &&
                   (int)ncclInvalidUsage == KVS_NCCL_INVALID_USAGE &&
                   (int)ncclSum == KVS_NCCL_SUM &&
                   NCCL_VERSION(2, 17, 0) == KVS_NCCL_CONFIG_VERSION &&
                   NCCL_VERSION(2, 27, 0) == KVS_NCCL_MIN_VERSION,
               "constants");

enum {
    MAX_RANKS = 8,
    MAX_COMMS = 1024,
    POLLS_IN_PROGRESS = 2
};

struct meeting {
    _Atomic int n_joined;
    _Atomic int n_left; /* by finalising or aborting */
    _Atomic uint64_t entered[MAX_RANKS];
    _Atomic uint64_t values[2][MAX_RANKS];
};

struct ncclComm {
    struct meeting *meeting;
    int n_ranks;
    int rank;
    int polls_left;
    ncclResult_t error;
    bool is_primary; /* it was made in the primary context, and so were the caller's streams */
    bool is_finalised;
    bool is_gone;
    uint64_t n_sums;
    uint64_t *word; /* of the sum that is in progress or running */
    cudaStream_t stream;
    bool is_queued;
    bool has_job; /* of a call, which nobody has joined yet */
};

struct fake_nccl fake_nccl;

static _Thread_local struct ncclComm *job_of_thread; /* before version 2.27 */

static bool has_fault(const char *name)
{
    const char *fault = getenv("FAKE_NCCL");

    return fault && strcmp(fault, name) == 0;
}

static int own_version(void)
{
    const char *text = getenv("FAKE_NCCL_VERSION");

    return text ? (int)strtol(text, NULL, 10) : NCCL_VERSION_CODE;
}

static void *of_driver(const char *symbol)
{
    return dlsym(dlopen("libcuda.so.1", RTLD_NOW), symbol);
}

#define DRIVER(name, suffix)                                                                       \
    ((__typeof__(((struct kvs_cuda_driver *)0)->name))of_driver("cu" #name #suffix))

static struct fake_cuda *cuda(void)
{
    static struct fake_cuda *found;

    return found ? found : (found = of_driver("fake_cuda"));
}

/* NCCL's threads call cudaSetDevice(), which selects the primary context whatever the caller's. */
static bool is_in_primary_context(void)
{
    kvs_cu_context current = NULL;
    kvs_cu_context primary = NULL;
    int device = 0;

    DRIVER(CtxGetCurrent, )(&current);
    DRIVER(CtxGetDevice, )(&device);
    if (DRIVER(DevicePrimaryCtxRetain, )(&primary, device) == 0)
        DRIVER(DevicePrimaryCtxRelease, _v2)(device);
    return current == primary;
}

/*
 * Before 2.27 a thread has room for one job, in its own storage. Another communicator's call reads
 * what that job has left there, and another thread's abort misses the job or overwrites the room.
 */
static void start_job(struct ncclComm *comm, int n_polls)
{
    if (own_version() < NCCL_VERSION(2, 27, 0) && job_of_thread && job_of_thread != comm)
        abort();
    job_of_thread = comm;
    comm->has_job = true;
    comm->polls_left = n_polls;
}

static void join_job(struct ncclComm *comm)
{
    if (own_version() < NCCL_VERSION(2, 27, 0) && comm->has_job && job_of_thread != comm)
        abort();
    job_of_thread = NULL;
    comm->has_job = false;
}

/* Log a call. One whose effect the real NCCL leaves undefined ends the process. */
static void note(const char *call, const struct ncclComm *comm)
{
    size_t used = strlen(fake_nccl.log);

    snprintf(fake_nccl.log + used, sizeof(fake_nccl.log) - used, "%s ", call);
    if ((comm && comm->is_gone) || !cuda()->context_depth)
        abort();
}

ncclResult_t ncclGetVersion(int *version)
{
    *version = own_version();
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result)
{
    return result == ncclInvalidUsage         ? "invalid usage"
           : result == ncclUnhandledCudaError ? "unhandled cuda error"
                                              : "remote error";
}

const char *ncclGetLastError(ncclComm_t comm)
{
    return !comm && has_fault("duplicate") ? "Duplicate GPU detected" : "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    const char *interface = getenv("NCCL_SOCKET_IFNAME");

    note("GetUniqueId", NULL);
    if (has_fault("loopback-only") && !(interface && strcmp(interface, "lo") == 0))
        return ncclSystemError;

    int fd = memfd_create("fake-nccl", MFD_CLOEXEC);
    *id = (ncclUniqueId){0};
    snprintf(id->internal, sizeof(id->internal), "/proc/%d/fd/%d", getpid(), fd);
    return ftruncate(fd, sizeof(struct meeting)) == 0 ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config)
{
    static struct ncclComm comms[MAX_COMMS];
    static int n_comms;
    const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;

    note("CommInitRankConfig", NULL);
    if (config->magic != defaults.magic || config->blocking != 0 ||
        config->minCTAs != defaults.minCTAs || config->size > defaults.size || nranks > MAX_RANKS)
        return ncclInvalidArgument;

    int fd = open(commId.internal, O_RDWR);
    void *meeting = mmap(NULL, sizeof(struct meeting), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    fake_nccl.async_error = 0;
    *comm = &comms[n_comms++ % MAX_COMMS];
    **comm = (struct ncclComm){meeting, nranks, rank, .is_primary = is_in_primary_context()};
    start_job(*comm, POLLS_IN_PROGRESS);
    if (meeting == MAP_FAILED || has_fault("duplicate"))
        (*comm)->error = meeting == MAP_FAILED ? ncclRemoteError : ncclInvalidUsage;
    else if (!has_fault("slow-init"))
        (*comm)->meeting->n_joined++;
    return ncclInProgress;
}

static bool run_sum(void *argument)
{
    struct ncclComm *comm = argument;
    struct meeting *meeting = comm->meeting;
    uint64_t sum = has_fault("wrong-sum");

    if (comm->is_gone)
        return true;
    meeting->values[comm->n_sums % 2][comm->rank] = *comm->word;
    meeting->entered[comm->rank] = comm->n_sums;
    for (int r = 0; r < comm->n_ranks; r++) {
        if (meeting->entered[r] < comm->n_sums || has_fault("hang"))
            return false;
        sum += meeting->values[comm->n_sums % 2][r];
    }
    *comm->word = sum;
    comm->word = NULL;
    return true;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError)
{
    if (comm->is_gone)
        abort();
    *asyncError = comm->error ? comm->error : fake_nccl.async_error;
    if (!*asyncError && (comm->meeting->n_joined < comm->n_ranks || comm->polls_left-- > 0))
        *asyncError = ncclInProgress;
    if (!*asyncError && comm->word && !comm->is_queued)
        cuda()->enqueue_gate(comm->stream, run_sum, comm);
    comm->is_queued |= !*asyncError;
    if (!*asyncError && own_version() >= NCCL_VERSION(2, 26, 0))
        join_job(comm);
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream)
{
    note("AllReduce", comm);
    if (sendbuff != recvbuff || count != 1 || datatype != ncclUint64 || op != ncclSum ||
        comm->polls_left > 0 || comm->word)
        return ncclInvalidUsage;
    comm->word = cuda()->host_address(recvbuff);
    comm->stream = stream;
    comm->is_queued = false;
    comm->n_sums++;
    if (!comm->is_primary)
        comm->error = ncclUnhandledCudaError;
    start_job(comm, has_fault("quick") ? 0 : 1 + POLLS_IN_PROGRESS);

    ncclResult_t state;
    ncclCommGetAsyncError(comm, &state);
    return state;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    note("CommFinalize", comm);
    comm->is_finalised = true;
    comm->meeting->n_left++;
    start_job(comm, POLLS_IN_PROGRESS);
    return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    note("CommDestroy", comm);
    if (!comm->is_finalised || comm->polls_left > 0)
        abort();
    join_job(comm);
    comm->is_gone = true;
    while (has_fault("linked") && comm->meeting->n_left < comm->n_ranks)
        usleep(1000);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    note("CommAbort", comm);
    join_job(comm);
    comm->is_gone = true;
    if (comm->meeting != MAP_FAILED && !comm->is_finalised)
        comm->meeting->n_left++;
    while (has_fault("graph")) /* and for good, as under a graph that holds a collective */
        pause();
    if (has_fault("duplicate"))
        usleep(100000 * (useconds_t)(1 + comm->rank));
    return ncclSuccess;
}
