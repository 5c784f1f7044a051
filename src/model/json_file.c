/* SPDX-License-Identifier: Apache-2.0 */
#include "src/model/json_file.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "src/base/error.h"

#define UTF8_BOM "\xef\xbb\xbf"

/* A quantized checkpoint may list each of its tensors, which takes a few MiB. */
#define MAX_MIB   16U
#define MAX_BYTES ((size_t)MAX_MIB << 20)
#define MAX_DEPTH 32

/* `text` has room for MAX_BYTES and a terminator. */
static enum kvshm_status read_text(const char *path, char *text)
{
    FILE *file = fopen(path, "re");

    if (!file)
        return KVS_FAIL_OS(errno, "cannot open it");

    size_t bytes = fread(text, 1, MAX_BYTES + 1, file);
    int error = ferror(file) ? errno : 0;
    fclose(file);
    if (error)
        return KVS_FAIL_OS(error, "cannot read it");
    if (bytes > MAX_BYTES)
        return KVS_FAIL(KVSHM_INVALID, "it has over %u MiB, so it is no configuration", MAX_MIB);
    text[bytes] = '\0';
    if (strlen(text) != bytes)
        return KVS_FAIL(KVSHM_INVALID, "it has zero bytes in it, but must be JSON in UTF-8");
    return KVSHM_OK;
}

static unsigned line_at(const char *text, size_t offset)
{
    unsigned line = 1;

    for (size_t i = 0; i < offset && text[i]; i++)
        line += text[i] == '\n';
    return line;
}

static enum kvshm_status parse(json_tokener *tokener, const char *text, json_object **object)
{
    if (strncmp(text, UTF8_BOM, strlen(UTF8_BOM)) == 0)
        text += strlen(UTF8_BOM);

    /* Even so, json-c takes the NaN and Infinity that Python writes. */
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    json_object *value = json_tokener_parse_ex(tokener, text, -1);
    enum json_tokener_error error = json_tokener_get_error(tokener);
    if (error != json_tokener_success)
        return KVS_FAIL(KVSHM_INVALID, "line %u is not valid JSON: %s",
                        line_at(text, json_tokener_get_parse_end(tokener)),
                        json_tokener_error_desc(error));
    if (!json_object_is_type(value, json_type_object)) {
        json_object_put(value);
        return KVS_FAIL(KVSHM_INVALID, "it holds no JSON object");
    }
    *object = value;
    return KVSHM_OK;
}

enum kvshm_status kvs_json_file_read(const char *path, json_object **object)
{
    char *text = malloc(MAX_BYTES + 1);
    json_tokener *tokener = json_tokener_new_ex(MAX_DEPTH);
    enum kvshm_status status;

    if (!text || !tokener)
        status = KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    else if (!(status = read_text(path, text)))
        status = parse(tokener, text, object);
    if (tokener)
        json_tokener_free(tokener);
    free(text);
    return status;
}
