/* SPDX-License-Identifier: Apache-2.0 */
/* The remote tier in a build without hiredis. No remote opens, so no link exists to call with. */
#include <stddef.h>

#include "src/base/error.h"
#include "src/store/remote/remote.h"

#define NO_HIREDIS                                                                                 \
    "cannot use a remote: this kvshm was built without hiredis (Debian: libhiredis-dev)"

enum kvshm_status kvs_remote_open(const char *url, struct kvs_remote **remote)
{
    (void)url, (void)remote;
    return KVS_FAIL(KVSHM_INVALID, NO_HIREDIS);
}

void kvs_remote_close(struct kvs_remote *remote)
{
    (void)remote;
}

struct kvs_remote_link *kvs_remote_link_open(const struct kvs_remote *remote)
{
    (void)remote;
    return NULL;
}

void kvs_remote_link_close(struct kvs_remote_link *link)
{
    (void)link;
}

void kvs_remote_probe(struct kvs_remote_link *link, struct kvs_remote_item *items, uint32_t n)
{
    (void)link;
    kvs_set_error(NO_HIREDIS);
    for (uint32_t i = 0; i < n; i++)
        items[i].outcome = KVS_REMOTE_FAILED;
}

void kvs_remote_get(struct kvs_remote_link *link, struct kvs_remote_item *items, uint32_t n)
{
    kvs_remote_probe(link, items, n);
}

void kvs_remote_put(struct kvs_remote_link *link, struct kvs_remote_item *items, uint32_t n)
{
    kvs_remote_probe(link, items, n);
}
