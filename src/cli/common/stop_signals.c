/* SPDX-License-Identifier: Apache-2.0 */
/* Blocks the signals that would stop this process, and acts on them at a safe point. */
#include "src/cli/common/stop_signals.h"

#include <signal.h>
#include <stdlib.h>

#include "src/cli/common/memory.h"

static const int stop_signals[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};

static void mask_stop_signals(int how)
{
    sigset_t set;

    sigemptyset(&set);
    for (size_t i = 0; i < COUNT(stop_signals); i++)
        sigaddset(&set, stop_signals[i]);
    sigprocmask(how, &set, NULL);
}

void block_stop_signals(void)
{
    mask_stop_signals(SIG_BLOCK);
    unsetenv("KVSHM_NAME"); /* even under kvshm run, our groups get fresh names */
}

void unblock_stop_signals(void)
{
    mask_stop_signals(SIG_UNBLOCK);
}

bool is_stop_pending(void)
{
    sigset_t pending;

    sigpending(&pending);
    for (size_t i = 0; i < COUNT(stop_signals); i++) {
        struct sigaction action;

        if (sigismember(&pending, stop_signals[i]) &&
            sigaction(stop_signals[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
            return true;
    }
    return false;
}

void stop_if_signalled(struct kvshm_leader *leader)
{
    if (is_stop_pending()) {
        kvshm_leader_close(leader);
        mask_stop_signals(SIG_UNBLOCK);
    }
}
