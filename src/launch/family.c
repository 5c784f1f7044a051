/* SPDX-License-Identifier: Apache-2.0 */
/* Finding a process's descendants through /proc, without allocating. */
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "src/launch/keeper.h"

enum {
    MAX_DEPTH = 256,
    MAX_FOUND = 4096
};

/* Zero if the process is gone. */
static pid_t parent_of(pid_t pid)
{
    char text[256];

    snprintf(text, sizeof(text), "/proc/%d/stat", pid);

    int fd = open(text, O_RDONLY);
    if (fd < 0)
        return 0;

    ssize_t bytes = read(fd, text, sizeof(text) - 1);
    close(fd);
    text[bytes > 0 ? bytes : 0] = '\0';

    /* "pid (name) S parent ...", where the name may have any characters. */
    const char *name_end = strrchr(text, ')');
    return name_end && strlen(name_end) > 4 ? (pid_t)strtol(name_end + 4, NULL, 10) : 0;
}

static bool descends_from(pid_t pid, pid_t ancestor)
{
    for (int depth = 0; pid > 0 && depth < MAX_DEPTH; depth++) {
        pid = parent_of(pid);
        if (pid == ancestor)
            return true;
    }
    return false;
}

/* The /proc of another pid namespace would name other processes than kill() does. */
static bool proc_is_ours(void)
{
    char text[32] = "";

    return readlink("/proc/self", text, sizeof(text) - 1) > 0 && strtol(text, NULL, 10) == getpid();
}

/* They are found first and signalled then, since a death takes its children out of the family. */
bool kvs_signal_descendants(pid_t ancestor, pid_t except_pgid, int signo)
{
    _Alignas(struct dirent64) char entries[8192];
    int fd = proc_is_ours() ? open("/proc", O_RDONLY | O_DIRECTORY) : -1;
    pid_t found[MAX_FOUND];
    size_t n_found = 0;
    ssize_t bytes;

    if (fd < 0)
        return false;
    while ((bytes = getdents64(fd, entries, sizeof(entries))) > 0) {
        for (ssize_t at = 0; at < bytes;) {
            const struct dirent64 *entry = (const struct dirent64 *)(entries + at);
            pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);

            if (pid > 0 && n_found < MAX_FOUND && getpgid(pid) != except_pgid &&
                descends_from(pid, ancestor))
                found[n_found++] = pid;
            at += entry->d_reclen;
        }
    }
    close(fd);
    for (size_t i = 0; i < n_found; i++)
        kill(found[i], signo);
    return true;
}
