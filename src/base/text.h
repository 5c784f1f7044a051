/* SPDX-License-Identifier: Apache-2.0 */
/* Making untrusted text safe to print on a terminal or to put into JSON. */
#ifndef KVS_BASE_TEXT_H
#define KVS_BASE_TEXT_H

#include <stddef.h>

/* How many bytes to keep of a text that may have `most`, so that no UTF-8 character is split. */
size_t kvs_text_cut_bytes(const char *text, size_t most);

/* Replace each byte that is not part of a printable UTF-8 character with '?'. */
void kvs_make_printable(char *text);

#endif
