/* SPDX-License-Identifier: Apache-2.0 */
/* Reads a file through libarchive, which decompresses it, and iconv. */
#include "src/trace/text.h"

#include <archive.h>
#include <errno.h>
#include <fcntl.h>
#include <iconv.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "src/trace/error.h"

enum {
    CHUNK_BYTES = 1 << 16,
    LONGEST_MARK = 4
};

struct text_source {
    int fd;
    struct archive *archive;
    bool has_ended;
    const char *charset; /* NULL if the bytes need no conversion */
    iconv_t converter;
    size_t n_raw;
    char raw[CHUNK_BYTES];
    char converted[2 * CHUNK_BYTES];
};

void text_set_error(const struct text *text, const char *format, ...)
{
    struct trace_error cause;
    va_list args;

    if (text->has_failed)
        return;
    va_start(args, format);
    vsnprintf(cause.text, sizeof(cause.text), format, args);
    va_end(args);
    trace_error_set(text->error, "%s:%" PRIu64 ": %s", text->name, text->row_line, cause.text);
}

static void fail_reading(struct text *text, const char *what, const char *cause)
{
    text->row_line = text->line;
    text_set_error(text, "cannot read it as %s: %s", what, cause);
    text->has_failed = true;
}

static const char *archive_cause(struct archive *archive)
{
    return archive_error_string(archive) ? archive_error_string(archive) : "it is damaged";
}

/* Append to the raw bytes. Returns false at the end, and on a failure. */
static bool read_more(struct text *text)
{
    struct text_source *source = text->source;

    if (source->has_ended)
        return false;

    la_ssize_t got = archive_read_data(source->archive, source->raw + source->n_raw,
                                       sizeof(source->raw) - source->n_raw);
    if (got < 0)
        fail_reading(text,
                     archive_filter_count(source->archive) > 1
                         ? archive_filter_name(source->archive, 0)
                         : "a file",
                     archive_cause(source->archive));
    source->n_raw += got > 0 ? (size_t)got : 0;
    source->has_ended = got <= 0;
    return got > 0;
}

/* Convert the raw bytes to UTF-8. What cannot be converted yet stays for the next call. */
static void convert(struct text *text)
{
    struct text_source *source = text->source;
    char *from = source->raw;
    char *to = source->converted;
    size_t room = sizeof(source->converted);
    bool is_bad = iconv(source->converter, &from, &source->n_raw, &to, &room) == (size_t)-1 &&
                  (errno == EILSEQ || source->has_ended);

    memmove(source->raw, from, source->n_raw);
    text->at = source->converted;
    text->end = to;
    if (is_bad && to == source->converted)
        fail_reading(text, source->charset, "a character is invalid or cut off");
}

int text_peek(struct text *text)
{
    struct text_source *source = text->source;

    while (text->at == text->end) {
        if (source->n_raw < LONGEST_MARK)
            read_more(text);
        if (text->has_failed || !source->n_raw)
            return EOF;
        if (source->charset) {
            convert(text);
        } else {
            text->at = source->raw;
            text->end = source->raw + source->n_raw;
            source->n_raw = 0;
        }
    }
    return (unsigned char)*text->at;
}

void text_advance(struct text *text, size_t bytes)
{
    for (; bytes; bytes--) {
        char byte = *text->at++;

        text->line += byte == '\r' || (byte == '\n' && text->last_byte != '\r');
        text->last_byte = byte;
    }
}

/* Files that were joined with cat have a byte-order mark each. */
int text_start_row(struct text *text)
{
    int byte;

    while ((byte = text_peek(text)) > 0 && strchr(" \t\r\n" UTF8_BOM, byte))
        text_advance(text, 1);
    text->row_line = text->line;
    return byte;
}

/*
 * For a format that it was built without, libarchive answers with a warning, and would later run a
 * program from the PATH. So ask a scratch reader first.
 */
static void support_filter(struct archive *archive, int (*support)(struct archive *))
{
    struct archive *scratch = archive_read_new();

    if (scratch && support(scratch) == ARCHIVE_OK)
        support(archive);
    archive_read_free(scratch);
}

static enum kvshm_status open_archive(struct text *text)
{
    struct text_source *source = text->source;
    struct archive *archive = source->archive = archive_read_new();
    struct archive_entry *entry;

    if (!archive)
        return TRACE_FAIL(text->error, KVSHM_NO_MEMORY, "out of memory");
    support_filter(archive, archive_read_support_filter_gzip);
    support_filter(archive, archive_read_support_filter_bzip2);
    support_filter(archive, archive_read_support_filter_xz);
    support_filter(archive, archive_read_support_filter_zstd);
    archive_read_support_format_raw(archive);
    archive_read_support_format_empty(archive);

    int result = archive_read_open_fd(archive, source->fd, CHUNK_BYTES);
    if (result == ARCHIVE_OK)
        result = archive_read_next_header(archive, &entry);
    source->has_ended = result != ARCHIVE_OK;
    if (result == ARCHIVE_OK || result == ARCHIVE_EOF)
        return KVSHM_OK;
    return TRACE_FAIL(text->error, KVSHM_INVALID, "cannot read %s: %s", text->name,
                      archive_errno(archive) == EISDIR ? strerror(EISDIR) : archive_cause(archive));
}

/* A byte-order mark names the character set. iconv takes the byte order from it. */
static enum kvshm_status open_converter(struct text *text)
{
    struct text_source *source = text->source;
    const char *charset = NULL;

    while (source->n_raw < LONGEST_MARK && read_more(text))
        continue;
    if (!memcmp(source->raw, "\xff\xfe\0\0", 4) || !memcmp(source->raw, "\0\0\xfe\xff", 4))
        charset = "UTF-32";
    else if (!memcmp(source->raw, "\xff\xfe", 2) || !memcmp(source->raw, "\xfe\xff", 2))
        charset = "UTF-16";
    if (charset && (intptr_t)(source->converter = iconv_open("UTF-8", charset)) == -1)
        fail_reading(text, charset, strerror(errno));
    else
        source->charset = charset;
    return text->has_failed ? KVSHM_INVALID : KVSHM_OK;
}

enum kvshm_status text_open(struct text *text, const char *path, struct trace_error *error)
{
    bool is_stdin = strcmp(path, "-") == 0;

    *text = (struct text){is_stdin ? "standard input" : path, error, .line = 1, .row_line = 1,
                          .source = calloc(1, sizeof(*text->source))};
    if (!text->source)
        return TRACE_FAIL(error, KVSHM_NO_MEMORY, "out of memory");
    text->source->fd = is_stdin ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC);
    if (text->source->fd < 0)
        return TRACE_FAIL(error, KVSHM_INVALID, "cannot read %s: %s", text->name, strerror(errno));

    enum kvshm_status status = open_archive(text);
    return status ? status : open_converter(text);
}

void text_close(struct text *text)
{
    struct text_source *source = text->source;

    if (!source)
        return;
    if (source->charset)
        iconv_close(source->converter);
    archive_read_free(source->archive);
    if (source->fd > STDIN_FILENO)
        close(source->fd);
    free(source);
}
