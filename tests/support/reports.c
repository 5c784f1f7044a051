/* SPDX-License-Identifier: Apache-2.0 */
#include "tests/support/reports.h"

const struct kvshm_report *report_on(const char *name)
{
    struct kvshm_inspector *inspector;
    const struct kvshm_report *report;

    assert_ok(kvshm_inspector_open(name, &inspector));
    assert_ok(kvshm_inspector_report(inspector, KVSHM_REPORT_WHOLE | KVSHM_REPORT_MAP, PATIENCE_MS,
                                     &report));
    kvshm_inspector_close(inspector);
    return report;
}

struct kvshm_inspector *inspect_when_serving(void)
{
    struct kvshm_inspector *inspector = NULL;
    uint64_t committed = 0;

    for (int ms = 0; !committed; ms++) {
        const struct kvshm_report *report;

        assert_true(ms < PATIENCE_MS);
        usleep(1000);
        if (!inspector && kvshm_inspector_open(test_name(), &inspector))
            continue;
        assert_ok(kvshm_inspector_report(inspector, 0, 0, &report));
        committed = report->committed;
        kvshm_report_free(report);
    }
    return inspector;
}
