libcore_la_SOURCES += \
	src/leader/ending.c \
	src/leader/event_writer.c \
	src/leader/event_writer.h \
	src/leader/frame.c \
	src/leader/group.c \
	src/leader/identity.c \
	src/leader/leader.h \
	src/leader/message.c \
	src/leader/pause.c \
	src/leader/plan.c \
	src/leader/ranks.c \
	src/leader/ranks.h \
	src/leader/recover.c \
	src/leader/seq.c \
	src/leader/seq_audit.c \
	src/leader/seq_memory.c \
	src/leader/seq_retain.c \
	src/leader/seq_stop.c \
	src/leader/seq_text.c \
	src/leader/seq_transfer.c \
	src/leader/spec.c \
	src/leader/spec.h \
	src/leader/step.c \
	src/leader/tickets.c \
	src/leader/tickets.h \
	src/leader/withdraw.c
