/* SPDX-License-Identifier: Apache-2.0 */
/* A store's report as JSON, for kvshm store stats and kvshm inspect. */
#ifndef KVS_CLI_COMMON_STORE_JSON_H
#define KVS_CLI_COMMON_STORE_JSON_H

#include <json.h>

#include <kvshm/store.h>

/* The caller owns the result. */
json_object *store_to_json(const struct kvshm_store_report *report);

#endif
