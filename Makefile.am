ACLOCAL_AMFLAGS = -I build-aux/m4

# Every object depends on config.h, so all are rebuilt when configure finds another library.
AM_CPPFLAGS = -D_GNU_SOURCE -include $(top_builddir)/config.h -I$(top_srcdir)/include
AM_CFLAGS = -std=c11 -Wall -Wextra
STRICT_CFLAGS = $(AM_CFLAGS) -Wconversion -Wshadow -Wmissing-prototypes $(WERROR)

pkginclude_HEADERS = \
	include/kvshm/events.h \
	include/kvshm/inspect.h \
	include/kvshm/kernel.h \
	include/kvshm/kvshm.h \
	include/kvshm/launch.h \
	include/kvshm/leader.h \
	include/kvshm/pool.h \
	include/kvshm/sched.h \
	include/kvshm/status.h \
	include/kvshm/transfer.h \
	include/kvshm/types.h \
	include/kvshm/worker.h
pkgconfig_DATA = kvshm.pc

# The library. Tests link libcore.la, to reach what the version script hides.
lib_LTLIBRARIES = libkvshm.la
libkvshm_la_SOURCES = workers/device/cuda_image.c
libkvshm_la_CFLAGS = $(STRICT_CFLAGS)
libkvshm_la_LIBADD = libcore.la
# It is never unloaded, since kvshm_leader_abandon() leaves an exit handler behind.
libkvshm_la_LDFLAGS = -version-info $(ABI_VERSION) -Wl,-z,nodelete \
	-Wl,--version-script=$(srcdir)/src/libkvshm.map
EXTRA_libkvshm_la_DEPENDENCIES = src/libkvshm.map

noinst_LTLIBRARIES = libcore.la
libcore_la_CFLAGS = $(STRICT_CFLAGS) -fno-semantic-interposition $(NETTLE_CFLAGS) $(NUMA_CFLAGS)
libcore_la_LIBADD = $(NETTLE_LIBS) $(NUMA_LIBS)
libcore_la_SOURCES = \
	shm/adoption.c \
	shm/adoption.h \
	shm/wakeup.c \
	shm/wakeup.h \
	shm/name_reservation.c \
	shm/name_reservation.h \
	shm/recovery.h \
	shm/erase.c \
	shm/erase.h \
	shm/event_log.c \
	shm/event_log.h \
	shm/format.h \
	shm/health.c \
	shm/health.h \
	shm/layout.c \
	shm/layout.h \
	shm/liveness.c \
	shm/liveness.h \
	shm/mailbox.c \
	shm/mailbox.h \
	shm/model.c \
	shm/model.h \
	shm/name.c \
	shm/name.h \
	shm/object.c \
	shm/object.h \
	shm/placement.c \
	shm/placement.h \
	shm/leftovers.c \
	shm/leftovers.h \
	shm/segment.c \
	shm/segment.h \
	shm/segment_lead.c \
	shm/stall.c \
	shm/stall.h \
	src/base/arith.h \
	src/base/clock.h \
	src/base/error.c \
	src/base/error.h \
	src/base/job.c \
	src/base/job.h \
	src/base/opts.c \
	src/base/opts.h \
	src/base/sha256.h \
	src/base/text.c \
	src/base/text.h \
	src/cache/allocate.c \
	src/cache/audit.c \
	src/cache/audit.h \
	src/cache/pool/block.h \
	src/cache/config/config.c \
	src/cache/config/config.h \
	src/cache/config/groups.c \
	src/cache/coordinator.c \
	src/cache/coordinator.h \
	src/cache/eviction/eviction.h \
	src/cache/eviction/adaptive.c \
	src/cache/eviction/lru.c \
	src/cache/host_tier.c \
	src/cache/host_tier.h \
	src/cache/pool/index.c \
	src/cache/pool/index.h \
	src/cache/key.c \
	src/cache/key.h \
	src/cache/keying.c \
	src/cache/kinds/kind.h \
	src/cache/kinds/chunked.c \
	src/cache/kinds/cross.c \
	src/cache/kinds/full.c \
	src/cache/kinds/mamba.c \
	src/cache/kinds/window.c \
	src/cache/lookup.c \
	src/cache/pool/pool.c \
	src/cache/pool/pool.h \
	src/cache/pool/free_queue.h \
	src/cache/rebuild.c \
	src/cache/pool/retention.c \
	src/cache/pool/retention.h \
	src/cache/eviction/reuse.c \
	src/cache/eviction/reuse.h \
	src/cache/config/sizing.c \
	src/cache/table.c \
	src/cache/table.h \
	src/inspect/dump_format.c \
	src/inspect/dump_format.h \
	src/inspect/dump_read.c \
	src/inspect/dump_write.c \
	src/inspect/events.c \
	src/inspect/hand_over.c \
	src/inspect/inspector.c \
	src/inspect/inspector.h \
	src/inspect/report.c \
	src/inspect/snapshot.c \
	src/inspect/survey.c \
	src/launch/process_tree.c \
	src/launch/supervisor.c \
	src/launch/supervisor.h \
	src/launch/launch.c \
	src/launch/member.c \
	src/launch/watch.c \
	src/launch/watch.h \
	src/leader/event_writer.c \
	src/leader/event_writer.h \
	src/leader/ending.c \
	src/leader/frame.c \
	src/leader/group.c \
	src/leader/identity.c \
	src/leader/leader.h \
	src/leader/message.c \
	src/leader/pause.c \
	src/leader/plan.c \
	src/leader/ranks.c \
	src/leader/ranks.h \
	src/leader/recover.c \
	src/leader/seq.c \
	src/leader/seq_audit.c \
	src/leader/seq_memory.c \
	src/leader/seq_retain.c \
	src/leader/seq_stop.c \
	src/leader/seq_text.c \
	src/leader/seq_transfer.c \
	src/leader/spec.c \
	src/leader/spec.h \
	src/leader/step.c \
	src/leader/tickets.c \
	src/leader/tickets.h \
	src/leader/withdraw.c \
	src/sched/queue.c \
	src/sched/queue.h \
	src/sched/request_table.c \
	src/sched/request_table.h \
	src/sched/sched.c \
	src/sched/sched_commit.c \
	src/sched/sched_plan.c \
	src/sched/scheduler.h \
	workers/attach.c \
	workers/device/backend.h \
	workers/device/backend_cuda.c \
	workers/device/backend_host.c \
	workers/nccl/comm.c \
	workers/nccl/comm.h \
	workers/device/cuda_driver.c \
	workers/device/cuda_driver.h \
	workers/device/gather.h \
	workers/device/batch_tables.c \
	workers/device/batch_tables.h \
	workers/device/gpu.c \
	workers/device/gpu.h \
	workers/inbox.c \
	workers/link.c \
	workers/nccl/library.c \
	workers/nccl/library.h \
	workers/device/packer.c \
	workers/device/packer.h \
	workers/device/packet.h \
	workers/rejoin.c \
	workers/steps.c \
	workers/transfers.c \
	workers/transfers.h \
	workers/upload.c \
	workers/device_wait.c \
	workers/worker.h

