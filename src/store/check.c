/* SPDX-License-Identifier: Apache-2.0 */
/* kvshm_store_check(). It runs beside the server, and trusts only what has stayed the same. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include <kvshm/store.h>

#include "src/base/error.h"
#include "src/store/channel.h"
#include "src/store/checksum.h"
#include "src/store/disk/disk_format.h"

#define AUDIT_MS 60000U

/* Only the server has all that an audit needs. A stopped store is rebuilt by its next server. */
static enum kvshm_status audit(struct kvs_channel *channel)
{
    uint64_t deadline_ns = kvs_deadline_ns(AUDIT_MS);
    struct kvs_answer answer;

    if (!kvs_channel_is_served(channel, kvs_now_ns()))
        return KVSHM_OK;
    kvs_channel_audit(channel);
    while (!kvs_channel_read(channel, &answer)) {
        if (!kvs_store_has_server(&channel->store))
            return KVSHM_OK;
        if (kvs_now_ns() >= deadline_ns)
            return KVS_FAIL(KVSHM_TIMED_OUT, "its server does not answer");
        if (!kvs_channel_wait(channel, NULL, NULL, deadline_ns))
            kvs_sleep_ns(10 * KVS_MS); /* a long audit stops the heartbeat */
    }
    if (answer.value)
        return KVS_FAIL(KVSHM_CORRUPT, "%.*s", KVS_STORE_TEXT_BYTES - 1,
                        channel->store.header->warning);
    return KVSHM_OK;
}

struct scrub {
    const struct kvs_store *store;
    int data_fd;
    uint64_t n_read;
    uint64_t n_corrupt;
    bool lacks_memory;
};

static void scrub_object(void *context, uint32_t id, const struct kvs_disk_object *object)
{
    struct scrub *scrub = context;
    const struct kvs_store_index *index = &scrub->store->disk;

    if (!object)
        return; /* the server may be writing that entry just now */

    const struct kvs_found found =
        kvs_store_index_hit(index, &object->name.key, object->name.bytes);
    if (found.record != id || found.first_unit != object->first_unit)
        return; /* it has been evicted, and the index file does not say so yet */

    size_t span = kvs_store_span(scrub->store, found.bytes);
    void *bytes = aligned_alloc(KVS_STORE_UNIT_BYTES, span);
    if (!bytes) {
        scrub->lacks_memory = true;
        return;
    }

    bool is_whole =
        pread(scrub->data_fd, bytes, span, (off_t)kvs_store_index_offset(index, found)) ==
            (ssize_t)span &&
        kvs_object_checksum(object->name.key.bytes, bytes, found.bytes) == object->checksum;
    free(bytes);
    scrub->n_read++;
    scrub->n_corrupt += !is_whole && kvs_store_index_holds(index, kvs_found_receipt(found));
}

static enum kvshm_status scrub_disk(struct scrub *scrub)
{
    const char *dir = scrub->store->header->disk_dir;
    int index_fd;
    enum kvshm_status status = kvs_disk_open_file(dir, KVS_DISK_INDEX_FILE, O_RDONLY, &index_fd);

    if (status)
        return status;
    status = kvs_disk_open_file(dir, KVS_DISK_DATA_FILE, O_RDONLY | O_DIRECT, &scrub->data_fd);
    if (!status) {
        status = kvs_disk_read_index(index_fd, scrub->store->shape.disk, scrub_object, scrub);
        close(scrub->data_fd);
    }
    close(index_fd);
    if (!status && scrub->lacks_memory)
        return KVS_FAIL(KVSHM_NO_MEMORY, "out of memory");
    if (!status && scrub->n_corrupt)
        return KVS_FAIL(KVSHM_CORRUPT,
                        "%" PRIu64 " of the %" PRIu64 " objects on its disk fail their checksum, "
                        "and will be dropped when they are read",
                        scrub->n_corrupt, scrub->n_read);
    return status;
}

enum kvshm_status kvshm_store_check(const char *name, uint64_t *n_objects)
{
    struct kvs_channel channel = {0};
    struct scrub scrub = {.store = &channel.store};
    struct kvs_name checked;
    enum kvshm_status status = kvs_store_read_name(name, &checked);

    if (status || (status = kvs_store_open(&channel.store, &checked, KVS_STORE_READER)))
        return status;
    if (kvs_store_is_served(&channel.store, kvs_now_ns())) {
        kvs_store_close(&channel.store);
        if (!(status = kvs_channel_open(&channel, &checked, KVS_STORE_LEADER)))
            status = audit(&channel);
    }
    if (!status && channel.store.shape.disk.n_records)
        status = scrub_disk(&scrub);
    kvs_channel_close(&channel);
    if (n_objects)
        *n_objects = scrub.n_read;
    return status ? KVS_FAIL(status, "store \"%s\": %s", name, kvshm_last_error()) : KVSHM_OK;
}
