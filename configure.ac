AC_PREREQ([2.69])
AC_INIT([kvshm], [0.2.0])
AC_CONFIG_SRCDIR([include/kvshm/kvshm.h])
AC_CONFIG_HEADERS([config.h])
AC_CONFIG_AUX_DIR([build-aux])
AC_CONFIG_MACRO_DIR([build-aux/m4])
AM_INIT_AUTOMAKE([1.14 foreign subdir-objects -Wall -Werror])
AM_SILENT_RULES([yes])

# libtool's current:revision:age. It follows the interface, not the release.
AC_SUBST([ABI_VERSION], [1:0:1])

AC_PROG_CC
AM_PROG_AR
AC_SYS_LARGEFILE
LT_INIT
PKG_PROG_PKG_CONFIG
PKG_INSTALLDIR

AC_SEARCH_LIBS([shm_open], [rt], [], [AC_MSG_ERROR([libkvshm needs POSIX shared memory])])
AC_SEARCH_LIBS([dlopen], [dl], [], [AC_MSG_ERROR([libkvshm needs dlopen to load the CUDA driver])])
AC_SEARCH_LIBS([expf], [m], [], [AC_MSG_ERROR([libkvshm needs the math library])])
AC_SEARCH_LIBS([sem_clockwait], [pthread], [],
  [AC_MSG_ERROR([libkvshm needs sem_clockwait, from glibc 2.30 on])])
PKG_CHECK_MODULES([NETTLE], [nettle], [],
  [AC_MSG_ERROR([libkvshm needs nettle for SHA-256 (Debian: nettle-dev)])])
PKG_CHECK_MODULES([NUMA], [numa], [],
  [AC_MSG_ERROR([libkvshm needs libnuma to place memory (Debian: libnuma-dev)])])
