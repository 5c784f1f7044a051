libcore_la_SOURCES += \
	src/launch/launch.c \
	src/launch/member.c \
	src/launch/process_tree.c \
	src/launch/supervisor.c \
	src/launch/supervisor.h \
	src/launch/watch.c \
	src/launch/watch.h
