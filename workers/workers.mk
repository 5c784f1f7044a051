libcore_la_SOURCES += \
	workers/attach.c \
	workers/collective.c \
	workers/device/backend.h \
	workers/device/backend_cuda.c \
	workers/device/backend_host.c \
	workers/device/batch_tables.c \
	workers/device/batch_tables.h \
	workers/device/copy.h \
	workers/device/cuda_driver.c \
	workers/device/cuda_driver.h \
	workers/device/device.c \
	workers/device/device.h \
	workers/device/fences.c \
	workers/device/fences.h \
	workers/device/gather.h \
	workers/device/gpu.c \
	workers/device/gpu.h \
	workers/device/offload.c \
	workers/device/offload.h \
	workers/device/packer.c \
	workers/device/packer.h \
	workers/device/packet.h \
	workers/device/views.c \
	workers/device/views.h \
	workers/device_wait.c \
	workers/device_wait.h \
	workers/host_memory.c \
	workers/host_memory.h \
	workers/leader_wait.c \
	workers/leader_wait.h \
	workers/link/inbox.c \
	workers/link/inbox.h \
	workers/link/link.c \
	workers/link/link.h \
	workers/link/membership.c \
	workers/link/membership.h \
	workers/link/reporter.c \
	workers/link/reporter.h \
	workers/link/step_reader.c \
	workers/link/step_reader.h \
	workers/message.c \
	workers/nccl/comm.c \
	workers/nccl/comm.h \
	workers/nccl/library.c \
	workers/nccl/library.h \
	workers/nccl/rendezvous.c \
	workers/nccl/rendezvous.h \
	workers/nccl/sum.c \
	workers/nccl/sum.h \
	workers/poll.c \
	workers/rejoin.c \
	workers/rejoin.h \
	workers/start_up.c \
	workers/start_up.h \
	workers/step.c \
	workers/transfer.c \
	workers/transfer.h \
	workers/upload.c \
	workers/worker.h

# The kernels are linked apart from libcore.la, so that tests can do without them.
libkvshm_la_SOURCES = workers/device/cuda_image.c
EXTRA_DIST += workers/device/apply.cu

# The kernels, as the bytes of a C initialiser.
if HAVE_CUDA
BUILT_SOURCES = workers/device/apply.inc
workers/device/apply.inc: workers/device/apply.cu workers/device/copy.h workers/device/gather.h \
		workers/device/packet.h include/kvshm/kernel.h
	$(AM_V_GEN)$(MKDIR_P) workers/device && \
	$(NVCC) $(NVCCFLAGS) -I$(srcdir) -I$(srcdir)/include -fatbin \
	  -o workers/device/apply.fatbin $(srcdir)/workers/device/apply.cu && \
	od -An -v -tu1 workers/device/apply.fatbin | sed 's/[0-9][0-9]*/&,/g' >$@.tmp && mv $@.tmp $@
endif
CLEANFILES += workers/device/apply.inc workers/device/apply.fatbin
