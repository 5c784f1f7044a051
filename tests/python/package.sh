#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# The Python package, on the library that was just built. Skipped without Python 3.10.
set -eu
top=$(realpath "${BASH_SOURCE%/*}/../..")
export KVSHM_LIBRARY=$PWD/.libs/libkvshm.so PYTHONPATH=$top/python PYTHONDONTWRITEBYTECODE=1

python3 -c 'import ctypes, sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null || exit 77
# Nor can an interpreter without the sanitizers load a library with them.
if [ ! -e "$KVSHM_LIBRARY" ] || grep -q libasan "$KVSHM_LIBRARY"; then
    exit 77
fi
exec python3 -m unittest discover --verbose --start-directory "$top/tests/python"
