unit_tests = \
	tests/base/job_test \
	tests/base/opts_test \
	tests/cache/config_test \
	tests/cache/eviction_test \
	tests/cache/key_test \
	tests/cache/layout_test \
	tests/cache/local_test \
	tests/cache/mamba_test \
	tests/cache/pool_test \
	tests/cache/resume_test \
	tests/cli/options_test \
	tests/cli/soak_test \
	tests/inspect/audit_test \
	tests/inspect/dump_test \
	tests/inspect/events_test \
	tests/inspect/health_test \
	tests/inspect/recorder_test \
	tests/inspect/stall_test \
	tests/inspect/store_events_test \
	tests/inspect/traffic_test \
	tests/launch/launch_test \
	tests/leader/admission_test \
	tests/leader/adoption_test \
	tests/leader/connector_test \
	tests/leader/cost_test \
	tests/leader/crash_test \
	tests/leader/draft_test \
	tests/leader/engine_test \
	tests/leader/erase_test \
	tests/leader/folding_test \
	tests/leader/fork_test \
	tests/leader/founding_test \
	tests/leader/group_test \
	tests/leader/hybrid_test \
	tests/leader/identity_test \
	tests/leader/memory_test \
	tests/leader/property_test \
	tests/leader/recovery_test \
	tests/leader/retain_test \
	tests/leader/step_test \
	tests/leader/private_store_test \
	tests/leader/store_test \
	tests/leader/transfer_test \
	tests/model/model_test \
	tests/relay/records_test \
	tests/relay/relay_test \
	tests/sched/overtake_test \
	tests/sched/priority_test \
	tests/sched/property_test \
	tests/sched/request_test \
	tests/sched/sched_test \
	tests/shm/liveness_test \
	tests/shm/placement_test \
	tests/shm/poll_test \
	tests/shm/race_test \
	tests/shm/segment_test \
	tests/shm/signal_test \
	tests/store/client_test \
	tests/store/crash_test \
	tests/store/disk_test \
	tests/store/eviction_test \
	tests/store/tier_test \
	tests/vllm/recorded_test \
	tests/workers/copy_test \
	tests/workers/cuda_test \
	tests/workers/offload_test \
	tests/workers/stages_test \
	tests/workers/tables_test \
	tests/workers/upload_test \
	tests/workers/view_test

command_tests = \
	tests/cli/bench.sh \
	tests/cli/build.sh \
	tests/cli/events.sh \
	tests/cli/gpu.sh \
	tests/cli/hand_over.sh \
	tests/cli/hosts.sh \
	tests/cli/inspect.sh \
	tests/cli/kinds.sh \
	tests/cli/metrics.sh \
	tests/cli/mooncake.sh \
	tests/cli/record.sh \
	tests/cli/replay.sh \
	tests/cli/run.sh \
	tests/cli/simulate.sh \
	tests/cli/size.sh \
	tests/cli/store.sh \
	tests/cli/store_replay.sh \
	tests/cli/trace.sh \
	tests/docs/manual.sh \
	tests/inspect/monitoring.sh \
	tests/eviction/suite.sh \
	tests/python/package.sh \
	tests/scripts/circles.sh

TESTS = $(command_tests)
AM_TESTS_ENVIRONMENT = HAVE_CUDA_KERNEL=$(HAVE_CUDA_KERNEL) HAVE_HIREDIS=$(HAVE_HIREDIS) HAVE_MHD=$(HAVE_MHD) \
	HAVE_ZMQ=$(HAVE_ZMQ) CC='$(CC)'; \
	export HAVE_CUDA_KERNEL HAVE_HIREDIS HAVE_MHD HAVE_ZMQ CC;
