/* SPDX-License-Identifier: Apache-2.0 */
/* The command line of gpu-check, which scripts/check-gpu runs. checks.h describes its jobs. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/gpu/checks.h"

static int refuse(void)
{
    fputs("usage: gpu-check compare [--quick]\n"
          "       gpu-check time [--quick]\n"
          "       gpu-check tier [STORE]\n"
          "       gpu-check copies BUFFERS PAGE_BYTES [--quick]\n"
          "       gpu-check nccl-version\n",
          stderr);
    return 2;
}

/* That of the library which a rank would load, whether or not kvshm accepts it. */
static int print_nccl_version(void)
{
    void *library = dlopen("libnccl.so.2", RTLD_NOW);
    int (*get_version)(int *) = library ? dlsym(library, "ncclGetVersion") : NULL;
    int version = 0;
    Dl_info file;

    if (!get_version || get_version(&version) != 0 || !dladdr(get_version, &file))
        return 1;
    printf("%d.%d.%d, from %s\n", version / 10000, version / 100 % 100, version % 100,
           file.dli_fname);
    return 0;
}

static const struct gpu *opened(struct gpu *gpu)
{
    if (gpu_open(gpu)) {
        fprintf(stderr, "gpu-check: %s\n", kvshm_last_error());
        exit(1);
    }
    return gpu;
}

int main(int argc, char **argv)
{
    const bool is_quick = argc > 2 && strcmp(argv[argc - 1], "--quick") == 0;
    const int n_operands = argc - 2 - is_quick;
    const char *job = argc > 1 ? argv[1] : "";
    struct gpu gpu;

    if (strcmp(job, "compare") == 0 && n_operands == 0)
        compare_workloads(opened(&gpu), is_quick);
    else if (strcmp(job, "time") == 0 && n_operands == 0)
        time_decode(opened(&gpu), is_quick);
    else if (strcmp(job, "tier") == 0 && n_operands <= 1 && !is_quick)
        check_store(opened(&gpu), argv[2]);
    else if (strcmp(job, "copies") == 0 && n_operands == 2)
        time_copies(opened(&gpu), (uint32_t)strtoul(argv[2], NULL, 10),
                    (uint32_t)strtoul(argv[3], NULL, 10), is_quick);
    else if (strcmp(job, "nccl-version") == 0 && argc == 2)
        return print_nccl_version();
    else
        return refuse();
    return 0;
}
