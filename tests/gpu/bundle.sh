#!/usr/bin/env bash
# SPDX-License-Identifier: Apache-2.0
# Make build/gpu-bundle, for scripts/check-gpu. It has:
#
#   check-gpu, kvshm, gpu-check, gpu-nccl, lib*.so.*       which need only glibc
#   python, examples, tests/gpu                            as in the source tree
#   stand-ins                                              for the driver and for NCCL
#   packs                                                  what a host may lack, compressed
# shellcheck source=scripts/lib.sh
. "${BASH_SOURCE%/*}/../../scripts/lib.sh"

most_kib=$((40 * 1024))
build=build/gpu
bundle=build/gpu-bundle
tools=$PWD/$build/tools
pythons=(3.10 3.11 3.12 3.13 3.14)

refuse() {
    rm -rf "$bundle"
    echo "check-gpu: $*" >&2
    exit 1
}

archives() {
    printf -- '-l:lib%s.a ' "$@"
}

add_programs() {
    local file

    need libbz2-dev liblzma-dev libzstd-dev zlib1g-dev xz-utils
    # shellcheck disable=SC2016
    configure_in "$build" --with-cuda --without-{zmq,mpi,microhttpd,hiredis} --disable-static \
        NVCCFLAGS='-arch=all-major -lineinfo' LDFLAGS='-Wl,-rpath,\$$ORIGIN' \
        NETTLE_LIBS="$(archives nettle)" XXHASH_LIBS="$(archives xxhash)" \
        JSON_C_LIBS="$(archives json-c)" CSV_LIBS="$(archives csv)" \
        ARCHIVE_LIBS="tests/gpu/old_glibc.o $(archives archive z lzma bz2 zstd)"
    make_in "$build" workers/device/apply.inc tests/gpu/old_glibc.o
    make_in "$build" kvshm tests/gpu/gpu-{check,nccl}
    for file in .libs/{kvshm,libkvshm.so.0} tests/gpu/gpu-{check,nccl}; do
        strip --strip-debug -o "$bundle/${file##*/}" "$build/$file"
    done
    # libnuma's archive cannot go into a shared library.
    cp "$(pkg-config --variable=libdir numa)/libnuma.so.1" "$bundle"
}

add_stand_ins() {
    local files=(tests/workers/fake/libcuda.so.1)

    # Only where nvcc finds nccl.h is there a rule for the second.
    ! grep -q '^tests/workers/fake/libnccl.so.2:' "$build/Makefile" || files+=(tests/workers/fake/libnccl.so.2)
    make_in "$build" "${files[@]}"
    mkdir "$bundle/stand-ins"
    cp "${files[@]/#/$build/}" "$bundle/stand-ins"
}

check_programs() {
    local files=("$bundle"/{kvshm,gpu-check,gpu-nccl,lib*.so*}) others

    others=$(objdump -p "${files[@]}" | awk '$1 == "NEEDED" { print $2 }' |
        grep -vE '^(ld-linux|lib(c|m|dl|rt|pthread|kvshm|numa)\.so)' | sort -u | xargs) || true
    [ -z "$others" ] || refuse "the bundle would need $others on the GPU's host"
    objdump -p "${files[@]}" | sed -n 's/.* GLIBC_\([0-9.]*\)$/\1/p' | sort -V | tail -n 1 >"$bundle/GLIBC"
}

