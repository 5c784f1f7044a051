# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# Shared by the scripts, which it leaves at the top of the source tree.

set -euo pipefail
cd "${BASH_SOURCE%/*}/.."

build_packages=(gcc libc6-dev make autoconf automake libtool pkg-config nettle-dev libnuma-dev libjson-c-dev
    libxxhash-dev libarchive-dev libcsv-dev)
# shellcheck disable=SC2034
test_packages=(libcmocka-dev libzmq3-dev libmsgpack-dev libmicrohttpd-dev libopenmpi-dev openmpi-bin
    libhiredis-dev curl iproute2 jq openssl python3-cffi redis-tools bzip2 xz-utils zstd)

say() {
    echo "==> $*" >&2
}

# need PACKAGE...: install those that are missing, and say so first.
need() {
    local package missing=()
    local run=(flock --close scripts/lib.sh) # Checks can run side by side, but apt cannot.

    if ! command -v apt-get >/dev/null; then
        say "This is not Debian or Ubuntu; assuming that you have the equivalents of: $*"
        return
    fi
    for package; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
            missing+=("$package")
    done
    [ "${#missing[@]}" -gt 0 ] || return 0

    say "Installing ${missing[*]}"
    [ "$(id -u)" = 0 ] || run+=(sudo)
    "${run[@]}" apt-get update -qq >&2
    "${run[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends "${missing[@]}" >&2
}

generate_configure() {
    if [ ! -x configure ] || [ ! -e config.h.in ]; then
        mkdir -p build-aux/m4
        LIBTOOLIZE='libtoolize --quiet' autoreconf --install
    fi
}

# configure_in FOLDER [ARGUMENT...]: configuring is cheap, and notices newly installed packages.
configure_in() {
    local top=$PWD

    need "${build_packages[@]}"
    say "Building in $1"
    generate_configure
    mkdir -p "$1"
    (cd "$1" && "$top/configure" --quiet "${@:2}")
}

# make_in FOLDER [ARGUMENT...]
make_in() {
    make --silent --no-print-directory -j"$(nproc)" LIBTOOLFLAGS=--silent V=1 -C "$@"
}

# Put promtool on the PATH. Installing Debian 12's package of it would start a Prometheus server on
# all interfaces, so the package is only unpacked. Later releases have one for promtool alone.
need_promtool() {
    local folder=$PWD/build/promtool package=prometheus

    PATH=$PATH:$folder/usr/bin
    if command -v promtool >/dev/null || ! command -v apt-get >/dev/null; then
        return
    fi
    ! apt-cache show promtool 2>/dev/null | grep -q ^Filename || package=promtool
    say "Unpacking promtool in build/promtool"
    mkdir -p "$folder"
    (cd "$folder" && apt-get download -qq "$package" &&
        dpkg-deb --fsys-tarfile ./*.deb | tar -x ./usr/bin/promtool && rm ./*.deb) ||
        say "There is no promtool, so the tests of the alert rules are skipped"
}

# test_in FOLDER: on a failure, show the failing tests' logs.
test_in() {
    [ -z "${KVSHM_TRACES-}" ] || KVSHM_TRACES=$(realpath "$KVSHM_TRACES")
    need_promtool
    make_in "$1" check VERBOSE=1
}

# python_env FOLDER REQUIREMENT...: a virtual environment, which later calls find ready.
python_env() {
    [ "$(cat "$1/requirements" 2>/dev/null)" != "${*:2}" ] || return 0

    python3 -c 'import ensurepip' 2>/dev/null || need python3-venv
    say "Installing ${*:2} in $1"
    python3 -m venv "$1"
    "$1/bin/pip" install --quiet --disable-pip-version-check uv
    "$1/bin/uv" pip install --quiet --python "$1/bin/python" "${@:2}"
    echo "${*:2}" >"$1/requirements"
}
