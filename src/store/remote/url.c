/* SPDX-License-Identifier: Apache-2.0 */
#include "src/store/remote/url.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "src/base/error.h"

#define DEFAULT_PORT 6379

#define BAD_URL(...) KVS_FAIL(KVSHM_INVALID, "the remote's URL " __VA_ARGS__)

bool kvs_parse_decimal(const char *at, const char *end, uint32_t most, uint32_t *number)
{
    uint64_t sum = 0;

    if (at == end)
        return false;
    for (; at < end; at++) {
        if (*at < '0' || *at > '9')
            return false;
        sum = sum * 10 + (uint64_t)(*at - '0');
        if (sum > most)
            return false;
    }
    *number = (uint32_t)sum;
    return true;
}

bool kvs_address_set_host(struct kvs_address *address, const char *host, size_t length)
{
    if (length == 0 || length >= sizeof(address->host))
        return false;
    memcpy(address->host, host, length);
    address->host[length] = '\0';
    return strspn(address->host, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
                                 "0123456789.-_:%") == length;
}

/* Returns what follows the scheme, or NULL if it is none of ours. */
static const char *parse_scheme(const char *text, struct kvs_url *url)
{
    static const struct {
        const char *prefix;
        bool tls;
    } schemes[] = {
        {"redis://", false},
        {"valkey://", false},
        {"rediss://", true},
        {"valkeys://", true},
    };

    for (size_t i = 0; i < sizeof(schemes) / sizeof(schemes[0]); i++) {
        size_t length = strlen(schemes[i].prefix);

        if (strncasecmp(text, schemes[i].prefix, length) == 0) {
            url->tls = schemes[i].tls;
            return text + length;
        }
    }
    return NULL;
}

static enum kvshm_status parse_user(const char *at, const char *end, struct kvs_url *url)
{
    size_t length = 0;

    if (memchr(at, ':', (size_t)(end - at)))
        return BAD_URL("has a password, which every user of this host could read: put it in "
                       "KVSHM_REMOTE_PASSWORD, or name its file in KVSHM_REMOTE_PASSWORD_FILE");
    while (at < end) {
        char next = *at++;

        if (next == '%') {
            if (!isxdigit((unsigned char)at[0]) || !isxdigit((unsigned char)at[1]) ||
                !(next = (char)strtoul((char[]){at[0], at[1], '\0'}, NULL, 16)))
                return BAD_URL("has a bad %% escape in its user");
            at += 2;
        }
        if (length == sizeof(url->user) - 1)
            return BAD_URL("has a user of more than %zu bytes", length);
        url->user[length++] = next;
    }
    return KVSHM_OK;
}

static enum kvshm_status parse_host(const char *at, const char *end, struct kvs_address *address)
{
    bool bracket = *at == '[';
    const char *host = at + bracket;
    const char *host_end = memchr(host, bracket ? ']' : ':', (size_t)(end - host));
    const char *rest = host_end ? host_end + bracket : end;
    uint32_t port = DEFAULT_PORT;

    if (!host_end && bracket)
        return BAD_URL("has a [ without its ]");
    if (!kvs_address_set_host(address, host, (size_t)((host_end ? host_end : end) - host)))
        return BAD_URL("has a missing or bad host (an IPv6 address goes in brackets)");
    if (rest < end &&
        (*rest != ':' || !kvs_parse_decimal(rest + 1, end, UINT16_MAX, &port) || !port))
        return BAD_URL("has a port that is not from 1 to 65535 (an IPv6 address goes in brackets)");
    address->port = (uint16_t)port;
    return KVSHM_OK;
}

static enum kvshm_status parse_hosts_and_database(const char *at, struct kvs_url *url)
{
    const char *end;

    do {
        enum kvshm_status status;

        end = at + strcspn(at, ",/");
        if (url->n_hosts == KVS_URL_MAX_HOSTS)
            return BAD_URL("has more than %d hosts", KVS_URL_MAX_HOSTS);
        if ((status = parse_host(at, end, &url->hosts[url->n_hosts++])))
            return status;
        at = end + 1;
    } while (*end == ',');

    if (*end && *at && !kvs_parse_decimal(at, at + strlen(at), INT32_MAX, &url->database))
        return BAD_URL("has something other than a database's number after its hosts");
    return KVSHM_OK;
}

enum kvshm_status kvs_url_parse(const char *text, struct kvs_url *url)
{
    const char *at, *user_end;
    enum kvshm_status status;

    memset(url, 0, sizeof(*url));
    if (!(at = parse_scheme(text, url)))
        return BAD_URL("must start with redis://, valkey://, rediss:// or valkeys://");
    if ((user_end = strrchr(at, '@'))) {
        if ((status = parse_user(at, user_end, url)))
            return status;
        at = user_end + 1;
    }
    if (strchr(at, '?'))
        return BAD_URL("takes no options after a ? (a password goes in KVSHM_REMOTE_PASSWORD)");
    return parse_hosts_and_database(at, url);
}
