/* SPDX-License-Identifier: Apache-2.0 */
#include "workers/device/cuda_driver.h"

const void *kvs_cuda_image(void)
{
#ifdef HAVE_CUDA_KERNEL
    static _Alignas(16) const unsigned char image[] = {
#include "workers/device/apply.inc"
    };

    return image;
#else
    return NULL;
#endif
}
