/* SPDX-License-Identifier: Apache-2.0 */
/*
 * An address space that outlives its process, as that of a CUDA program does. NVIDIA's driver
 * keeps every mapping of the process until the last copy of one descriptor is closed, and forked
 * children inherit that descriptor. Here a second process shares the memory, but no open file, and
 * ends when a socket is closed.
 */
#ifndef KVS_TESTS_KEPT_MEMORY_H
#define KVS_TESTS_KEPT_MEMORY_H

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* glibc's other name for clone(). ThreadSanitizer takes a call of clone() for a fork. */
/* NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
int __clone(int (*run)(void *), void *stack, int flags, void *arg, ...);

/* It runs on the caller's thread-local storage, so it makes only raw system calls. */
__attribute__((no_sanitize("address", "thread", "undefined"))) static inline int
memory_keeper(void *arg)
{
    long fd = (long)(intptr_t)arg;
    char byte = 0;

    for (long other = 0; other < fd; other++)
        syscall(SYS_close, other);
    if (syscall(SYS_close_range, fd + 1, ~0U, 0) != 0) {
        for (long other = fd + 1; other < 4096; other++)
            syscall(SYS_close, other);
    }
    syscall(SYS_write, fd, &byte, 1);
    syscall(SYS_read, fd, &byte, 1);
    return 0;
}

/*
 * Keep this process's address space until every copy of the returned descriptor is closed, by
 * close(), exec or exit. The keeper sends no SIGCHLD, and wait() does not see it. Aborts on
 * failure.
 */
static inline int keep_memory(void)
{
    enum {
        STACK_BYTES = 64 * 1024
    };
    char *stack = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    sigset_t all;
    sigset_t before;
    int ends[2];
    char byte;

    if (stack == MAP_FAILED || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        abort();
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    if (__clone(memory_keeper, stack + STACK_BYTES, CLONE_VM, (void *)(intptr_t)ends[1]) < 0)
        abort();
    close(ends[1]);
    if (read(ends[0], &byte, 1) != 1) /* the keeper has closed its copies of our files */
        abort();
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return ends[0];
}

#endif
