/* SPDX-License-Identifier: Apache-2.0 */
/* Reading a JSON file of a checkpoint. */
#ifndef KVS_MODEL_JSON_FILE_H
#define KVS_MODEL_JSON_FILE_H

#include <json.h>

#include <kvshm/status.h>

/* The file must hold one object. Release it with json_object_put(). Messages do not name the file.
 */
enum kvshm_status kvs_json_file_read(const char *path, json_object **object);

#endif
