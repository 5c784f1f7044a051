/* SPDX-License-Identifier: Apache-2.0 */
/* NUMA placement, on a fake sysfs tree. The system calls are real unless a test says otherwise. */
#include <dlfcn.h>
#include <errno.h>
#include <numaif.h>
#include <sched.h>

#include "src/leader/leader.h"
#include "tests/support/reports.h"

static char root[] = "/tmp/kvshm-sysfs-XXXXXX";
static int refusal;       /* if not zero, the errno of mbind() and set_mempolicy() */
static bool invents_cpus; /* then `affinity` stands in for the kernel's */
static cpu_set_t affinity;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
__typeof__(mbind) __real_mbind;
__typeof__(set_mempolicy) __real_set_mempolicy;
__typeof__(sched_getaffinity) __real_sched_getaffinity;
__typeof__(sched_setaffinity) __real_sched_setaffinity;

long __wrap_mbind(void *start, unsigned long bytes, int mode, const unsigned long *mask,
                  unsigned long bits, unsigned flags)
{
    return (errno = refusal) ? -1 : __real_mbind(start, bytes, mode, mask, bits, flags);
}

long __wrap_set_mempolicy(int mode, const unsigned long *mask, unsigned long bits)
{
    return (errno = refusal) ? -1 : invents_cpus ? 0 : __real_set_mempolicy(mode, mask, bits);
}

int __wrap_sched_getaffinity(pid_t pid, size_t bytes, cpu_set_t *cpus)
{
    *cpus = affinity;
    return invents_cpus ? 0 : __real_sched_getaffinity(pid, bytes, cpus);
}