EXTRA_DIST += $(command_tests) tests/cli/lib.sh tests/cli/network.sh \
	tests/docs/context.h \
	tests/engines/idle_cpu.py \
	tests/engines/test_arrays.py \
	tests/engines/test_convert.py \
	tests/engines/test_example.py \
	tests/engines/test_gpu_stages.py \
	tests/engines/test_identity.py \
	tests/engines/test_kernel_arguments.py \
	tests/engines/test_server.py \
	tests/engines/test_store.py \
	tests/engines/test_store_objects.py \
	tests/engines/test_tier.py \
	tests/engines/test_torchrun.py \
	tests/eviction/suite.py \
	tests/eviction/workloads.py \
	tests/fuzz/disk.c \
	tests/fuzz/dump.c \
	tests/fuzz/remote.c \
	tests/fuzz/trace.c \
	tests/inspect/format-1.dump \
	tests/inspect/format-1.json \
	tests/models/deepseek-v3/config.json \
	tests/models/deepseek-v3.2/config.json \
	tests/models/gemma-3-1b/config.json \
	tests/models/gemma-3-27b/config.json \
	tests/models/gemma-3-4b/config.json \
	tests/models/gpt-oss-20b/config.json \
	tests/models/llama-3.1-70b/config.json \
	tests/models/llama-3.1-8b/config.json \
	tests/models/llama-4-scout/config.json \
	tests/models/nemotron-3-nano-30b/config.json \
	tests/models/nemotron-h-8b/config.json \
	tests/models/qwen3-30b-a3b/config.json \
	tests/models/qwen3-8b/config.json \
	tests/models/qwen3-next-80b/config.json \
	tests/python/manual.py \
	tests/python/test_asyncio.py \
	tests/python/test_calls.py \
	tests/python/test_connector.py \
	tests/python/test_declarations.py \
	tests/python/test_ending.py \
	tests/python/test_events.py \
	tests/python/test_group.py \
	tests/python/test_identity.py \
	tests/python/test_layout.py \
	tests/python/test_model.py \
	tests/python/test_package.py \
	tests/python/test_requests.py \
	tests/python/test_store.py \
	tests/routers/dynamo.py \
	tests/routers/sockets.h \
	tests/serving/cpu_shim-0.dist-info/METADATA \
	tests/serving/cpu_shim-0.dist-info/entry_points.txt \
	tests/serving/cpu_shim/__init__.py \
	tests/serving/cpu_shim/attention.py \
	tests/serving/cpu_shim/eagle.py \
	tests/serving/cpu_shim/interpreter.py \
	tests/serving/cpu_shim/offloading.py \
	tests/serving/cpu_shim/runner.py \
	tests/serving/cpu_shim/sampling.py \
	tests/serving/cpu_shim/states.py \
	tests/serving/fork_server.py \
	tests/serving/hanging.py \
	tests/serving/harness.py \
	tests/serving/test_equal.py \
	tests/serving/test_operator.py \
	tests/serving/test_options.py \
	tests/serving/test_store.py \
	tests/serving/tiny_models.py \
	tests/serving/traffic.py \
	tests/serving/whole_pages.py \
	tests/serving/wrong_block.py \
	tests/sglang/cpu_engine.py \
	tests/sglang/harness.py \
	tests/sglang/test_engine.py \
	tests/sglang/test_pages.py \
	tests/sglang/test_sharing.py \
	tests/shm/recovery.pml \
	tests/shm/ring.pml \
	tests/store/store.pml \
	tests/vllm/connectors.py \
	tests/vllm/device.py \
	tests/vllm/differential.py \
	tests/vllm/engine.py \
	tests/vllm/faults.py \
	tests/vllm/lockstep.py \
	tests/vllm/model_caches.json \
	tests/vllm/model_caches.py \
	tests/vllm/model_cases.py \
	tests/vllm/model_configs.py \
	tests/vllm/model_specs.py \
	tests/vllm/models.json \
	tests/vllm/models.py \
	tests/vllm/plugin.py \
	tests/vllm/real_pools.py \
	tests/vllm/reference.py \
	tests/vllm/subscriber.py \
	tests/vllm/workload.py

check_PROGRAMS += tests/cli/kvshm-faulty

# The command's own objects, with faults wrapped around three of the library's calls.
tests_cli_kvshm_faulty_SOURCES = tests/cli/faults.c workers/device/cuda_image.c
tests_cli_kvshm_faulty_CFLAGS = $(AM_CFLAGS)
tests_cli_kvshm_faulty_LDFLAGS = -Wl,--wrap=kvshm_sched_submit,--wrap=kvshm_step_publish,--wrap=kvshm_worker_done
tests_cli_kvshm_faulty_LDADD = $(kvshm_OBJECTS) libcore.la $(command_libs)
EXTRA_tests_cli_kvshm_faulty_DEPENDENCIES = $(kvshm_OBJECTS)

# The stand-in driver needs the real one's name and nothing that libtool offers.
check_DATA = tests/workers/fake/libcuda.so.1
tests/workers/fake/libcuda.so.1: tests/workers/fake_cuda.c tests/workers/fake_cuda.h \
		tests/support/kept_memory.h tests/workers/cuda_graphs.h tests/workers/grid.c tests/workers/grid.h \
		workers/device/apply.cu workers/device/copy.h workers/device/cuda_driver.h \
		workers/device/gather.h workers/device/packet.h
	$(AM_V_GEN)$(MKDIR_P) tests/workers/fake && \
	$(COMPILE) -shared -fPIC -pthread -Wl,-soname,libcuda.so.1 -o $@ \
	  $(srcdir)/tests/workers/fake_cuda.c $(srcdir)/tests/workers/grid.c

