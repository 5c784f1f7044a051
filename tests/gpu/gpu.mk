# The programs of scripts/check-gpu.
check_PROGRAMS += tests/gpu/gpu-check tests/gpu/gpu-nccl

tests_gpu_gpu_check_SOURCES = tests/gpu/check.c workers/device/cuda_image.c
tests_gpu_gpu_check_CFLAGS = $(AM_CFLAGS)
tests_gpu_gpu_check_LDADD = libcore.la

tests_gpu_gpu_nccl_SOURCES = tests/gpu/nccl.c workers/device/cuda_image.c
tests_gpu_gpu_nccl_CFLAGS = $(AM_CFLAGS)
tests_gpu_gpu_nccl_LDADD = libcore.la
