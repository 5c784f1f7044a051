/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The part of NCCL that we use, declared here so that building needs no NCCL.
 * tests/workers/fake_nccl.c is built with the real nccl.h, and checks these declarations against
 * it.
 */
#ifndef KVS_WORKERS_NCCL_LIBRARY_H
#define KVS_WORKERS_NCCL_LIBRARY_H

#include "shm/format.h"
#include "workers/device/gpu.h"

typedef unsigned kvs_nccl_result;
typedef struct ncclComm *kvs_nccl_comm;

struct kvs_nccl_id {
    char bytes[KVS_COMM_ID_BYTES];
};

/* ncclConfig_t as of NCCL 2.17. Later versions use defaults for the fields that it lacks. */
struct kvs_nccl_config {
    size_t size;
    unsigned magic;
    unsigned version;
    int blocking;
    int cluster_size;
    int min_ctas;
    int max_ctas;
    const char *net_name;
};

#define KVS_NCCL_MAGIC 0xcafebeefU

enum {
    KVS_NCCL_CONFIG_VERSION = 21700,
    /*
     * Until 2.26 the job of a non-blocking call lives in the calling thread's storage, which all
     * communicators share. The engine's next call on another one, and an abort from another
     * thread, then corrupt it.
     */
    KVS_NCCL_MIN_VERSION = 22700,
    KVS_NCCL_INVALID_USAGE = 5,
    KVS_NCCL_IN_PROGRESS = 7,
    KVS_NCCL_UINT64 = 5,
    KVS_NCCL_SUM = 0
};

/* clang-format off */
#define KVS_NCCL_CALLS(X)                                                                          \
    X(kvs_nccl_result, GetVersion,         int *)                                                  \
    X(const char *,    GetErrorString,     kvs_nccl_result)                                        \
    X(const char *,    GetLastError,       kvs_nccl_comm)                                          \
    X(kvs_nccl_result, GetUniqueId,        struct kvs_nccl_id *)                                   \
    X(kvs_nccl_result, CommInitRankConfig, kvs_nccl_comm *, int, struct kvs_nccl_id, int,          \
                                           struct kvs_nccl_config *)                               \
    X(kvs_nccl_result, CommGetAsyncError,  kvs_nccl_comm, kvs_nccl_result *)                       \
    X(kvs_nccl_result, AllReduce,          const void *, void *, size_t, unsigned, unsigned,       \
                                           kvs_nccl_comm, kvs_cu_stream)                           \
    X(kvs_nccl_result, CommFinalize,       kvs_nccl_comm)                                          \
    X(kvs_nccl_result, CommDestroy,        kvs_nccl_comm)                                          \
    X(kvs_nccl_result, CommAbort,          kvs_nccl_comm)
/* clang-format on */

struct kvs_nccl {
#define KVS_NCCL_FIELD(result, name, ...) result (*(name))(__VA_ARGS__);
    KVS_NCCL_CALLS(KVS_NCCL_FIELD)
#undef KVS_NCCL_FIELD
};

/*
 * Use the NCCL that the process has loaded, or else load libnccl.so.2, which then stays loaded.
 * KVSHM_INVALID: there is none, or it is too old.
 */
enum kvshm_status kvs_nccl_load(struct kvs_nccl *nccl);

/*
 * KVSHM_INVALID unless the GPU's context, which must be current, is the primary one. NCCL's threads
 * select that one, and cannot queue its kernels on the streams of another.
 */
enum kvshm_status kvs_nccl_check_context(const struct kvs_gpu *gpu);

/* KVSHM_WAIT for a call that is in progress. A failure gives a message that names the call. */
enum kvshm_status kvs_nccl_check(const struct kvs_nccl *nccl, const char *call,
                                 kvs_nccl_result result);

/* Begin to make a non-blocking communicator. */
enum kvshm_status kvs_nccl_init(const struct kvs_nccl *nccl, kvs_nccl_comm *comm, uint32_t n_ranks,
                                const struct kvs_nccl_id *id, uint32_t rank);

/*
 * Abort the communicator, waiting a second at most. Its kernels end even if ncclCommAbort does not
 * return, which happens while a CUDA graph holds one of its collectives, or a peer is connected.
 */
void kvs_nccl_abort(const struct kvs_nccl *nccl, const struct kvs_gpu *gpu, kvs_nccl_comm comm);

/*
 * Free a finalised communicator, waiting a second at most. ncclCommDestroy blocks even on a
 * non-blocking one, and may do so until the host's other ranks have finalised theirs.
 */
void kvs_nccl_destroy(const struct kvs_nccl *nccl, const struct kvs_gpu *gpu, kvs_nccl_comm comm);

/* The status of the communicator's last call: KVSHM_WAIT while it is in progress. */
enum kvshm_status kvs_nccl_poll(const struct kvs_nccl *nccl, kvs_nccl_comm comm);

static inline bool kvs_nccl_has_failed(enum kvshm_status status)
{
    return status && status != KVSHM_WAIT;
}

#endif
