libcore_la_SOURCES += src/store/remote/remote.h

if HAVE_HIREDIS
libcore_la_SOURCES += \
	src/store/remote/exchange.c \
	src/store/remote/exchange.h \
	src/store/remote/format.c \
	src/store/remote/format.h \
	src/store/remote/remote_link.c \
	src/store/remote/map.c \
	src/store/remote/map.h \
	src/store/remote/node.c \
	src/store/remote/node.h \
	src/store/remote/query.c \
	src/store/remote/query.h \
	src/store/remote/reader.c \
	src/store/remote/reader.h \
	src/store/remote/settings.c \
	src/store/remote/settings.h \
	src/store/remote/tls.c \
	src/store/remote/tls.h \
	src/store/remote/url.c \
	src/store/remote/url.h
else
libcore_la_SOURCES += src/store/remote/left_out.c
endif
