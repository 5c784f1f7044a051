/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A monotonic clock that a test can stop and advance, instead of sleeping. Link the test with
 * $(wrap_clock) in tests/tests.mk, which redirects the library's calls here. The test's threads and
 * forked children see the same clock. A program that it runs with exec does not.
 *
 * While the clock is stopped, no timeout above zero expires. So check with a timeout of zero, or
 * call run_clock() before a wait that only time can end.
 */
#ifndef TESTS_SUPPORT_CLOCK_H
#define TESTS_SUPPORT_CLOCK_H

#include "src/base/clock.h"
#include "tests/support/support.h"

/* Like CASE(), for a test that starts with the clock stopped at a whole second. */
#define CLOCK_CASE(name) cmocka_unit_test_setup_teardown(name, set_up_clock, tear_down_clock)

int set_up_clock(void **state);
int tear_down_clock(void **state);

/*
 * Move the clock forward, whether it is stopped or running. A wait that is in progress takes a jump
 * of more than a second for a suspension, as by Ctrl-Z, and extends its timeout by as much.
 */
void advance_clock(uint64_t ns);

/* For the rest of the test, a timerfd goes off only if its time has come when it is set. */
void hold_timers(void);

/* Let the stopped clock run at real speed, from the time that it shows. */
void run_clock(void);

#endif
