libcore_la_SOURCES += \
	src/store/remote/remote.h
