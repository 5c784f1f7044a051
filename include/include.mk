pkginclude_HEADERS = \
	include/kvshm/events.h \
	include/kvshm/inspect.h \
	include/kvshm/kernel.h \
	include/kvshm/kvshm.h \
	include/kvshm/launch.h \
	include/kvshm/leader.h \
	include/kvshm/model.h \
	include/kvshm/pool.h \
	include/kvshm/record.h \
	include/kvshm/sched.h \
	include/kvshm/status.h \
	include/kvshm/store.h \
	include/kvshm/transfer.h \
	include/kvshm/types.h \
	include/kvshm/worker.h
