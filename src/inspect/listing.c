/* SPDX-License-Identifier: Apache-2.0 */
/* The public calls that list the worker groups in /dev/shm, and remove a dead one. */
#include <kvshm/inspect.h>

#include "shm/name.h"
#include "src/base/error.h"

enum kvshm_status kvshm_group_list(void (*visit)(void *context, const char *name), void *context)
{
    if (!visit)
        return KVS_FAIL_NULL("visit");
    return kvs_name_list(visit, context);
}

enum kvshm_status kvshm_group_remove(const char *name)
{
    struct kvs_name checked;

    if (!name)
        return KVS_FAIL_NULL("name");

    enum kvshm_status status = kvs_name_choose(name, &checked);
    if (!status && (status = kvs_name_reclaim(name)))
        kvs_set_error("cannot remove group \"%s\": %s", name, kvshm_last_error());
    return status;
}