add_scripts() {
    cp scripts/check-gpu "$bundle"
    cp --parents python/kvshm/*.py examples/*.py tests/gpu/*.py tests/gpu/{host,stages}.sh "$bundle"
    "$tools/bin/python" python/generate_declarations.py "$bundle/python/kvshm" >/dev/null
    git describe --always --dirty >"$bundle/COMMIT" 2>/dev/null || echo "a release" >"$bundle/COMMIT"
}

# add_pack NAME RECIPE COMMAND...: COMMAND fills the folder that is its last argument. Compressing
# is slow, so a pack is made again only when its recipe has changed.
add_pack() {
    local pack=$build/packs/$1.tar.xz folder=$build/packs/$1

    if [ "$(cat "$pack.recipe" 2>/dev/null)" != "$2" ]; then
        say "Packing $1"
        rm -rf "$folder" "$pack.recipe"
        mkdir -p "$folder"
        "${@:3}" "$folder"
        # In the order of their names, each Python's build of a module lies beside the others.
        tar -C "$folder" --sort=name --owner=0 --group=0 -c . | xz --x86 --lzma2=preset=6,dict=32MiB >"$pack"
        rm -rf "$folder"
        echo "$2" >"$pack.recipe"
    fi
    cp "$pack" "$bundle/packs"
}

# install_wheels REQUIREMENT 'PYTHON...' 'LEFT_OUT...' FOLDER: the name of a binary module has its
# Python's version, so one folder serves them all. They get the releases that suit the oldest.
install_wheels() {
    local python name options=(--quiet --python "$tools/bin/python" --only-binary :all:
        --python-platform "$(uname -m)-manylinux_2_28") left_out=()

    for name in $3; do
        left_out+=(--no-emit-package "$name")
    done
    "$tools/bin/uv" pip compile "${options[@]}" --python-version "${2%% *}" "${left_out[@]}" - \
        <<<"$1" -o "$4/requirements.txt"
    for python in $2; do
        "$tools/bin/uv" pip install "${options[@]}" --python-version "$python" --no-deps \
            --link-mode copy --target "$4.one" -r "$4/requirements.txt"
        cp -a "$4.one/." "$4"
        rm -rf "$4.one"
    done
    # Nothing imports these. PyYAML works without its binary module.
    rm -rf "${4:?}"/bin "$4"/yaml/*.so
    find "$4" \( -name tests -o -name '*.pyi' -o -name '*.a' \) -prune -exec rm -rf {} +
}

# add_package NAME==VERSION 'PYTHON...' [LEFT_OUT...]: host.sh finds the Pythons in the pack's name.
add_package() {
    add_pack "${1%%=*}-${2// /-}" "$*" install_wheels "$1" "$2" "${*:3}"
}

add_packages() {
    add_package cffi==2.1.1 "${pythons[*]}"
    add_package numpy==2.2.6 "3.10 3.11 3.12 3.13"
    add_package numpy==2.3.5 3.14
    # Left out: what serves only downloads and command lines, and what PyTorch itself needs.
    add_package transformers==5.20.2 "${pythons[*]}" numpy fsspec hf-xet pydantic{,-core} \
        annotated-{doc,types} typing-inspection typer click shellingham rich pygments markdown-it-py mdurl
}

copy_files() {
    find "$1" -maxdepth 1 -type f -exec cp -t "$2" {} +
}

# compute-sanitizer needs the libraries that lie beside its real executable.
add_sanitizer() {
    local program folder

    if program=$(command -v compute-sanitizer); then
        program=$(realpath "$program")
        for folder in "${program%/*}" "${program%/*}/../compute-sanitizer"; do
            if [ -e "$folder/libsanitizer-collection.so" ]; then
                add_pack sanitizer "$("$program" --version)" copy_files "$folder"
                return
            fi
        done
    fi
    say "compute-sanitizer is not on PATH, so the GPU's host must have its own"
}

rm -rf "$bundle"
mkdir -p "$bundle/packs"
add_programs
check_programs
add_stand_ins
python_env "$tools" cffi==2.1.1
add_packages
add_sanitizer
add_scripts

kib=$(du -sk "$bundle" | cut -f1)
[ "$kib" -lt "$most_kib" ] || refuse "the bundle would take $kib KiB, and must stay under $most_kib"
say "Copy $bundle ($((kib / 1024)) MiB) to a host with glibc $(cat "$bundle/GLIBC") or later, and run check-gpu in it"
