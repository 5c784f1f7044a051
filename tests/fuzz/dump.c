/* SPDX-License-Identifier: Apache-2.0 */
/* For scripts/fuzz: the dump reader, and all that the command does with what it accepts. */
#include <stdlib.h>

#include "src/base/sha256.h"
#include "src/cli/common/json_output.h"
#include "src/cli/common/memory.h"
#include "src/cli/inspect/report_json.h"
#include "src/cli/inspect/report_text.h"
#include "src/inspect/dump_read.h"

static void show(const struct kvshm_report *report)
{
    print_report(report);
    print_rows(report, NULL);
    print_findings(report);
    print_object(report_to_json(report));
    print_object(rows_to_json(report, NULL));
    print_object(findings_to_json(report));
    if (report->n_blocks) {
        print_block(report, 1);
        print_object(block_to_json(report, 1));
    }
}

/* Once as it is, and once with a checksum that lets it past the envelope. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    uint8_t *copy = memcpy(must_alloc(bytes, 1), data, bytes);

    for (int pass = 0; pass < 1 + (bytes >= SHA256_DIGEST_SIZE); pass++) {
        const struct kvshm_report *report = NULL;
        struct sha256_ctx sha;

        if (pass) {
            sha256_init(&sha);
            sha256_update(&sha, bytes - SHA256_DIGEST_SIZE, copy);
            kvs_sha256_finish(&sha, copy + bytes - SHA256_DIGEST_SIZE);
        }
        if (kvs_dump_parse(copy, bytes, &report) == KVSHM_OK)
            show(report);
        kvshm_report_free(report);
    }
    free(copy);
    return 0;
}
