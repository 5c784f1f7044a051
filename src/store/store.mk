libcore_la_SOURCES += \
	src/store/checksum.h

include src/store/remote/remote.mk
