/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/support/traps.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include "tests/support/support.h"

#define TRAP_FLAG 0x100

static long stores_left;
static const struct kvs_mapping *guarded;
static size_t n_guarded;

static void protect(int protection)
{
    for (size_t i = 0; i < n_guarded; i++)
        mprotect(guarded[i].start, guarded[i].bytes, protection);
}

/* A store faults, is let through with the trap flag set, and the trap protects the pages again. */
static void on_signal(int signo, siginfo_t *info, void *context)
{
    (void)info, (void)context;
    if (signo == SIGSEGV && stores_left-- == 0)
        raise(SIGKILL);
    protect(signo == SIGSEGV ? PROT_READ | PROT_WRITE : PROT_READ);
#ifdef __x86_64__
    ((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] ^= TRAP_FLAG;
#endif
}

void die_after_stores(long n_stores, const struct kvs_mapping *mappings, size_t n_mappings)
{
    const struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO};

    stores_left = n_stores;
    guarded = mappings;
    n_guarded = n_mappings;
    sigaction(SIGSEGV, &action, NULL);
    sigaction(SIGTRAP, &action, NULL);
    protect(PROT_READ);
}

void forbid_system_calls(void)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clock_gettime, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const struct sock_fprog program = {COUNT(filter), filter};

    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
        _exit(77);
}
