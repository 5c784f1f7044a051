/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/remote/tls.h"

#include "src/base/error.h"

#ifdef HAVE_HIREDIS_SSL

#include <errno.h>
#include <hiredis.h>
#include <hiredis_ssl.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <poll.h>
#include <string.h>

#include "src/store/remote/settings.h"

#define CA_FILE   "KVSHM_REMOTE_CA_FILE"
#define CERT_FILE "KVSHM_REMOTE_CERT_FILE"
#define KEY_FILE  "KVSHM_REMOTE_KEY_FILE"

const char *kvs_tls_problem(void)
{
    unsigned long error = ERR_peek_error();

    ERR_clear_error();
    if (ERR_GET_LIB(error) == ERR_LIB_SYS)
        return strerror(ERR_GET_REASON(error));
    return error ? ERR_reason_error_string(error) : NULL;
}

static enum kvshm_status cannot_load(const char *variable, const char *path)
{
    const char *why = kvs_tls_problem();

    return KVS_FAIL(KVSHM_INVALID, "cannot load %s, %s: %s", variable, path,
                    why ? why : "it is not in PEM format");
}

static enum kvshm_status load_files(SSL_CTX *tls)
{
    const char *ca = kvs_remote_variable(CA_FILE);
    const char *cert = kvs_remote_variable(CERT_FILE), *key = kvs_remote_variable(KEY_FILE);

    if (!cert != !key)
        return KVS_FAIL(KVSHM_INVALID, "set both " CERT_FILE " and " KEY_FILE ", or neither");
    if (ca && !SSL_CTX_load_verify_locations(tls, ca, NULL))
        return cannot_load(CA_FILE, ca);
    if (!ca && !SSL_CTX_set_default_verify_paths(tls))
        return KVS_FAIL(KVSHM_INVALID, "cannot load the system's certificates: set " CA_FILE);
    if (cert && !SSL_CTX_use_certificate_chain_file(tls, cert))
        return cannot_load(CERT_FILE, cert);
    if (key && (!SSL_CTX_use_PrivateKey_file(tls, key, SSL_FILETYPE_PEM) ||
                !SSL_CTX_check_private_key(tls)))
        return cannot_load(KEY_FILE, key);
    return KVSHM_OK;
}

enum kvshm_status kvs_tls_open(SSL_CTX **tls)
{
    SSL_CTX *opened = SSL_CTX_new(TLS_client_method());
    enum kvshm_status status;

    if (!opened)
        return KVS_FAIL(KVSHM_NO_MEMORY, "cannot set up OpenSSL");
    SSL_CTX_set_min_proto_version(opened, TLS1_2_VERSION);
    SSL_CTX_set_verify(opened, SSL_VERIFY_PEER, NULL);
    /* Otherwise a long value that is on its way would look like silence. */
    SSL_CTX_set_mode(opened, SSL_MODE_ENABLE_PARTIAL_WRITE);
    /* With an empty passphrase, an encrypted key fails to load and OpenSSL does not prompt. */
    SSL_CTX_set_default_passwd_cb_userdata(opened, "");
    if ((status = load_files(opened))) {
        SSL_CTX_free(opened);
        return status;
    }
    *tls = opened;
    return KVSHM_OK;
}

void kvs_tls_close(SSL_CTX *tls)
{
    SSL_CTX_free(tls);
}

static bool expect_host(SSL *session, const char *host)
{
    if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(session), host))
        return true;
    SSL_set_hostflags(session, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
    /* To OpenSSL, a leading dot would mean any host in that domain. */
    return host[0] != '.' && SSL_set1_host(session, host) &&
           SSL_set_tlsext_host_name(session, host);
}

/* Why the certificate was refused, if it was. */
static const char *verdict_or(const SSL *session, const char *otherwise)
{
    long verdict = SSL_get_verify_result(session);

    return verdict == X509_V_OK ? otherwise : X509_verify_cert_error_string(verdict);
}

SSL *kvs_tls_start(SSL_CTX *tls, redisContext *connection, const char *host, const char **why)
{
    SSL *session = SSL_new(tls);

    if (!session || !expect_host(session, host))
        *why = "cannot start a session for this host";
    else if (redisInitiateSSL(connection, session) != REDIS_OK)
        *why = verdict_or(session, connection->errstr);
    else
        return session;
    SSL_free(session);
    return NULL;
}

int kvs_tls_shake_hands(SSL *session, const char **why)
{
    const char *problem;

    ERR_clear_error();
    errno = 0;
    switch (SSL_get_error(session, SSL_do_handshake(session))) {
    case SSL_ERROR_NONE:
        return 0;
    case SSL_ERROR_WANT_READ:
        return POLLIN;
    case SSL_ERROR_WANT_WRITE:
        return POLLOUT;
    default:
        if (!(problem = kvs_tls_problem()))
            problem = strerror(errno ? errno : ECONNRESET);
        *why = verdict_or(session, problem);
        return -1;
    }
}

#else

#define NO_TLS "this kvshm was built without TLS, which needs hiredis_ssl from hiredis 1.0 or later"

enum kvshm_status kvs_tls_open(struct ssl_ctx_st **tls)
{
    *tls = NULL;
    return KVS_FAIL(KVSHM_INVALID, "cannot use a rediss:// or valkeys:// URL: " NO_TLS);
}

void kvs_tls_close(struct ssl_ctx_st *tls)
{
    (void)tls;
}

struct ssl_st *kvs_tls_start(struct ssl_ctx_st *tls, struct redisContext *connection,
                             const char *host, const char **why)
{
    (void)tls, (void)connection, (void)host;
    *why = NO_TLS;
    return NULL;
}

int kvs_tls_shake_hands(struct ssl_st *session, const char **why)
{
    (void)session;
    *why = NO_TLS;
    return -1;
}

const char *kvs_tls_problem(void)
{
    return NULL;
}

#endif
