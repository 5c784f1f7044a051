/* SPDX-License-Identifier: Apache-2.0 */
/* A remote's URL: SCHEME://[USER@]HOST[:PORT][,HOST[:PORT]...][/DB]. */
#ifndef KVS_STORE_REMOTE_URL_H
#define KVS_STORE_REMOTE_URL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <kvshm/types.h>

#define KVS_URL_MAX_HOSTS  64
#define KVS_URL_NAME_BYTES 256

struct kvs_address {
    char host[KVS_URL_NAME_BYTES]; /* IPv6 has no brackets here */
    uint16_t port;
};

struct kvs_url {
    bool tls;
    char user[KVS_URL_NAME_BYTES]; /* empty for the default user */
    uint32_t database;
    uint32_t n_hosts;
    struct kvs_address hosts[KVS_URL_MAX_HOSTS];
};

/* No message quotes the text, since any part of a bad URL may be a password. */
enum kvshm_status kvs_url_parse(const char *text, struct kvs_url *url);

/* False if these characters cannot be a host's name or IP address. */
bool kvs_address_set_host(struct kvs_address *address, const char *host, size_t length);

/* False unless the text from `at` to `end` is a decimal number of at most `most`. */
bool kvs_parse_decimal(const char *at, const char *end, uint32_t most, uint32_t *number);

#endif
