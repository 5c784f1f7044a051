#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# Test the Python package against the library that was just built. Skipped without Python 3.10 and
# cffi. Arguments go to unittest, as in `-k fork`.
set -eu
top=$(realpath "${BASH_SOURCE%/*}/../..")
export KVSHM_LIBRARY=$PWD/.libs/libkvshm.so PYTHONDONTWRITEBYTECODE=1

python3 -c 'import cffi, sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null || exit 77
# An interpreter that was built without the sanitizers cannot load a library that has them.
if [ ! -e "$KVSHM_LIBRARY" ] || grep -q libasan "$KVSHM_LIBRARY"; then
    exit 77
fi

# The source tree may be read-only, so the declarations are generated into a copy of the package.
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
cp -R --no-preserve=mode "$top/python/kvshm" "$site"
python3 "$top/python/generate_declarations.py" "$site/kvshm"

# Python and glibc overwrite memory as it is freed, so a dangling pointer makes a test fail.
export PYTHONMALLOC=debug GLIBC_TUNABLES=glibc.malloc.tcache_count=0:glibc.malloc.perturb=165
PYTHONPATH=$site python3 -m unittest discover --verbose --start-directory "$top/tests/python" "$@"
