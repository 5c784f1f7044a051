/* SPDX-License-Identifier: Apache-2.0 */
/* Other people's bytes on their way to a terminal or into JSON. */
#ifndef KVS_BASE_TEXT_H
#define KVS_BASE_TEXT_H

/* Put '?' for each byte that is not part of a printable UTF-8 character. */
void kvs_make_printable(char *text);

#endif
