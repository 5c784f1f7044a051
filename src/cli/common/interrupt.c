/* SPDX-License-Identifier: Apache-2.0 */
/* Turns SIGINT and SIGTERM into a flag. */
#include "src/cli/common/interrupt.h"

#include <signal.h>

static volatile sig_atomic_t interrupted;

static void note_signal(int signo)
{
    (void)signo;
    interrupted = true;
}

void catch_interrupts(void)
{
    const struct sigaction action = {.sa_handler = note_signal,
                                     .sa_flags = (int)(SA_RESTART | SA_RESETHAND)};

    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
}

bool was_interrupted(void)
{
    return interrupted;
}
