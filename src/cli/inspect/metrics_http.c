/* SPDX-License-Identifier: Apache-2.0 */
/* One thread of libmicrohttpd takes a scrape for each request, while the first awaits a signal. */
#include "src/cli/inspect/metrics_http.h"

#include <errno.h>
#include <microhttpd.h>
#include <netdb.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "src/cli/common/errors.h"
#include "src/cli/inspect/metrics_text.h"
#include "src/cli/inspect/scrape.h"

enum {
    MAX_CONNECTIONS = 64,
    MAX_CONNECTIONS_PER_ADDRESS = 16, /* so that one client cannot shut out the others */
    IDLE_TIMEOUT_S = 10
};

#define PLAIN_TYPE   "text/plain; charset=utf-8"
#define METRICS_TYPE "text/plain; version=0.0.4; charset=utf-8"

struct endpoint {
    char host[64]; /* an IPv6 address has no brackets here */
    uint16_t port;
    struct addrinfo *found;
};

/* Names are refused, since one can stand for several addresses, or for more than the user meant. */
static bool parse_endpoint(const char *text, struct endpoint *endpoint)
{
    const char *colon = strrchr(text, ':');
    const char *port = colon ? colon + 1 : text;
    const char *host = colon ? text : "127.0.0.1";
    size_t length = colon ? (size_t)(colon - text) : strlen(host);
    bool is_ipv6 = length >= 2 && host[0] == '[' && host[length - 1] == ']';
    const struct addrinfo hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV,
                                   .ai_family = is_ipv6 ? AF_INET6 : AF_INET,
                                   .ai_socktype = SOCK_STREAM};
    unsigned long number = strtoul(port, NULL, 10);

    if (!*port || port[strspn(port, "0123456789")] || number > UINT16_MAX ||
        length >= sizeof(endpoint->host))
        return false;
    endpoint->port = (uint16_t)number;
    snprintf(endpoint->host, sizeof(endpoint->host), "%.*s", (int)length - 2 * is_ipv6,
             host + is_ipv6);
    return getaddrinfo(endpoint->host, port, &hints, &endpoint->found) == 0;
}

static enum MHD_Result respond(struct MHD_Connection *connection, unsigned code, const char *type,
                               const char *body)
{
    struct MHD_Response *response =
        MHD_create_response_from_buffer(strlen(body), (void *)body, MHD_RESPMEM_MUST_COPY);

    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, type);
    if (code == MHD_HTTP_METHOD_NOT_ALLOWED)
        MHD_add_response_header(response, MHD_HTTP_HEADER_ALLOW, "GET, HEAD");

    enum MHD_Result result = MHD_queue_response(connection, code, response);
    MHD_destroy_response(response);
    return result;
}

/* The caller frees the text. NULL if memory runs out. */
static char *format_metrics(const struct scrape *scrape)
{
    char *text = NULL;
    size_t bytes;
    FILE *out = open_memstream(&text, &bytes);

    if (!out)
        return NULL;

    bool is_whole = print_metrics(out, scrape);
    if (fclose(out) == 0 && is_whole)
        return text;
    free(text);
    return NULL;
}

static enum MHD_Result respond_with_metrics(struct MHD_Connection *connection, const char *name)
{
    struct scrape scrape;
    enum kvshm_status status = scrape_take(&scrape, name);
    char *text = status ? NULL : format_metrics(&scrape);
    enum MHD_Result result = text ? respond(connection, MHD_HTTP_OK, METRICS_TYPE, text)
                                  : respond(connection, MHD_HTTP_INTERNAL_SERVER_ERROR, PLAIN_TYPE,
                                            status ? kvshm_last_error() : "Out of memory.\n");

    free(text);
    scrape_free(&scrape);
    return result;
}

/* Called once for a request's headers, once for each piece of its body, and once at its end. */
static enum MHD_Result handle_request(void *name, struct MHD_Connection *connection,
                                      const char *url, const char *method, const char *version,
                                      const char *upload, size_t *upload_bytes, void **state)
{
    (void)version;
    (void)upload;
    if (strcmp(method, MHD_HTTP_METHOD_GET) != 0 && strcmp(method, MHD_HTTP_METHOD_HEAD) != 0)
        return respond(connection, MHD_HTTP_METHOD_NOT_ALLOWED, PLAIN_TYPE, "Use GET.\n");
    if (strcmp(url, "/metrics") != 0)
        return respond(connection, MHD_HTTP_NOT_FOUND, PLAIN_TYPE, "See /metrics.\n");
    /* A response before the request's end would close the connection. */
    if (!*state || *upload_bytes) {
        *state = connection;
        *upload_bytes = 0;
        return MHD_YES;
    }
    return respond_with_metrics(connection, name);
}

/* NULL with errno set on failure. */
static struct MHD_Daemon *start_server(const struct endpoint *endpoint, const char *name)
{
    unsigned flags = MHD_USE_AUTO_INTERNAL_THREAD |
                     (endpoint->found->ai_family == AF_INET6 ? MHD_USE_DUAL_STACK : 0);

    return MHD_start_daemon(
        flags, endpoint->port, NULL, NULL, handle_request, (void *)name, MHD_OPTION_SOCK_ADDR,
        endpoint->found->ai_addr, MHD_OPTION_CONNECTION_LIMIT, (unsigned)MAX_CONNECTIONS,
        MHD_OPTION_PER_IP_CONNECTION_LIMIT, (unsigned)MAX_CONNECTIONS_PER_ADDRESS,
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)IDLE_TIMEOUT_S, MHD_OPTION_END);
}

static int serve_at(const struct endpoint *endpoint, const char *name)
{
    bool is_ipv6 = endpoint->found->ai_family == AF_INET6;
    sigset_t stops;
    int signo;

    /* Before the server's thread starts, since it inherits the mask. */
    sigemptyset(&stops);
    sigaddset(&stops, SIGINT);
    sigaddset(&stops, SIGTERM);
    sigprocmask(SIG_BLOCK, &stops, NULL);

    struct MHD_Daemon *server = start_server(endpoint, name);
    if (!server)
        return FAIL(EXIT_FAILED, "cannot listen on port %u of %s: %s%s", endpoint->port,
                    endpoint->host, strerror(errno),
                    errno == EADDRINUSE ? " (give another port, or 0 for any free one)" : "");

    printf("Serving http://%s%s%s:%u/metrics\n", is_ipv6 ? "[" : "", endpoint->host,
           is_ipv6 ? "]" : "", MHD_get_daemon_info(server, MHD_DAEMON_INFO_BIND_PORT)->port);
    if (fflush(stdout) == 0) /* or main() reports it */
        sigwait(&stops, &signo);
    MHD_stop_daemon(server);
    return EXIT_OK;
}

int serve_metrics(const char *name, const char *address)
{
    struct endpoint endpoint;

    if (!parse_endpoint(address, &endpoint))
        return FAIL(EXIT_USAGE,
                    "--listen takes a port, or an IP address and a port, such as 9478, "
                    "0.0.0.0:9478 or [::1]:9478, not \"%s\"",
                    address);

    int exit_status = serve_at(&endpoint, name);
    freeaddrinfo(endpoint.found);
    return exit_status;
}
