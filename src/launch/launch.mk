libcore_la_SOURCES += \
	src/launch/environment.c \
	src/launch/environment.h \
	src/launch/launch.c \
	src/launch/launch_spec.c \
	src/launch/launch_spec.h \
	src/launch/members.c \
	src/launch/members.h \
	src/launch/process_tree.c \
	src/launch/process_tree.h \
	src/launch/restart.c \
	src/launch/restart.h \
	src/launch/shutdown.c \
	src/launch/shutdown.h \
	src/launch/spawn.c \
	src/launch/spawn.h \
	src/launch/supervisor.c \
	src/launch/supervisor.h \
	src/launch/watch.c \
	src/launch/watch.h