# The kernel, as the bytes of a C initialiser.
if HAVE_CUDA
BUILT_SOURCES = workers/device/apply.inc
workers/device/apply.inc: workers/device/apply.cu workers/device/gather.h workers/device/packet.h include/kvshm/kernel.h
	$(AM_V_GEN)$(MKDIR_P) workers/device && \
	$(NVCC) $(NVCCFLAGS) -I$(srcdir) -I$(srcdir)/include -fatbin -o workers/device/apply.fatbin \
	  $(srcdir)/workers/device/apply.cu && \
	od -An -v -tu1 workers/device/apply.fatbin | sed 's/[0-9][0-9]*/&,/g' >$@.tmp && mv $@.tmp $@
endif
CLEANFILES = workers/device/apply.inc workers/device/apply.fatbin

bin_PROGRAMS = kvshm
kvshm_CFLAGS = $(STRICT_CFLAGS) $(JSON_C_CFLAGS) $(NETTLE_CFLAGS) $(ZMQ_CFLAGS)
kvshm_LDADD = libkvshm.la $(NETTLE_LIBS) $(JSON_C_LIBS) $(ZMQ_LIBS) -lm
kvshm_SOURCES = \
	src/cli/bench/bench.c \
	src/cli/bench/bench.h \
	src/cli/bench/admit.c \
	src/cli/bench/age.c \
	src/cli/bench/decode.c \
	src/cli/bench/floor.c \
	src/cli/bench/rank.c \
	src/cli/common/cli.h \
	src/cli/events/events.c \
	src/cli/events/events.h \
	src/cli/inspect/groups.c \
	src/cli/inspect/hand_over.c \
	src/cli/common/hosts.c \
	src/cli/inspect/inspect.c \
	src/cli/main.c \
	src/cli/inspect/metrics.c \
	src/cli/replay/mini_kv.c \
	src/cli/replay/mini_kv.h \
	src/cli/replay/mini_model.c \
	src/cli/replay/mini_model.h \
	src/cli/replay/mini_read.c \
	src/cli/common/options.c \
	src/cli/common/output.c \
	src/cli/replay/replay.c \
	src/cli/replay/replay.h \
	src/cli/replay/groups.c \
	src/cli/replay/job.c \
	src/cli/replay/leader.c \
	src/cli/replay/rank.c \
	src/cli/replay/summary.c \
	src/cli/inspect/report.c \
	src/cli/inspect/report.h \
	src/cli/inspect/report_json.c \
	src/cli/inspect/report_text.c \
	src/trace/json_rows.c \
	src/trace/json_rows.h \
	src/cli/run/run.c \
	src/cli/common/signals.c \
	src/cli/size/size.c \
	src/cli/size/size.h \
	src/cli/size/bound.c \
	src/cli/size/plot.c \
	src/cli/common/supervise.c \
	src/cli/inspect/top.c \
	src/trace/trace.c \
	src/trace/trace.h \
	src/trace/read.c \
	src/trace/synthetic.c
