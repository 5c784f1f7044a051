/* SPDX-License-Identifier: Apache-2.0 */
#include "src/cli/common/store_json.h"

#include "src/cli/common/json_output.h"
#include "src/cli/common/memory.h"

/* `own` is the one field that differs between the tiers. */
static json_object *tier_to_json(const struct kvshm_tier_report *tier, struct field own)
{
    const struct field fields[] = {
        own,
        {"capacity_bytes", .count = tier->capacity_bytes},
        {"used_bytes", .count = tier->used_bytes},
        {"objects", .count = tier->objects},
        {"evictions", .count = tier->evictions},
        {"writes", .count = tier->writes},
        {"reads", .count = tier->reads},
        {"dropped_writes", .count = tier->dropped_writes},
        {"corrupt_objects", .count = tier->corrupt_objects},
        {"errors", .count = tier->errors},
    };

    return fields_to_json(fields, COUNT(fields));
}

json_object *store_to_json(const struct kvshm_store_report *report)
{
    const struct field memory_dir = {"dir", FIELD_TEXT, .text = report->memory_dir};
    const struct field disk_dir = {"dir", FIELD_TEXT, .text = report->disk_dir};
    const struct field is_up = {"up", FIELD_BOOL, .count = report->remote_is_up};
    const struct field fields[] = {
        {"name", FIELD_TEXT, .text = report->name},
        {"serving", FIELD_BOOL, .count = report->is_serving},
        {"server_pid", .count = (uint32_t)report->server_pid},
        {"server_starts", .count = report->server_starts},
        {"clients", .count = report->n_clients},
        {"reserved_objects", .count = report->reserved_objects},
        {"queued_objects", .count = report->queued_objects},
        {"warning", FIELD_TEXT, .text = report->warning},
        {"memory", FIELD_JSON, .json = tier_to_json(&report->memory, memory_dir)},
        {"disk", FIELD_JSON,
         .json = *report->disk_dir ? tier_to_json(&report->disk, disk_dir) : NULL},
        {"remote", FIELD_JSON,
         .json = report->has_remote ? tier_to_json(&report->remote, is_up) : NULL},
    };

    return fields_to_json(fields, COUNT(fields));
}
