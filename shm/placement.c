/* SPDX-License-Identifier: Apache-2.0 */
#include "shm/placement.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <numaif.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "src/base/arith.h"
#include "src/base/error.h"
#include "src/base/opts.h"

enum {
    MAX_NODES = 1024,
    MASK_BITS = MAX_NODES + 1, /* the kernel reads one bit fewer than it is told */
    WORD_BITS = sizeof(long) * CHAR_BIT,
    LINE_BYTES = 4096
};

struct node_mask {
    unsigned long words[MAX_NODES / WORD_BITS];
};

static struct node_mask mask_of(uint32_t node)
{
    struct node_mask mask = {0};

    mask.words[node / WORD_BITS] = 1UL << node % WORD_BITS;
    return mask;
}

/* The line is empty if the file cannot be read. */
static void read_sysfs(const char *file, char line[LINE_BYTES])
{
    const char *root = secure_getenv(KVS_ENV_SYSFS);
    char path[PATH_MAX];

    snprintf(path, sizeof(path), "%s/%s", root ? root : "/sys", file);

    FILE *stream = fopen(path, "re");
    if (!stream || !fgets(line, LINE_BYTES, stream))
        *line = '\0';
    if (stream)
        fclose(stream);
}

/* Parse a sysfs file that lists CPUs or nodes, like "0-7,16-23". */
static cpu_set_t read_list(const char *file)
{
    char line[LINE_BYTES];
    cpu_set_t set;

    CPU_ZERO(&set);
    read_sysfs(file, line);
    for (char *at = line; isdigit((unsigned char)*at); at += *at == ',') {
        unsigned long first = strtoul(at, &at, 10);
        unsigned long last = *at == '-' ? strtoul(at + 1, &at, 10) : first;

        for (; first <= last && first < CPU_SETSIZE; first++)
            CPU_SET(first, &set);
    }
    return set;
}

void kvs_cpus_format(const cpu_set_t *cpus, char *text, size_t room)
{
    size_t used = 0;

    *text = '\0';
    for (size_t first = 0, end; first < CPU_SETSIZE && used < room; first = end + 1) {
        for (end = first; end < CPU_SETSIZE && CPU_ISSET(end, cpus);)
            end++;
        if (end > first)
            used += (size_t)snprintf(text + used, room - used, "%s%zu", used ? "," : "", first);
        if (end > first + 1 && used < room)
            used += (size_t)snprintf(text + used, room - used, "-%zu", end - 1);
    }
    if (used >= room)
        memcpy(text + room - 4, "...", 4);
}

uint32_t kvs_node_of_device(const char *pci_address)
{
    char file[96];
    char line[LINE_BYTES];

    snprintf(file, sizeof(file), "bus/pci/devices/%s/numa_node", pci_address);
    for (char *at = file; *at; at++) /* CUDA writes its digits in capitals */
        *at = (char)tolower((unsigned char)*at);
    read_sysfs(file, line);

    unsigned long node = isdigit((unsigned char)*line) ? strtoul(line, NULL, 10) : MAX_NODES;
    return node < MAX_NODES ? (uint32_t)node : KVSHM_NO_NODE;
}

uint32_t kvs_node_of_page(const void *address)
{
    int node;

    if (get_mempolicy(&node, NULL, 0, (void *)address, MPOL_F_NODE | MPOL_F_ADDR) != 0)
        return KVSHM_NO_NODE;
    return (uint32_t)node;
}

/* A private page has no node before it is written. */
uint32_t kvs_node_of_own(void *start, size_t bytes)
{
    char *middle = (char *)start + bytes / 2;

    *(volatile char *)middle = 0;
    return kvs_node_of_page(middle);
}

enum kvshm_status kvs_placer_open(struct kvs_placer *placer, const char *option)
{
    const char *text = option ? option : kvs_env_text(KVS_ENV_NUMA);
    const cpu_set_t nodes = read_list("devices/system/node/online");
    bool is_off = false;

    *placer = (struct kvs_placer){.node = KVSHM_NO_NODE};
    for (const char *word = text; word; word = strchr(word, ',') ? strchr(word, ',') + 1 : NULL) {
        size_t length = strcspn(word, ",");

        if (length == 3 && strncmp(word, "off", length) == 0)
            is_off = true;
        else if (length == 6 && strncmp(word, "strict", length) == 0)
            placer->is_strict = true;
        else if (length > 5 && strncmp(word, "node=", 5) == 0 &&
                 strspn(word + 5, "0123456789") == length - 5 &&
                 strtoul(word + 5, NULL, 10) < MAX_NODES)
            placer->node = (uint32_t)strtoul(word + 5, NULL, 10);
        else if (length != 4 || strncmp(word, "auto", length) != 0)
            return KVS_FAIL(KVSHM_INVALID,
                            "%s is \"%.40s\": use auto, off, strict, node=N or strict,node=N",
                            option ? "numa" : "$" KVS_ENV_NUMA, text);
    }
    placer->is_on = !is_off && (CPU_COUNT(&nodes) > 1 || placer->node != KVSHM_NO_NODE);
    return KVSHM_OK;
}

