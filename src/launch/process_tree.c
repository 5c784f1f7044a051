/* SPDX-License-Identifier: Apache-2.0 */
/* Walks the process tree through /proc. */
#include "src/launch/process_tree.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <kvshm/types.h>

#include "src/base/opts.h"

enum {
    MAX_DEPTH = 256,
    MAX_FOUND = 4096
};

/* Read /proc/PID/FILE into `text`, and return its length, which is zero if the process is gone. */
static size_t read_proc(pid_t pid, const char *file, char *text, size_t room)
{
    char path[64];

    snprintf(path, sizeof(path), "/proc/%d/%s", pid, file);

    int fd = open(path, O_RDONLY);
    ssize_t got = fd < 0 ? 0 : read(fd, text, room - 1);
    size_t bytes = got > 0 ? (size_t)got : 0;
    if (fd >= 0)
        close(fd);
    text[bytes] = '\0';
    return bytes;
}

/* Zero if the process is gone. */
static pid_t parent_of(pid_t pid)
{
    char text[256];

    read_proc(pid, "stat", text, sizeof(text));

    /* "pid (name) S parent ...", where the name may have any characters. */
    const char *name_end = strrchr(text, ')');
    return name_end && strlen(name_end) > 4 ? (pid_t)strtol(name_end + 4, NULL, 10) : 0;
}

bool kvs_descends_from(pid_t pid, pid_t ancestor)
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

struct process_list {
    pid_t pids[MAX_FOUND];
    size_t n;
};

/*
 * List the processes for which matches(pid, key) holds. Returns false if /proc cannot be used.
 * Callers list first and signal then, because a process that dies hands its children to another
 * parent.
 */
static bool find_processes(bool (*matches)(pid_t pid, pid_t key), pid_t key,
                           struct process_list *list)
{
    _Alignas(struct dirent64) char entries[8192];
    int fd = proc_is_ours() ? open("/proc", O_RDONLY | O_DIRECTORY) : -1;
    ssize_t bytes;

    list->n = 0;
    if (fd < 0)
        return false;
    while ((bytes = getdents64(fd, entries, sizeof(entries))) > 0) {
        for (ssize_t at = 0; at < bytes;) {
            const struct dirent64 *entry = (const struct dirent64 *)(entries + at);
            pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);

            if (pid > 0 && list->n < MAX_FOUND && matches(pid, key))
                list->pids[list->n++] = pid;
            at += entry->d_reclen;
        }
    }
    close(fd);
    return true;
}

bool kvs_signal_descendants(pid_t ancestor, pid_t except_pgid, int signo)
{
    struct process_list list;
    bool can_tell = find_processes(kvs_descends_from, ancestor, &list);

    for (size_t i = 0; i < list.n; i++)
        if (getpgid(list.pids[i]) != except_pgid)
            kill(list.pids[i], signo);
    return can_tell;
}

static bool is_in_session(pid_t pid, pid_t session)
{
    return getsid(pid) == session;
}

void kvs_kill_session(pid_t session)
{
    struct process_list list;

    find_processes(is_in_session, session, &list);
    for (size_t i = 0; i < list.n; i++) {
        pid_t pgid = getpgid(list.pids[i]);

        if (pgid > 1) /* a signal to the process group cannot miss a new child */
            kill(-pgid, SIGKILL);
    }
}

/* Whether the process inherited the variables of a member other than the one with this rank. */
static bool is_of_another_member(pid_t pid, int32_t rank)
{
    static const char name_entry[] = "\0" KVS_ENV_NAME "=";
    static const char rank_entry[] = "\0" KVS_ENV_RANK "=";
    static char text[1 << 18]; /* safe, since the supervisor has one thread */
    size_t bytes = 1 + read_proc(pid, "environ", text + 1, sizeof(text) - 1);
    const char *found = memmem(text, bytes, rank_entry, sizeof(rank_entry) - 1);

    if (found)
        return strtol(found + sizeof(rank_entry) - 1, NULL, 10) != rank;
    return rank != KVSHM_THE_LEADER && memmem(text, bytes, name_entry, sizeof(name_entry) - 1);
}

bool kvs_kill_orphans(const pid_t *members, uint32_t n_members, int32_t rank)
{
    struct process_list list;
    bool found = false;

    find_processes(kvs_descends_from, getpid(), &list);
    for (const pid_t *pid = list.pids; pid < list.pids + list.n; pid++) {
        uint32_t i = 0;

        while (i < n_members && members[i] != *pid)
            i++;
        if (i == n_members && parent_of(*pid) == getpid() && !is_of_another_member(*pid, rank))
            found |= kill(*pid, SIGKILL) == 0;
    }
    return found;
}
