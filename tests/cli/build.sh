#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# The build itself. It needs libzmq, and a source tree that is not configured in place.
top=$(cd "${BASH_SOURCE%/*}/../.." && pwd)
# shellcheck source=tests/cli/lib.sh
. "$top/tests/cli/lib.sh"

[ "$HAVE_ZMQ" = yes ] && [ ! -e "$top/config.status" ] || exit 77

# build OPTION: one object, whose symbols go to the file out.
build() {
    local object=src/cli/events/kvshm-events.o
    expect 0 "$top/configure" --cache-file=cache --without-cuda --without-mpi "$1"
    expect 0 env -u MAKEFLAGS make "$object"
    expect 0 nm "$object"
}

# As when scripts/check installs libzmq after scripts/demo has built without it.
test_objects_are_rebuilt_when_a_library_appears() {
    build --without-zmq
    mv out before
    build --with-zmq
    ! cmp -s before out || fail "the object does not call the publisher"
}

run_tests
