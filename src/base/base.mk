libcore_la_SOURCES += \
	src/base/arith.h \
	src/base/clock.h \
	src/base/error.c \
	src/base/error.h \
	src/base/folded_row.h \
	src/base/job.c \
	src/base/job.h \
	src/base/opts.c \
	src/base/opts.h \
	src/base/sha256.h \
	src/base/sort.c \
	src/base/sort.h \
	src/base/text.c \
	src/base/text.h
