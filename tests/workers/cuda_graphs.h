/* SPDX-License-Identifier: Apache-2.0 */
/* Driver calls that only gpu-check makes, in the form of KVS_CUDA_CALLS. */
#ifndef TESTS_WORKERS_CUDA_GRAPHS_H
#define TESTS_WORKERS_CUDA_GRAPHS_H

#include "workers/device/cuda_driver.h"

typedef struct CUgraph_st *cu_graph;
typedef struct CUgraphExec_st *cu_graph_exec;

/* clang-format off */
#define GRAPH_CALLS(X)                                                                             \
    X(StreamBeginCapture,        _v2, kvs_cu_stream, unsigned)                                     \
    X(StreamEndCapture,          ,    kvs_cu_stream, cu_graph *)                                   \
    X(GraphInstantiateWithFlags, ,    cu_graph_exec *, cu_graph, unsigned long long)               \
    X(GraphLaunch,               ,    cu_graph_exec, kvs_cu_stream)                                \
    X(MemcpyDtoDAsync,           _v2, kvs_cu_address, kvs_cu_address, size_t, kvs_cu_stream)
/* clang-format on */

#endif
