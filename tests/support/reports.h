/* SPDX-License-Identifier: Apache-2.0 */
/* For the tests of the inspector. */
#ifndef TESTS_REPORTS_H
#define TESTS_REPORTS_H

#include "tests/support/support.h"

/* A report with the rows, the blocks, the audit and the map. The caller frees it. */
const struct kvshm_report *report_on(const char *name);

/* Wait until worker group test_name() has committed a step, and return an inspector of it. */
struct kvshm_inspector *inspect_when_serving(void);

#endif