PKG_CHECK_MODULES([XXHASH], [libxxhash >= 0.8], [],
  [AC_MSG_ERROR([libkvshm needs libxxhash 0.8 or later for the store's checksums (Debian: libxxhash-dev)])])
PKG_CHECK_MODULES([JSON_C], [json-c >= 0.15], [],
  [AC_MSG_ERROR([libkvshm needs json-c 0.15 or later (Debian: libjson-c-dev)])])
PKG_CHECK_MODULES([ARCHIVE], [libarchive >= 3.3.3], [],
  [AC_MSG_ERROR([the kvshm command needs libarchive 3.3.3 or later for compressed traces (Debian: libarchive-dev)])])
# libcsv has no pkg-config module.
AC_ARG_VAR([CSV_LIBS], [linker flags for libcsv (default: -lcsv)])
: "${CSV_LIBS=-lcsv}"
AC_CHECK_HEADER([csv.h], [],
  [AC_MSG_ERROR([the kvshm command needs libcsv for traces in CSV (Debian: libcsv-dev)])])
PKG_CHECK_MODULES([CMOCKA], [cmocka], [have_cmocka=yes], [have_cmocka=no])
AM_CONDITIONAL([HAVE_CMOCKA], [test "$have_cmocka" = yes])

AC_ARG_WITH([zmq],
  [AS_HELP_STRING([--without-zmq], [leave out publishing events, even if its libraries are found])],
  [], [with_zmq=auto])
have_zmq=no
# msgpack-c renamed its module in version 6.
AS_IF([test "$with_zmq" != no], [
  PKG_CHECK_EXISTS([msgpack-c], [msgpack=msgpack-c], [msgpack=msgpack])
  PKG_CHECK_MODULES([ZMQ], [libzmq >= 4 $msgpack], [have_zmq=yes], [have_zmq=no])
])
AS_IF([test "$with_zmq" = yes && test "$have_zmq" = no],
  [AC_MSG_ERROR([kvshm events --zmq needs libzmq and msgpack-c (Debian: libzmq3-dev libmsgpack-dev)])])
AS_IF([test "$have_zmq" = yes], [AC_DEFINE([HAVE_ZMQ], [1], [Events can be published.])])
AM_CONDITIONAL([HAVE_ZMQ], [test "$have_zmq" = yes])
AC_SUBST([HAVE_ZMQ], [$have_zmq])

AC_ARG_WITH([microhttpd],
  [AS_HELP_STRING([--without-microhttpd], [leave out serving metrics, even if its library is found])],
  [], [with_microhttpd=auto])
have_mhd=no
AS_IF([test "$with_microhttpd" != no],
  [PKG_CHECK_MODULES([MHD], [libmicrohttpd >= 0.9.71], [have_mhd=yes], [have_mhd=no])])
AS_IF([test "$with_microhttpd" = yes && test "$have_mhd" = no],
  [AC_MSG_ERROR([kvshm metrics --listen needs libmicrohttpd 0.9.71 or later (Debian: libmicrohttpd-dev)])])
AS_IF([test "$have_mhd" = yes], [AC_DEFINE([HAVE_MHD], [1], [Metrics can be served over HTTP.])])
AM_CONDITIONAL([HAVE_MHD], [test "$have_mhd" = yes])
AC_SUBST([HAVE_MHD], [$have_mhd])

AC_ARG_WITH([hiredis],
  [AS_HELP_STRING([--without-hiredis], [leave out the store's remote tier, even if hiredis is found])],
  [], [with_hiredis=auto])
have_hiredis=no
have_hiredis_ssl=no
AS_IF([test "$with_hiredis" != no], [
  hiredis="hiredis >= 0.14"
  PKG_CHECK_EXISTS([hiredis_ssl openssl], [have_hiredis_ssl=yes hiredis="hiredis_ssl hiredis openssl"])
  PKG_CHECK_MODULES([HIREDIS], [$hiredis], [have_hiredis=yes], [have_hiredis=no have_hiredis_ssl=no])
])
AS_IF([test "$with_hiredis" = yes && test "$have_hiredis" = no],
  [AC_MSG_ERROR([the store's remote tier needs hiredis 0.14 or later (Debian: libhiredis-dev)])])
AS_IF([test "$have_hiredis" = yes], [
  AC_DEFINE([HAVE_HIREDIS], [1], [The store can have a remote tier.])
  AC_SUBST([HIREDIS_MODULES], [$hiredis])
  # Its headers do not pass our warnings.
  HIREDIS_CFLAGS=`echo " $HIREDIS_CFLAGS" | sed 's| -I\([[^ ]]*/hiredis\)| -isystem \1|g'`
])
AS_IF([test "$have_hiredis_ssl" = yes], [AC_DEFINE([HAVE_HIREDIS_SSL], [1], [The remote tier can use TLS.])])
AM_CONDITIONAL([HAVE_HIREDIS], [test "$have_hiredis" = yes])
AC_SUBST([HAVE_HIREDIS], [$have_hiredis])

AC_ARG_WITH([mpi],
  [AS_HELP_STRING([--without-mpi], [leave out the relay between hosts, even if MPI is found])],
  [], [with_mpi=auto])
have_mpi=no
AS_IF([test "$with_mpi" != no], [
  for mpi in mpi-c ompi-c mpich; do PKG_CHECK_EXISTS([$mpi], [break]); done
  PKG_CHECK_MODULES([MPI], [$mpi], [have_mpi=yes], [have_mpi=no])
])
AS_IF([test "$with_mpi" = yes && test "$have_mpi" = no],
  [AC_MSG_ERROR([kvshm-relay needs MPI (Debian: libopenmpi-dev), or MPI_CFLAGS and MPI_LIBS])])
AM_CONDITIONAL([HAVE_MPI], [test "$have_mpi" = yes])

AC_ARG_VAR([NVCC], [the CUDA compiler])
AC_ARG_VAR([NVCCFLAGS], [its flags (default: -arch=all-major)])
: "${NVCCFLAGS=-arch=all-major}"
AC_ARG_WITH([cuda],
  [AS_HELP_STRING([--without-cuda], [leave out the CUDA kernel even if nvcc is found])],
  [], [with_cuda=auto])
have_cuda=no
AS_IF([test "$with_cuda" != no],
  [AC_PATH_PROG([NVCC], [nvcc], [], [$PATH$PATH_SEPARATOR/usr/local/cuda/bin])])
AS_IF([test "$with_cuda" != no && test -n "$NVCC"], [
  AC_MSG_CHECKING([whether $NVCC builds a kernel])
  echo '__global__ void kernel() {}' >conftest.cu
  AS_IF([$NVCC $NVCCFLAGS -fatbin -o conftest.fatbin conftest.cu >&AS_MESSAGE_LOG_FD 2>&1],
    [have_cuda=yes])
  rm -f conftest.cu conftest.fatbin
  AC_MSG_RESULT([$have_cuda])
])
AS_IF([test "$with_cuda" = yes && test "$have_cuda" = no],
  [AC_MSG_ERROR([the cuda back end needs a working nvcc; see config.log])])
AS_IF([test "$have_cuda" = yes], [AC_DEFINE([HAVE_CUDA_KERNEL], [1], [The kernel is built in.])])
AM_CONDITIONAL([HAVE_CUDA], [test "$have_cuda" = yes])
AC_SUBST([HAVE_CUDA_KERNEL], [$have_cuda])

# Only the tests' stand-in for NCCL needs its header.
have_nccl_h=no
AS_IF([test "$have_cuda" = yes], [
  AC_MSG_CHECKING([whether $NVCC finds nccl.h])
  echo '#include <nccl.h>' >conftest.c
  AS_IF([$NVCC -c -o conftest.o conftest.c >&AS_MESSAGE_LOG_FD 2>&1], [have_nccl_h=yes])
  rm -f conftest.c conftest.o
  AC_MSG_RESULT([$have_nccl_h])
])
AM_CONDITIONAL([HAVE_NCCL_H], [test "$have_nccl_h" = yes])

AC_ARG_ENABLE([werror],
  [AS_HELP_STRING([--enable-werror], [make warnings in the library and the command errors])])
AS_IF([test "$enable_werror" = yes], [WERROR=-Werror])
AC_SUBST([WERROR])

AC_CONFIG_FILES([Makefile kvshm.pc])
AC_OUTPUT

AC_MSG_NOTICE([kvshm $VERSION

  prefix:             $prefix
  CUDA kernel (nvcc): $have_cuda
  events on ZeroMQ:   $have_zmq
  metrics on HTTP:    $have_mhd
  remote (hiredis):   $have_hiredis
  remote over TLS:    $have_hiredis_ssl
  hosts on MPI:       $have_mpi
  tests (cmocka):     $have_cmocka
])
