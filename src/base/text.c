/* SPDX-License-Identifier: Apache-2.0 */
/* Finds control characters and invalid UTF-8 in a string. */
#include "src/base/text.h"

#include <stdint.h>
#include <string.h>

/* The length of the first character of a string, or zero if that is invalid or not printable. */
static size_t printable_bytes(const unsigned char *text)
{
    static const uint32_t least[] = {0, 0x20, 0xa0, 0x800, 0x10000};
    size_t n = text[0] < 0x80   ? 1
               : text[0] < 0xc0 ? 0
               : text[0] < 0xe0 ? 2
               : text[0] < 0xf0 ? 3
                                : 4;
    uint32_t code = n == 1 ? text[0] : text[0] & (0xffU >> n);

    for (size_t i = 1; i < n; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (text[i] & 0x3fU);
    }
    return code < least[n] || code == 0x7f || code > 0x10ffff || (code >= 0xd800 && code < 0xe000)
               ? 0
               : n;
}

size_t kvs_text_cut_bytes(const char *text, size_t most)
{
    size_t n = strnlen(text, most);

    while (n && n + 3 > most && ((unsigned char)text[n] & 0xc0) == 0x80)
        n--;
    return n;
}

void kvs_make_printable(char *text)
{
    for (size_t n; *text; text += n ? n : 1)
        if (!(n = printable_bytes((const unsigned char *)text)))
            *text = '?';
}
