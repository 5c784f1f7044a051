libcore_la_SOURCES += \
	src/inspect/announced.c \
	src/inspect/announced.h \
	src/inspect/beacon.c \
	src/inspect/collect.c \
	src/inspect/collect_store.c \
	src/inspect/collect_store.h \
	src/inspect/dump_format.c \
	src/inspect/dump_format.h \
	src/inspect/dump_read.c \
	src/inspect/dump_read.h \
	src/inspect/dump_write.c \
	src/inspect/events.c \
	src/inspect/hand_over.c \
	src/inspect/inspector.c \
	src/inspect/inspector.h \
	src/inspect/listing.c \
	src/inspect/recorder.c \
	src/inspect/report.c \
	src/inspect/report.h \
	src/inspect/snapshot.c \
	src/inspect/snapshot.h \
	src/inspect/store_events.c \
	src/inspect/store_events.h
