/* SPDX-License-Identifier: Apache-2.0 */
/* TLS on a connection to the remote. hiredis checks no host name, so we set up OpenSSL for it. */
#ifndef KVS_STORE_REMOTE_TLS_H
#define KVS_STORE_REMOTE_TLS_H

#include <kvshm/types.h>

struct redisContext;
struct ssl_ctx_st;
struct ssl_st;

/* Load the certificates that the environment names. Fails in a build without TLS. */
enum kvshm_status kvs_tls_open(struct ssl_ctx_st **tls);

/* Accepts NULL. */
void kvs_tls_close(struct ssl_ctx_st *tls);

/*
 * Start a session that accepts only a certificate for `host`. The connection owns it. On failure,
 * returns NULL and sets *why.
 */
struct ssl_st *kvs_tls_start(struct ssl_ctx_st *tls, struct redisContext *connection,
                             const char *host, const char **why);

/* Go on with the handshake. Returns the poll() event that it awaits, 0 when done, or -1 and *why.
 */
int kvs_tls_shake_hands(struct ssl_st *session, const char **why);

/* OpenSSL's reason for a read or write that has just failed, or NULL if it has none. */
const char *kvs_tls_problem(void);

#endif
