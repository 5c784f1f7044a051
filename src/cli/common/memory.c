/* SPDX-License-Identifier: Apache-2.0 */
/* Allocation that exits when memory runs out. */
#include "src/cli/common/memory.h"

#include <stdlib.h>

#include "src/cli/common/errors.h"

static void *must(void *memory, size_t count, size_t item_bytes)
{
    if (!memory)
        exit(FAIL(EXIT_FAILED, "out of memory for %zu items of %zu bytes", count, item_bytes));
    return memory;
}

void *must_alloc(size_t count, size_t item_bytes)
{
    return must(calloc(count ? count : 1, item_bytes), count, item_bytes);
}

void *must_resize(void *items, size_t count, size_t item_bytes)
{
    return must(reallocarray(items, count ? count : 1, item_bytes), count, item_bytes);
}

void *must_exist(void *object)
{
    return must(object, 1, 1);
}
