# The programs of scripts/check-gpu.
check_PROGRAMS += tests/gpu/gpu-check tests/gpu/gpu-nccl

tests_gpu_gpu_check_SOURCES = \
	tests/gpu/check.c \
	tests/gpu/checks.h \
	tests/gpu/compare.c \
	tests/gpu/decode.c \
	tests/gpu/figures.h \
	tests/gpu/gpu.c \
	tests/gpu/gpu.h \
	tests/gpu/rig.c \
	tests/gpu/rig.h \
	tests/gpu/store.c \
	workers/device/cuda_image.c
tests_gpu_gpu_check_CFLAGS = $(STRICT_CFLAGS)
tests_gpu_gpu_check_LDADD = libcore.la

tests_gpu_gpu_nccl_SOURCES = tests/gpu/nccl.c workers/device/cuda_image.c
tests_gpu_gpu_nccl_CFLAGS = $(AM_CFLAGS)
tests_gpu_gpu_nccl_LDADD = libcore.la

TESTS += tests/gpu/script.sh
EXTRA_DIST += tests/gpu/script.sh

# Only the bundle builds old_glibc.c.
EXTRA_DIST += tests/gpu/bundle.sh tests/gpu/host.sh tests/gpu/old_glibc.c tests/gpu/stages.sh
CLEANFILES += tests/gpu/old_glibc.o

# The PyTorch stages.
EXTRA_DIST += tests/gpu/attention.py tests/gpu/engine.py tests/gpu/replayed.py tests/gpu/stage.py
