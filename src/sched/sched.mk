libcore_la_SOURCES += \
	src/sched/queue.c \
	src/sched/queue.h \
	src/sched/request_table.c \
	src/sched/request_table.h \
	src/sched/sched.c \
	src/sched/sched_commit.c \
	src/sched/sched_plan.c \
	src/sched/scheduler.h
