/* SPDX-License-Identifier: Apache-2.0 */
/* Finds this program and kvshm-relay through /proc/self/exe. */
#include "src/cli/common/programs.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Running /proc/self/exe itself would work, but ps would then show the members as "exe". */
char *own_program(void)
{
    static char link[] = "/proc/self/exe";
    static char path[PATH_MAX];
    ssize_t length = readlink(link, path, sizeof(path) - 1);

    return length > 0 && access(path, X_OK) == 0 ? path : link;
}

/*
 * The relay is installed beside this program. In a build folder, libtool keeps this program one
 * level further down, in .libs/.
 */
bool find_relay(char path[PATH_MAX])
{
    const char *own = own_program();
    int length = (int)(strrchr(own, '/') - own);

    if (length > 6 && strncmp(own + length - 6, "/.libs", 6) == 0)
        length -= 6;
    snprintf(path, PATH_MAX, "%.*s/kvshm-relay", length, own);
    return access(path, X_OK) == 0;
}
