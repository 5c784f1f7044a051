bin_PROGRAMS += kvshm
kvshm_CFLAGS = $(STRICT_CFLAGS) $(JSON_C_CFLAGS) $(NETTLE_CFLAGS) $(ZMQ_CFLAGS)
kvshm_LDADD = libkvshm.la $(NETTLE_LIBS) $(JSON_C_LIBS) $(ZMQ_LIBS) -lm
kvshm_SOURCES = \
	src/cli/bench/admit.c \
	src/cli/bench/age.c \
	src/cli/bench/bench.c \
	src/cli/bench/bench.h \
	src/cli/bench/decode.c \
	src/cli/bench/floor.c \
	src/cli/bench/rank.c \
	src/cli/common/cli.h \
	src/cli/common/hosts.c \
	src/cli/common/options.c \
	src/cli/common/output.c \
	src/cli/common/stop_signals.c \
	src/cli/common/launch.c \
	src/cli/events/events.c \
	src/cli/events/events.h \
	src/cli/inspect/groups.c \
	src/cli/inspect/hand_over.c \
	src/cli/inspect/inspect.c \
	src/cli/inspect/metrics.c \
	src/cli/inspect/report.c \
	src/cli/inspect/report.h \
	src/cli/inspect/report_json.c \
	src/cli/inspect/report_text.c \
	src/cli/inspect/top.c \
	src/cli/main.c \
	src/cli/replay/cache_group.c \
	src/cli/replay/job.c \
	src/cli/replay/leader.c \
	src/cli/replay/mini_kv/pages.c \
	src/cli/replay/mini_kv/pages.h \
	src/cli/replay/mini_kv/model.c \
	src/cli/replay/mini_kv/model.h \
	src/cli/replay/mini_kv/read.c \
	src/cli/replay/rank.c \
	src/cli/replay/replay.c \
	src/cli/replay/replay.h \
	src/cli/replay/summary.c \
	src/cli/run/run.c \
	src/cli/size/clairvoyant.c \
	src/cli/size/plot.c \
	src/cli/size/size.c \
	src/cli/size/size.h
if HAVE_ZMQ
kvshm_SOURCES += src/cli/events/wire.c src/cli/events/wire.h src/cli/events/publish.c
endif
