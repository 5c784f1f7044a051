/* SPDX-License-Identifier: Apache-2.0 */
/* What kvs_remote_open() has read from the URL and the environment. */
#ifndef KVS_STORE_REMOTE_SETTINGS_H
#define KVS_STORE_REMOTE_SETTINGS_H

#include <stdlib.h>

#include "src/store/remote/url.h"

#define KVS_MAX_PASSWORD_BYTES 8192

struct kvs_remote {
    struct kvs_url url;
    struct ssl_ctx_st *tls;                    /* NULL without TLS */
    char password[KVS_MAX_PASSWORD_BYTES + 1]; /* empty for none */
};

/* An environment variable, or NULL if it is unset or empty. */
static inline const char *kvs_remote_variable(const char *name)
{
    const char *value = getenv(name);

    return value && *value ? value : NULL;
}

#endif