int __wrap_sched_setaffinity(pid_t pid, size_t bytes, const cpu_set_t *cpus)
{
    affinity = *cpus;
    return invents_cpus ? 0 : __real_sched_setaffinity(pid, bytes, cpus);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void run_shell(const void *script)
{
    execl("/bin/sh", "sh", "-ec", script, "sh", root, NULL);
}

static void put(const char *file, const char *text)
{
    char script[256];

    snprintf(script, sizeof(script), "f=$1/%s; mkdir -p ${f%%/*}; echo '%s' >$f", file, text);
    assert_int_equal(join(spawn(run_shell, script)), 0);
}

/* The stand-in driver's first GPU is on `gpu_node`, and node 0 has CPUs 0-15. */
static void make_host(const char *gpu_node, int first_cpu, int last_cpu)
{
    assert_non_null(dlopen("tests/workers/fake/libcuda.so.1", RTLD_NOW));
    put("devices/system/node/online", "0-1");
    put("devices/system/node/node0/cpulist", "0-15");
    put("bus/pci/devices/0000:3b:00.0/numa_node", gpu_node);
    refusal = 0;
    invents_cpus = true;
    CPU_ZERO(&affinity);
    for (int cpu = first_cpu; cpu <= last_cpu; cpu++)
        CPU_SET((size_t)cpu, &affinity);
}

static struct kvshm_leader *open_placed(const char *numa)
{
    return open_group((struct kvshm_leader_opts){.name = test_name(), .numa = numa},
                      (struct kvshm_pool_opts){.n_blocks = 8, .host_blocks = 8});
}

static void assert_placed(const char *cpus, const char *warning)
{
    const char *own = kvshm_worker_get(attach(open_placed("off"), 0, "cuda"))->warning;
    const struct kvshm_report *report = report_on(test_name());

    assert_string_equal(report->ranks[0].cpus, cpus);
    assert_string_equal(report->ranks[0].warning, own);
    assert_string_equal(own, warning);
    kvshm_report_free(report);
    close_all(NULL);
}

static void assert_strict_fails(const char *text)
{
    const struct kvshm_worker_opts strict = {sizeof(strict), .device = "cuda", .numa = "strict"};
    struct kvshm_worker *worker;

    open_placed("off");
    assert_status(kvshm_worker_attach(test_name(), 0, &strict, 0, &worker), KVSHM_SYSTEM);
    assert_error_has(text);
    close_all(NULL);
}

TEST(a_rank_takes_those_of_its_nodes_cpus_that_it_is_allowed)
{
    make_host("0", 8, 23);
    assert_placed("8-15", "");
    put("devices/system/node/node0/cpulist", "0-3,9,11-12,40-47");
    assert_placed("9,11-12", "");
}

TEST(without_such_a_cpu_or_a_known_node_it_keeps_its_mask_and_warns)
{
    make_host("0", 16, 23);
    assert_placed("16-23", "node 0 has none of the allowed CPUs, 16-23");
    assert_strict_fails("node 0 has none of the allowed CPUs");
    make_host("-1", 8, 23);
    assert_placed("8-23", "the node of GPU 0000:3B:00.0 is unknown");
    assert_strict_fails("is unknown");

    put("devices/system/node/online", "0");
    assert_placed("8-23", ""); /* there is no choice to make */
}

TEST(a_refused_policy_is_one_warning_and_the_cpus_are_still_bound)
{
    const struct kvshm_leader_opts strict = {sizeof(strict), .numa = "strict", .name = test_name()};
    static const char *const texts[] = {"set_mempolicy to node 0 was refused (a container needs "
                                        "CAP_SYS_NICE): Operation not permitted",
                                        "set_mempolicy to node 0 was refused (the node is not "
                                        "among those allowed): Invalid argument"};
    struct kvshm_leader *leader;

    for (int i = 0; i < 2; i++) {
        make_host("0", 8, 23);
        refusal = i ? EINVAL : EPERM;
        assert_strict_fails(texts[i]);
        assert_int_equal(CPU_COUNT(&affinity), 16);
        assert_placed("8-15", texts[i]);

        assert_status(kvshm_leader_create(&strict, &leader), KVSHM_SYSTEM);
        assert_error_has("mbind to node");
        assert_false(object_exists(test_name(), ""));
        check_text(kvshm_leader_stats(open_placed(NULL))->warning, "mbind to node", __FILE__,
                   __LINE__);

        const struct kvshm_report *report = report_on(test_name());
        check_text(report->warning, "mbind to node", __FILE__, __LINE__);
        kvshm_report_free(report);
        close_all(NULL);
    }
}

static int policy_at(const void *address)
{
    int mode = -1;

    get_mempolicy(&mode, NULL, 0, (void *)address, address ? MPOL_F_ADDR : 0);
    return mode;
}

TEST(the_kernel_keeps_the_policies_and_the_inspector_sees_the_pages)
{
    static char pages[8][1 << 16];

    make_host("0", 0, 0);
    put("devices/system/node/node0/cpulist", "0-1023");
    invents_cpus = false;
    if (__real_set_mempolicy(MPOL_DEFAULT, NULL, 0) != 0)
        skip();

    struct kvshm_leader *leader = open_placed("strict,node=0");
    struct kvshm_worker *worker =
        attach_with(leader, 0, (struct kvshm_worker_opts){.numa = "strict,node=0"});
    assert_ok(kvshm_worker_wait_pool(worker, 0, NULL));
    assert_ok(kvshm_worker_register(worker, &(struct kvshm_buffer){pages, sizeof(*pages)}, 1));
    assert_int_equal(policy_at(leader->segment.header), MPOL_PREFERRED);
    assert_int_equal(policy_at(leader->segment.cache), MPOL_PREFERRED);
    assert_int_equal(policy_at(leader->segment.sync.start), MPOL_PREFERRED);
    assert_int_equal(policy_at(NULL), MPOL_PREFERRED);

    const struct kvshm_report *report = report_on(test_name());
    assert_true(report->node == 0 && report->ranks[0].staging_node == 0 &&
                report->ranks[0].tier_node == 0);
    assert_int_equal(report->ranks[0].gpu_node, KVSHM_NO_NODE);
    kvshm_report_free(report);
    close_all(NULL);
    __real_set_mempolicy(MPOL_DEFAULT, NULL, 0);

    check_text(kvshm_leader_stats(open_placed("node=1023"))->warning,
               "mbind to node 1023 was refused", __FILE__, __LINE__);
}

TEST(a_misspelt_option_is_refused)
{
    static const char *const bad[] = {"",          "on",      "node=",   "node=-1",
                                      "node=1024", "strict,", "strictly"};
    struct kvshm_leader *leader;

    for (size_t i = 0; i < COUNT(bad); i++) {
        assert_status(
            kvshm_leader_create(
                &(struct kvshm_leader_opts){sizeof(struct kvshm_leader_opts), .numa = bad[i]},
                &leader),
            KVSHM_INVALID);
        assert_error_has("use auto, off, strict");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(a_rank_takes_those_of_its_nodes_cpus_that_it_is_allowed),
        CASE(without_such_a_cpu_or_a_known_node_it_keeps_its_mask_and_warns),
        CASE(a_refused_policy_is_one_warning_and_the_cpus_are_still_bound),
        CASE(the_kernel_keeps_the_policies_and_the_inspector_sees_the_pages),
        CASE(a_misspelt_option_is_refused),
    };

    if (!mkdtemp(root) || setenv("KVSHM_SYSFS", root, 1) != 0)
        return 1;

    int n_failed = cmocka_run_group_tests(tests, NULL, NULL);
    return join(spawn(run_shell, "rm -r \"$1\"")) || n_failed;
}
