# Only the command reads traces.
kvshm_SOURCES += \
	src/trace/json_rows.c \
	src/trace/json_rows.h \
	src/trace/read.c \
	src/trace/synthetic.c \
	src/trace/trace.c \
	src/trace/trace.h
