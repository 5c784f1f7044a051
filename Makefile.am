ACLOCAL_AMFLAGS = -I build-aux/m4

# Every object depends on config.h, so all are rebuilt when configure finds another library.
AM_CPPFLAGS = -D_GNU_SOURCE -include $(top_builddir)/config.h -I$(top_srcdir)/include
AM_CFLAGS = -std=c11 -Wall -Wextra
STRICT_CFLAGS = $(AM_CFLAGS) -Wconversion -Wshadow -Wmissing-prototypes $(WERROR)

# Each folder's fragment, included at the end, adds its files to these lists.
bin_PROGRAMS =
check_PROGRAMS =
libcore_la_SOURCES =
CLEANFILES =
dist_doc_DATA = LICENSE README.md
EXTRA_DIST = \
	CHANGELOG.md \
	CONTRIBUTING.md \
	MANIFEST.in \
	pyproject.toml \
	setup.py \
	src/libkvshm.abi \
	src/libkvshm.constants \
	src/libkvshm.map

pkgconfig_DATA = kvshm.pc

# The library. Tests link libcore.la, to reach what the version script hides.
lib_LTLIBRARIES = libkvshm.la
libkvshm_la_CFLAGS = $(STRICT_CFLAGS)
libkvshm_la_LIBADD = libcore.la
# It is never unloaded, since kvshm_leader_abandon() leaves an exit handler behind.
libkvshm_la_LDFLAGS = -version-info $(ABI_VERSION) -Wl,-z,nodelete \
	-Wl,--version-script=$(srcdir)/src/libkvshm.map
EXTRA_libkvshm_la_DEPENDENCIES = src/libkvshm.map

noinst_LTLIBRARIES = libcore.la
libcore_la_CFLAGS = $(STRICT_CFLAGS) -fno-semantic-interposition $(NETTLE_CFLAGS) $(NUMA_CFLAGS) \
	$(XXHASH_CFLAGS) $(JSON_C_CFLAGS) $(HIREDIS_CFLAGS)
libcore_la_LIBADD = $(NETTLE_LIBS) $(NUMA_LIBS) $(XXHASH_LIBS) $(JSON_C_LIBS) $(HIREDIS_LIBS)

include include/include.mk
include src/base/base.mk
include shm/shm.mk
include src/cache/cache.mk
include src/model/model.mk
include src/store/store.mk
include src/leader/leader.mk
include workers/workers.mk
include src/inspect/inspect.mk
include src/launch/launch.mk
include src/sched/sched.mk
include src/relay/relay.mk
include src/cli/cli.mk
include src/trace/trace.mk
include python/python.mk
include bench/bench.mk
include examples/examples.mk
include docs/docs.mk
include man/man.mk
include monitoring/monitoring.mk
include scripts/scripts.mk
include tests/tests.mk
include tests/gpu/gpu.mk
