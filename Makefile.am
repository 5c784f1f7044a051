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
libkvshm_la_SOURCES = workers/cuda_image.c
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
	shm/bell.c \
	shm/bell.h \
	shm/booking.c \
	shm/booking.h \
	shm/era.h \
	shm/erase.c \
	shm/erase.h \
	shm/event_log.c \
	shm/event_log.h \
	shm/format.h \
	shm/health.c \
	shm/health.h \
	shm/layout.c \
	shm/layout.h \
	shm/life.c \
	shm/life.h \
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
	shm/remains.c \
	shm/remains.h \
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
	src/cache/block.h \
	src/cache/config.c \
	src/cache/config.h \
	src/cache/config_groups.c \
	src/cache/coordinator.c \
	src/cache/coordinator.h \
	src/cache/eviction.h \
	src/cache/eviction_adaptive.c \
	src/cache/eviction_lru.c \
	src/cache/host_tier.c \
	src/cache/host_tier.h \
	src/cache/index.c \
	src/cache/index.h \
	src/cache/key.c \
	src/cache/key.h \
	src/cache/keying.c \
	src/cache/kind.h \
	src/cache/kind_chunked.c \
	src/cache/kind_cross.c \
	src/cache/kind_full.c \
	src/cache/kind_mamba.c \
	src/cache/kind_window.c \
	src/cache/lookup.c \
	src/cache/pool.c \
	src/cache/pool.h \
	src/cache/queue.h \
	src/cache/rebuild.c \
	src/cache/retention.c \
	src/cache/retention.h \
	src/cache/reuse.c \
	src/cache/reuse.h \
	src/cache/sizing.c \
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
	src/launch/family.c \
	src/launch/keeper.c \
	src/launch/keeper.h \
	src/launch/launch.c \
	src/launch/member.c \
	src/launch/watch.c \
	src/launch/watch.h \
	src/leader/announcer.c \
	src/leader/announcer.h \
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
	workers/backend.h \
	workers/backend_cuda.c \
	workers/backend_host.c \
	workers/comm.c \
	workers/comm.h \
	workers/cuda_driver.c \
	workers/cuda_driver.h \
	workers/gather.h \
	workers/gatherer.c \
	workers/gatherer.h \
	workers/gpu.c \
	workers/gpu.h \
	workers/inbox.c \
	workers/link.c \
	workers/nccl_library.c \
	workers/nccl_library.h \
	workers/packer.c \
	workers/packer.h \
	workers/packet.h \
	workers/rejoin.c \
	workers/steps.c \
	workers/transfers.c \
	workers/transfers.h \
	workers/upload.c \
	workers/vigil.c \
	workers/worker.h

# The kernel, as the bytes of a C initialiser.
if HAVE_CUDA
BUILT_SOURCES = workers/apply.inc
workers/apply.inc: workers/apply.cu workers/gather.h workers/packet.h include/kvshm/kernel.h
	$(AM_V_GEN)$(MKDIR_P) workers && \
	$(NVCC) $(NVCCFLAGS) -I$(srcdir) -I$(srcdir)/include -fatbin -o workers/apply.fatbin \
	  $(srcdir)/workers/apply.cu && \
	od -An -v -tu1 workers/apply.fatbin | sed 's/[0-9][0-9]*/&,/g' >$@.tmp && mv $@.tmp $@
endif
CLEANFILES = workers/apply.inc workers/apply.fatbin

bin_PROGRAMS = kvshm
kvshm_CFLAGS = $(STRICT_CFLAGS) $(JSON_C_CFLAGS) $(NETTLE_CFLAGS) $(ZMQ_CFLAGS)
kvshm_LDADD = libkvshm.la $(NETTLE_LIBS) $(JSON_C_LIBS) $(ZMQ_LIBS) -lm
kvshm_SOURCES = \
	src/cli/bench.c \
	src/cli/bench.h \
	src/cli/bench_admit.c \
	src/cli/bench_age.c \
	src/cli/bench_decode.c \
	src/cli/bench_floor.c \
	src/cli/bench_rank.c \
	src/cli/cli.h \
	src/cli/events.c \
	src/cli/events.h \
	src/cli/groups.c \
	src/cli/hand_over.c \
	src/cli/hosts.c \
	src/cli/inspect.c \
	src/cli/main.c \
	src/cli/metrics.c \
	src/cli/mini_kv.c \
	src/cli/mini_kv.h \
	src/cli/mini_model.c \
	src/cli/mini_model.h \
	src/cli/mini_read.c \
	src/cli/options.c \
	src/cli/output.c \
	src/cli/replay.c \
	src/cli/replay.h \
	src/cli/replay_groups.c \
	src/cli/replay_job.c \
	src/cli/replay_leader.c \
	src/cli/replay_rank.c \
	src/cli/replay_summary.c \
	src/cli/report.c \
	src/cli/report.h \
	src/cli/report_json.c \
	src/cli/report_text.c \
	src/cli/rows.c \
	src/cli/rows.h \
	src/cli/run.c \
	src/cli/signals.c \
	src/cli/size.c \
	src/cli/size.h \
	src/cli/size_bound.c \
	src/cli/size_plot.c \
	src/cli/supervise.c \
	src/cli/top.c \
	src/cli/trace.c \
	src/cli/trace.h \
	src/cli/trace_read.c \
	src/cli/trace_synthetic.c
if HAVE_ZMQ
kvshm_SOURCES += src/cli/events_wire.c src/cli/events_wire.h src/cli/events_zmq.c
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
	workers/apply.cu

include tests/tests.mk
