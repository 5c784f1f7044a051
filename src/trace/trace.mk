# Only the command reads traces.
kvshm_CFLAGS += $(ARCHIVE_CFLAGS) $(XXHASH_CFLAGS)
command_libs += $(ARCHIVE_LIBS) $(CSV_LIBS) $(XXHASH_LIBS)
kvshm_SOURCES += \
	src/trace/array.h \
	src/trace/arrivals.c \
	src/trace/arrivals.h \
	src/trace/csv_rows.c \
	src/trace/csv_rows.h \
	src/trace/error.c \
	src/trace/error.h \
	src/trace/fields.c \
	src/trace/fields.h \
	src/trace/id_size.c \
	src/trace/id_size.h \
	src/trace/json_rows.c \
	src/trace/json_rows.h \
	src/trace/options.h \
	src/trace/read.c \
	src/trace/read.h \
	src/trace/recording.h \
	src/trace/recording_rows.c \
	src/trace/recording_rows.h \
	src/trace/request_rows.c \
	src/trace/request_rows.h \
	src/trace/scramble.h \
	src/trace/sessions.c \
	src/trace/sessions.h \
	src/trace/synthetic.c \
	src/trace/synthetic.h \
	src/trace/text.c \
	src/trace/text.h \
	src/trace/trace.c \
	src/trace/trace.h \
	src/trace/values.c \
	src/trace/values.h
