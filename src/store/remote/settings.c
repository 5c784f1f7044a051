/* SPDX-License-Identifier: Apache-2.0 */
/* Opening a remote: its URL, its password and its certificates. */
#include "src/store/remote/settings.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "src/base/error.h"
#include "src/store/remote/remote.h"
#include "src/store/remote/tls.h"

#define PASSWORD      "KVSHM_REMOTE_PASSWORD"
#define PASSWORD_FILE "KVSHM_REMOTE_PASSWORD_FILE"
#define UTF8_BOM      "\xef\xbb\xbf"

/* Keep the password without what an editor puts around it. `source` names it in messages. */
static enum kvshm_status keep_password(struct kvs_remote *remote, const char *text, size_t length,
                                       const char *source)
{
    if (length >= strlen(UTF8_BOM) && memcmp(text, UTF8_BOM, strlen(UTF8_BOM)) == 0) {
        text += strlen(UTF8_BOM);
        length -= strlen(UTF8_BOM);
    }
    while (length > 0 && (text[length - 1] == '\n' || text[length - 1] == '\r'))
        length--;
    if (length == 0)
        return KVS_FAIL(KVSHM_INVALID, "the password from %s is empty", source);
    if (length > KVS_MAX_PASSWORD_BYTES)
        return KVS_FAIL(KVSHM_INVALID, "the password from %s has more than %d bytes", source,
                        KVS_MAX_PASSWORD_BYTES);
    if (memchr(text, '\0', length) || memchr(text, '\n', length))
        return KVS_FAIL(KVSHM_INVALID, "the password from %s is not one line of UTF-8", source);
    memcpy(remote->password, text, length);
    return KVSHM_OK;
}

/* The messages leave the path out, in case the variable was given the password itself. */
static enum kvshm_status read_password_file(struct kvs_remote *remote, const char *path)
{
    char text[2 * KVS_MAX_PASSWORD_BYTES];
    FILE *file = fopen(path, "re");
    enum kvshm_status status;
    size_t length;

    if (!file)
        return KVS_FAIL_OS(errno, "cannot open the file that " PASSWORD_FILE " names");
    length = fread(text, 1, sizeof(text), file);
    if (ferror(file))
        status = KVS_FAIL_OS(errno, "cannot read the file that " PASSWORD_FILE " names");
    else
        status = keep_password(remote, text, length, PASSWORD_FILE);
    explicit_bzero(text, length);
    fclose(file);
    return status;
}

static enum kvshm_status read_password(struct kvs_remote *remote)
{
    const char *text = kvs_remote_variable(PASSWORD), *path = kvs_remote_variable(PASSWORD_FILE);

    if (text && path)
        return KVS_FAIL(KVSHM_INVALID, "set " PASSWORD " or " PASSWORD_FILE ", not both");
    if (path)
        return read_password_file(remote, path);
    return text ? keep_password(remote, text, strlen(text), PASSWORD) : KVSHM_OK;
}

enum kvshm_status kvs_remote_open(const char *url, struct kvs_remote **remote)
{
    struct kvs_remote *opened = calloc(1, sizeof(*opened));
    enum kvshm_status status;

    if (!opened)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory for the remote's settings");
    if ((status = kvs_url_parse(url, &opened->url)) || (status = read_password(opened)) ||
        (opened->url.tls && (status = kvs_tls_open(&opened->tls)))) {
        kvs_remote_close(opened);
        return status;
    }
    *remote = opened;
    return KVSHM_OK;
}

void kvs_remote_close(struct kvs_remote *remote)
{
    if (!remote)
        return;
    kvs_tls_close(remote->tls);
    explicit_bzero(remote->password, sizeof(remote->password));
    free(remote);
}
