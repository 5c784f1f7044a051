libcore_la_SOURCES += \
	workers/attach.c \
	workers/device/backend.h \
	workers/device/backend_cuda.c \
	workers/device/backend_host.c \
	workers/device/batch_tables.c \
	workers/device/batch_tables.h \
	workers/device/cuda_driver.c \
	workers/device/cuda_driver.h \
	workers/device/gather.h \
	workers/device/gpu.c \
	workers/device/gpu.h \
	workers/device/packer.c \
	workers/device/packer.h \
	workers/device/packet.h \
	workers/device_wait.c \
	workers/link/inbox.c \
	workers/link/link.c \
	workers/link/reporter.c \
	workers/link/reporter.h \
	workers/link/step_reader.c \
	workers/nccl/comm.c \
	workers/nccl/comm.h \
	workers/nccl/library.c \
	workers/nccl/library.h \
	workers/rejoin.c \
	workers/upload.c \
	workers/worker.h

# The kernel is linked apart from libcore.la, so that tests can do without it.
libkvshm_la_SOURCES = workers/device/cuda_image.c
EXTRA_DIST += workers/device/apply.cu

# The kernel, as the bytes of a C initialiser.
if HAVE_CUDA
BUILT_SOURCES = workers/device/apply.inc
workers/device/apply.inc: workers/device/apply.cu workers/device/gather.h \
		workers/device/packet.h include/kvshm/kernel.h
	$(AM_V_GEN)$(MKDIR_P) workers/device && \
	$(NVCC) $(NVCCFLAGS) -I$(srcdir) -I$(srcdir)/include -fatbin \
	  -o workers/device/apply.fatbin $(srcdir)/workers/device/apply.cu && \
	od -An -v -tu1 workers/device/apply.fatbin | sed 's/[0-9][0-9]*/&,/g' >$@.tmp && mv $@.tmp $@
endif
CLEANFILES += workers/device/apply.inc workers/device/apply.fatbin
