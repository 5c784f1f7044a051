/* SPDX-License-Identifier: Apache-2.0 */
/* For the tests of the inspector. */
#ifndef TESTS_REPORTS_H
#define TESTS_REPORTS_H

#include "tests/support/support.h"

/* With everything in it. */
const struct kvshm_report *report_on(const char *name);

/* Of group test_name(), once a step of it has committed. */
struct kvshm_inspector *inspect_when_serving(void);

#endif
