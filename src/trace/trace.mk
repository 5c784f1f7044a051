# Only the command reads traces.
kvshm_SOURCES += \
	src/trace/error.c \
	src/trace/error.h \
	src/trace/json_rows.c \
	src/trace/json_rows.h \
	src/trace/read.c \
	src/trace/read.h \
	src/trace/scramble.h \
	src/trace/synthetic.c \
	src/trace/synthetic.h \
	src/trace/trace.c \
	src/trace/trace.h
