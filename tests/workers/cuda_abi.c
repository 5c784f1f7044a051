/* SPDX-License-Identifier: Apache-2.0 */
/* Compiles only if our declarations of the driver API are those of the toolkit's cuda.h. */
#include <cuda.h>

#include "tests/workers/cuda_graphs.h"

#define TEXT(x)     #x
#define EXPANDED(x) TEXT(x)

/* cuda.h renames a call to its current version by a macro, which must give our suffix. */
#define CHECK(name, suffix, ...)                                                                   \
    _Static_assert(                                                                                \
        __builtin_types_compatible_p(__typeof__(&cu##name), kvs_cu_result (*)(__VA_ARGS__)),       \
        "the type of cu" #name);                                                                   \
    _Static_assert(sizeof(EXPANDED(cu##name)) == sizeof("cu" #name #suffix),                       \
                   "the symbol of cu" #name);
KVS_CUDA_CALLS(CHECK)
GRAPH_CALLS(CHECK)

_Static_assert((int)KVS_CU_OUT_OF_MEMORY == (int)CUDA_ERROR_OUT_OF_MEMORY &&
                   (int)KVS_CU_NOT_READY == (int)CUDA_ERROR_NOT_READY &&
                   (int)KVS_CU_STREAM_NON_BLOCKING == (int)CU_STREAM_NON_BLOCKING &&
                   (int)KVS_CU_EVENT_DISABLE_TIMING == (int)CU_EVENT_DISABLE_TIMING,
               "constants");
_Static_assert((int)KVS_CU_STUB_LIBRARY == (int)CUDA_ERROR_STUB_LIBRARY &&
                   (int)KVS_CU_NO_DEVICE == (int)CUDA_ERROR_NO_DEVICE &&
                   (int)KVS_CU_STREAM_CAPTURE_IMPLICIT == (int)CUDA_ERROR_STREAM_CAPTURE_IMPLICIT &&
                   CU_STREAM_CAPTURE_STATUS_NONE == 0 && KVS_CU_STREAM_LEGACY == CU_STREAM_LEGACY &&
                   KVS_CU_STREAM_PER_THREAD == CU_STREAM_PER_THREAD,
               "constants for finding a GPU, and for streams");
_Static_assert((int)KVS_CU_INVALID_VALUE == (int)CUDA_ERROR_INVALID_VALUE &&
                   KVS_CU_MEMHOSTREGISTER_PORTABLE == CU_MEMHOSTREGISTER_PORTABLE &&
                   KVS_CU_MEMHOSTREGISTER_DEVICEMAP == CU_MEMHOSTREGISTER_DEVICEMAP &&
                   (int)KVS_CU_POINTER_ATTRIBUTE_DEVICE_POINTER ==
                       (int)CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
               "constants for pinning");
