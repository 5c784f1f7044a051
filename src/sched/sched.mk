libcore_la_SOURCES += \
	src/sched/outputs.c \
	src/sched/planner.c \
	src/sched/queue.c \
	src/sched/queue.h \
	src/sched/request_table.c \
	src/sched/request_table.h \
	src/sched/sched.c \
	src/sched/scheduler.h