if HAVE_CUDA
check_DATA += tests/workers/cuda_abi.checked
tests/workers/cuda_abi.checked: tests/workers/cuda_abi.c workers/device/cuda_driver.h
	$(AM_V_GEN)$(MKDIR_P) tests/workers && \
	$(NVCC) -I$(srcdir) -I$(srcdir)/include -c -o $@ $(srcdir)/tests/workers/cuda_abi.c
endif

# nvcc knows where nccl.h and the toolkit's headers are.
if HAVE_NCCL_H
check_DATA += tests/workers/fake/libnccl.so.2
tests/workers/fake/libnccl.so.2: tests/workers/fake_nccl.c tests/workers/fake_nccl.h \
		tests/workers/fake_cuda.h workers/nccl/library.h
	$(AM_V_GEN)$(MKDIR_P) tests/workers/fake && \
	$(NVCC) -D_GNU_SOURCE -I$(srcdir) -I$(srcdir)/include -Xcompiler -fPIC -c -o $@.o \
	  $(srcdir)/tests/workers/fake_nccl.c && \
	$(CC) -shared -Wl,-soname,libnccl.so.2 -o $@ $@.o && rm $@.o
endif
CLEANFILES += $(check_DATA)
EXTRA_DIST += tests/workers/cuda_abi.c tests/workers/cuda_graphs.h tests/workers/fake_cuda.c \
	tests/workers/fake_cuda.h tests/workers/fake_nccl.c tests/workers/fake_nccl.h \
	tests/workers/grid.c tests/workers/grid.h

if HAVE_CMOCKA
TESTS += $(unit_tests)
check_PROGRAMS += $(unit_tests)
check_LTLIBRARIES = tests/libsupport.la
if HAVE_NCCL_H
TESTS += tests/workers/comm_test
check_PROGRAMS += tests/workers/comm_test
endif
if HAVE_HIREDIS
TESTS += tests/store/remote_test tests/store/sharing_test
check_PROGRAMS += tests/store/remote_test tests/store/sharing_test
endif
if HAVE_ZMQ
TESTS += tests/cli/publish_test tests/routers/llm_d_test
check_PROGRAMS += tests/cli/publish_test tests/routers/llm_d_test
endif
else
check-local:
	@echo 'The tests need cmocka (Debian: libcmocka-dev). Install it and configure again.' >&2
	@false
endif

AM_CPPFLAGS += $(CMOCKA_CFLAGS)
LDADD = tests/libsupport.la
tests_libsupport_la_SOURCES = \
	tests/support/clock.c tests/support/clock.h tests/support/kept_memory.h \
	tests/support/reports.c tests/support/reports.h tests/support/support.c tests/support/support.h \
	tests/support/traps.c tests/support/traps.h
tests_libsupport_la_LIBADD = libcore.la $(CMOCKA_LIBS) -lpthread

# For the tests that include tests/support/clock.h.
wrap_clock = -Wl,--wrap=clock_gettime,--wrap=sem_clockwait,--wrap=timerfd_settime
tests_inspect_health_test_LDFLAGS = $(wrap_clock)
tests_inspect_recorder_test_LDFLAGS = $(wrap_clock)
tests_inspect_stall_test_LDFLAGS = $(wrap_clock)
tests_inspect_traffic_test_LDFLAGS = $(wrap_clock)
tests_leader_recovery_test_LDFLAGS = $(wrap_clock)
tests_leader_retain_test_LDFLAGS = $(wrap_clock)
tests_shm_poll_test_LDFLAGS = $(wrap_clock)

tests_launch_launch_test_LDFLAGS = -Wl,--wrap=execvpe
tests_leader_adoption_test_SOURCES = \
	tests/leader/adoption_test.c tests/leader/restarts.c tests/leader/restarts.h
tests_leader_recovery_test_SOURCES = \
	tests/leader/recovery_test.c tests/leader/restarts.c tests/leader/restarts.h

tests_leader_property_test_SOURCES = \
	tests/leader/model.c tests/leader/model.h tests/leader/property_test.c
tests_cli_options_test_SOURCES = tests/cli/options_test.c \
	src/cli/common/errors.c src/cli/common/memory.c src/cli/common/numbers.c src/cli/common/options.c
