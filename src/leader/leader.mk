libcore_la_SOURCES += \
	src/leader/close.c \
	src/leader/create.c \
	src/leader/event_writer.c \
	src/leader/event_writer.h \
	src/leader/identity.c \
	src/leader/leader.h \
	src/leader/peers/changes.c \
	src/leader/peers/mail.c \
	src/leader/peers/ranks.c \
	src/leader/peers/ranks.h \
	src/leader/recover.c \
	src/leader/seq/audit.c \
	src/leader/seq/create.c \
	src/leader/seq/keys.c \
	src/leader/seq/memory.c \
	src/leader/seq/retain.c \
	src/leader/seq/rows.c \
	src/leader/spec.c \
	src/leader/spec.h \
	src/leader/step/flight.c \
	src/leader/step/frame.c \
	src/leader/step/plan.c \
	src/leader/step/withdraw.c \
	src/leader/transfer/moves.c \
	src/leader/transfer/tickets.c \
	src/leader/transfer/tickets.h