if HAVE_ZMQ
kvshm_SOURCES += src/cli/events/wire.c src/cli/events/wire.h src/cli/events/zmq.c
endif

# The relay is no part of the library, and only its program links MPI.
noinst_LTLIBRARIES += librelay.la
librelay_la_CFLAGS = $(STRICT_CFLAGS)
librelay_la_SOURCES = \
	src/relay/feed.c \
	src/relay/feed.h \
	src/relay/part.c \
	src/relay/part.h \
	src/relay/relay.c \
	src/relay/relay.h \
	src/relay/wire.c \
	src/relay/wire.h
if HAVE_MPI
bin_PROGRAMS += kvshm-relay
kvshm_relay_SOURCES = src/relay/mpi.c
kvshm_relay_CFLAGS = $(STRICT_CFLAGS) $(MPI_CFLAGS)
kvshm_relay_LDADD = librelay.la libcore.la $(MPI_LIBS)
endif

dist_man1_MANS = man/kvshm.1
dist_man7_MANS = man/kvshm.7
dist_man3_MANS = \
	man/kvshm_connector.3 \
	man/kvshm_events_open.3 \
	man/kvshm_inspector_open.3 \
	man/kvshm_last_error.3 \
	man/kvshm_launch_start.3 \
	man/kvshm_layout_create.3 \
	man/kvshm_leader_create.3 \
	man/kvshm_message_send.3 \
	man/kvshm_sched_create.3 \
	man/kvshm_seq_admit.3 \
	man/kvshm_seq_create.3 \
	man/kvshm_seq_retain.3 \
	man/kvshm_step_publish.3 \
	man/kvshm_worker_attach.3 \
	man/kvshm_worker_comm.3 \
	man/kvshm_worker_tables.3 \
	man/kvshm_worker_next.3

# A page covers several functions. Each of the others gets a link to it.
man3_aliases = sed -n '/^\.Nm kvshm_/ { s/^\.Nm //; s/ .*//; p; }' "$(srcdir)/$$page" | sed 1d
install-data-hook:
	for page in $(dist_man3_MANS); do for alias in `$(man3_aliases)`; do \
	  ln -sf "$${page#man/}" "$(DESTDIR)$(man3dir)/$$alias.3" || exit; done; done
uninstall-hook:
	for page in $(dist_man3_MANS); do for alias in `$(man3_aliases)`; do \
	  rm -f "$(DESTDIR)$(man3dir)/$$alias.3"; done; done

dist_doc_DATA = \
	LICENSE \
	README.md \
	docs/architecture.md \
	docs/events.md \
	docs/eviction.md \
	docs/gpu.md \
	docs/hosts.md \
	docs/integrating.md \
	docs/kinds.md \
	docs/limits.md \
	docs/performance.md \
	docs/python.md \
	docs/recovery.md \
	docs/replay.md \
	docs/size.svg \
	docs/transfers.md \
	docs/troubleshooting.md \
	docs/vllm.md

EXTRA_DIST = \
	CHANGELOG.md \
	CONTRIBUTING.md \
	MANIFEST.in \
	bench/compare.py \
	bench/spread.py \
	bench/vllm_peer.py \
	examples/llama.py \
	examples/tp_generate.py \
	pyproject.toml \
	python/kvshm/__init__.py \
	python/kvshm/__main__.py \
	python/kvshm/_library.py \
	python/kvshm/_structs.py \
	python/kvshm/arrays.py \
	python/kvshm/errors.py \
	python/kvshm/inspector.py \
	python/kvshm/launch.py \
	python/kvshm/leader.py \
	python/kvshm/options.py \
	python/kvshm/py.typed \
	python/kvshm/records.py \
	python/kvshm/sched.py \
	python/kvshm/vllm/__init__.py \
	python/kvshm/vllm/config.py \
	python/kvshm/vllm/manager.py \
	python/kvshm/vllm/scheduler.py \
	python/kvshm/worker.py \
	scripts/check \
	scripts/check-abi \
	scripts/check-dist \
	scripts/check-engines \
	scripts/check-gpu \
	scripts/check-protocol \
	scripts/demo \
	scripts/fuzz \
	scripts/lib.sh \
	setup.py \
	src/libkvshm.abi \
	src/libkvshm.constants \
	src/libkvshm.map \
	workers/device/apply.cu

include tests/tests.mk