/* Keep kvshm_last_error() as the warning, or in strict mode fail with it. */
static enum kvshm_status warn(struct kvs_placer *placer)
{
    if (placer->is_strict)
        return KVS_FAIL(KVSHM_SYSTEM, "strict NUMA placement has failed: %s", kvshm_last_error());
    if (!*placer->warning)
        snprintf(placer->warning, sizeof(placer->warning), "%s", kvshm_last_error());
    return KVSHM_OK;
}

static enum kvshm_status warn_of_refusal(struct kvs_placer *placer, const char *call)
{
    const char *hint = errno == EPERM    ? " (a container needs CAP_SYS_NICE)"
                       : errno == EINVAL ? " (the node is not among those allowed)"
                                         : "";

    kvs_set_os_error(errno, "%s to node %u was refused%s", call, placer->node, hint);
    return warn(placer);
}

/* A policy that the user has set, as with numactl, comes before a node of our own choice. */
static bool has_inherited_policy(void)
{
    int mode;

    return get_mempolicy(&mode, NULL, 0, NULL, 0) == 0 && mode != MPOL_DEFAULT;
}

/* On tmpfs the policy stays with the object, so a mapping that is never touched can set it. */
enum kvshm_status kvs_placer_place_object(struct kvs_placer *placer, int fd, uint64_t offset,
                                          uint64_t bytes)
{
    unsigned cpu;

    if (!placer->is_on || (placer->node == KVSHM_NO_NODE &&
                           (has_inherited_policy() || getcpu(&cpu, &placer->node) != 0)))
        return KVSHM_OK;

    void *start = mmap(NULL, bytes, PROT_NONE, MAP_SHARED, fd, (off_t)offset);
    if (start == MAP_FAILED)
        return warn_of_refusal(placer, "mmap for mbind");

    enum kvshm_status status = KVSHM_OK;
    if (mbind(start, bytes, MPOL_PREFERRED, mask_of(placer->node).words, MASK_BITS, 0) != 0)
        status = warn_of_refusal(placer, "mbind");
    munmap(start, bytes);
    return status;
}

static enum kvshm_status choose_cpus(struct kvs_placer *placer, cpu_set_t *cpus)
{
    char text[64];
    cpu_set_t allowed;

    CPU_ZERO(cpus);
    if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0)
        return warn_of_refusal(placer, "sched_getaffinity for binding");
    snprintf(text, sizeof(text), "devices/system/node/node%u/cpulist", placer->node);
    *cpus = read_list(text);
    CPU_AND(cpus, cpus, &allowed);
    if (CPU_COUNT(cpus))
        return KVSHM_OK;
    kvs_cpus_format(&allowed, text, sizeof(text));
    kvs_set_error("node %u has none of the allowed CPUs, %s", placer->node, text);
    return warn(placer);
}

enum kvshm_status kvs_placer_bind_thread(struct kvs_placer *placer, const char *pci_address)
{
    bool is_chosen = placer->node != KVSHM_NO_NODE;
    cpu_set_t cpus;

    if (!placer->is_on || (!is_chosen && !*pci_address))
        return KVSHM_OK;
    if (!is_chosen && (placer->node = kvs_node_of_device(pci_address)) == KVSHM_NO_NODE) {
        kvs_set_error("the node of GPU %s is unknown", pci_address);
        return warn(placer);
    }

    enum kvshm_status status = choose_cpus(placer, &cpus);
    if (!status && (is_chosen || !has_inherited_policy()) &&
        set_mempolicy(MPOL_PREFERRED, mask_of(placer->node).words, MASK_BITS) != 0)
        status = warn_of_refusal(placer, "set_mempolicy");
    if (!status && CPU_COUNT(&cpus) && sched_setaffinity(0, sizeof(cpus), &cpus) != 0)
        status = warn_of_refusal(placer, "sched_setaffinity");
    return status;
}

/*
 * A failure is ignored: binding the thread has already warned if the kernel refuses this node.
 * Pinned pages cannot move, and stay where their thread's policy put them.
 */
void kvs_placer_place_memory(const struct kvs_placer *placer, void *start, size_t bytes)
{
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    size_t lead = kvs_round_up((uintptr_t)start, page_bytes) - (uintptr_t)start;

    if (placer->is_on && placer->node != KVSHM_NO_NODE && bytes >= lead + page_bytes)
        mbind((char *)start + lead, (bytes - lead) / page_bytes * page_bytes, MPOL_PREFERRED,
              mask_of(placer->node).words, MASK_BITS, MPOL_MF_MOVE);
}