tests_inspect_traffic_test_SOURCES = tests/inspect/traffic_test.c src/cli/inspect/histogram.c
tests_cli_publish_test_CFLAGS = $(AM_CFLAGS) $(ZMQ_CFLAGS)
tests_cli_publish_test_LDADD = $(LDADD) $(ZMQ_LIBS)
tests_routers_llm_d_test_CFLAGS = $(AM_CFLAGS) $(ZMQ_CFLAGS)
tests_routers_llm_d_test_LDADD = $(LDADD) $(ZMQ_LIBS)
device_sources = \
	tests/leader/device.c tests/leader/device.h tests/leader/mixes.c tests/leader/mixes.h
tests_leader_connector_test_SOURCES = $(device_sources) tests/leader/connector_test.c
tests_leader_crash_test_SOURCES = $(device_sources) tests/leader/crash_test.c
tests_leader_crash_test_LDFLAGS = -Wl,--wrap=kvs_segment_adopt_pool
tests_leader_hybrid_test_SOURCES = $(device_sources) tests/leader/hybrid_test.c
tests_model_model_test_CPPFLAGS = $(AM_CPPFLAGS) -DTESTS_DIR='"$(abs_srcdir)/tests/models"'
tests_relay_records_test_LDADD = librelay.la $(LDADD)
tests_relay_relay_test_LDADD = librelay.la $(LDADD)
engine_sources = tests/sched/engine.c tests/sched/engine.h
tests_sched_overtake_test_SOURCES = $(engine_sources) tests/sched/overtake_test.c
tests_sched_priority_test_SOURCES = $(engine_sources) tests/sched/priority_test.c
tests_sched_priority_test_LDFLAGS = -Wl,--wrap=kvshm_seq_get
tests_sched_request_test_SOURCES = $(engine_sources) tests/sched/request_test.c
tests_sched_sched_test_SOURCES = $(engine_sources) tests/sched/sched_test.c
tests_shm_placement_test_LDFLAGS = \
	-Wl,--wrap=mbind,--wrap=set_mempolicy,--wrap=sched_getaffinity,--wrap=sched_setaffinity
tests_shm_race_test_LDFLAGS = -Wl,--wrap=kvs_object_map,--wrap=kvs_object_unmap
store_test_sources = tests/store/stores.c tests/store/stores.h
tests_inspect_store_events_test_SOURCES = $(store_test_sources) tests/inspect/store_events_test.c
tests_store_client_test_SOURCES = $(store_test_sources) tests/store/client_test.c
tests_cli_soak_test_SOURCES = $(store_test_sources) tests/cli/soak_test.c
stored_group_sources = $(store_test_sources) tests/leader/stored_group.c tests/leader/stored_group.h
tests_leader_private_store_test_SOURCES = $(stored_group_sources) tests/leader/private_store_test.c
tests_shm_liveness_test_SOURCES = $(stored_group_sources) tests/shm/liveness_test.c
tests_leader_store_test_SOURCES = $(stored_group_sources) tests/leader/store_test.c
tests_store_disk_test_SOURCES = $(store_test_sources) tests/store/disk_test.c
tests_store_eviction_test_SOURCES = $(store_test_sources) tests/store/eviction_test.c
tests_store_disk_test_CPPFLAGS = $(AM_CPPFLAGS) -DTESTS_DIR='"$(abs_srcdir)/tests/store"'
tests_store_sharing_test_SOURCES = $(store_test_sources) tests/store/sharing_test.c
tests_store_sharing_test_CPPFLAGS = $(tests_store_disk_test_CPPFLAGS)
EXTRA_DIST += tests/store/disk-1/kvshm.data tests/store/disk-1/kvshm.index
tests_store_remote_test_CPPFLAGS = \
	$(AM_CPPFLAGS) $(HIREDIS_CFLAGS) -DTESTS_DIR='"$(abs_srcdir)/tests/store"'
tests_store_remote_test_LDFLAGS = $(wrap_clock)
EXTRA_DIST += tests/store/remote-format-1.value tests/store/servers.sh
tests_vllm_recorded_test_CPPFLAGS = \
	$(AM_CPPFLAGS) -DRECORDED_PATH='"$(abs_srcdir)/tests/vllm/recorded.txt"'
EXTRA_DIST += tests/vllm/recorded.txt
tests_leader_cost_test_LDFLAGS = \
	-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=reallocarray,--wrap=aligned_alloc \
	-Wl,--wrap=kvshm_seq_extend_many
