libcore_la_SOURCES += \
	src/sched/outputs.c \
	src/sched/outputs.h \
	src/sched/overtake.c \
	src/sched/overtake.h \
	src/sched/pass.h \
	src/sched/planner.c \
	src/sched/planner.h \
	src/sched/preempt.c \
	src/sched/preempt.h \
	src/sched/queue.c \
	src/sched/queue.h \
	src/sched/request.c \
	src/sched/request.h \
	src/sched/request_set.c \
	src/sched/request_set.h \
	src/sched/request_table.c \
	src/sched/request_table.h \
	src/sched/running.c \
	src/sched/running.h \
	src/sched/sched.c \
	src/sched/waiting.c \
	src/sched/waiting.h
