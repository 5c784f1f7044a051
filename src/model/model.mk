libcore_la_SOURCES += \
	src/model/architectures.c \
	src/model/architectures.h \
	src/model/element.c \
	src/model/element.h \
	src/model/fields.c \
	src/model/fields.h \
	src/model/json_file.c \
	src/model/json_file.h \
	src/model/length.c \
	src/model/length.h \
	src/model/mixers.c \
	src/model/mixers.h \
	src/model/model.c
