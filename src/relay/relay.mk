# The relay is no part of the library, and only its program links MPI.
noinst_LTLIBRARIES += librelay.la
librelay_la_CFLAGS = $(STRICT_CFLAGS)
librelay_la_SOURCES = \
	src/relay/feed.c \
	src/relay/feed.h \
	src/relay/part.c \
	src/relay/part.h \
	src/relay/rank_state.c \
	src/relay/rank_state.h \
	src/relay/records.c \
	src/relay/records.h \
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
