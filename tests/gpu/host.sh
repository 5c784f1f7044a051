# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash disable=SC2034,SC2154
# Finds what the stages of scripts/check-gpu need on this host, and takes the rest from the bundle.
# The caller sets `bundle`, and `scratch` to an empty folder. Each find_ function sets a variable
# that describes its find, and one named no_... that says why it has failed, or is empty.

# A broken driver can hang whatever asks it something.
ask() {
    timeout -k 1 10 "$@" 2>/dev/null
}

# unpack PACK FOLDER: tar needs the program xz, and Python its module lzma. Either will do.
unpack() {
    mkdir -p "$2"
    tar -xJf "$1" -C "$2" --no-same-owner 2>/dev/null || python3 -W ignore -m tarfile -e "$1" "$2"
}

# No stage listens or connects beyond loopback, or takes settings that were meant for a real group.
isolate() {
    unset NCCL_COMM_ID NCCL_HOSTID NCCL_SOCKET_FAMILY "${!KVSHM_@}"
    export NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket NCCL_NET_PLUGIN=none NCCL_IB_DISABLE=1 \
        NCCL_OOB_NET_ENABLE=0 NCCL_RAS_ENABLE=0 GLOO_SOCKET_IFNAME=lo
    export HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1
    export TMPDIR=$scratch TRITON_CACHE_DIR=$scratch/triton
}

find_gpu() {
    local line

    line=$(ask nvidia-smi --query-gpu=name,driver_version --format=csv,noheader) || line=
    gpu=$(cut -d, -f1 <<<"$line" | uniq -c | sed 's/^ *1 //; s/^ *\([0-9]*\) /\1 x /' | paste -sd,)
    driver=$(sed -n '1s/.*, //p' <<<"$line")
    : "${gpu:=unknown: nvidia-smi gave no answer}" "${driver:=unknown}"
}

# Sets library_path for the programs in C. pip's NCCL, which is PyTorch's, comes before the system's,
# but after any in LD_LIBRARY_PATH. An argument is a folder to come before all of those.
find_nccl() {
    local of_pip

    of_pip=$(ask python3 -c '
import os, sys
folders = (os.path.join(path, "nvidia/nccl/lib") for path in sys.path if path)
print(next(folder for folder in folders if os.path.exists(folder + "/libnccl.so.2")))')
    library_path=${1:+$1:}${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${of_pip:+$of_pip:}/usr/local/cuda/lib64
    no_nccl=
    nccl=$(LD_LIBRARY_PATH=$library_path ask "$bundle/gpu-check" nccl-version) || nccl=none \
        no_nccl="there is no libnccl.so.2, on the system or in python3's packages; set LD_LIBRARY_PATH"
}

find_sanitizer() {
    no_sanitizer=
    sanitizer=$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer) && return
    sanitizer=$scratch/sanitizer/compute-sanitizer
    [ -e "$bundle/packs/sanitizer.tar.xz" ] && unpack "$bundle/packs/sanitizer.tar.xz" "${sanitizer%/*}" ||
        no_sanitizer="neither this host nor the bundle has compute-sanitizer"
}

package_version() {
    ask python3 -c 'import importlib.metadata, sys; print(importlib.metadata.version(sys.argv[1]))' "$1"
}

# provide PACKAGE OLDEST: use the host's, which suits its other packages, unless it is too old.
# Otherwise put the bundle's on PYTHONPATH. Prints nothing, and adds to `python`.
provide() {
    local version pack

    if version=$(package_version "$1") && sort -CV <<<"$2"$'\n'"$version"; then
        python+=", $1 $version"
        return
    fi
    for pack in "$bundle/packs/$1"*-"$python_version"[-.]*xz; do
        [ -e "$pack" ] && unpack "$pack" "$scratch/$1" || return
        PYTHONPATH=$scratch/$1:$PYTHONPATH
        python+=", $1 $(package_version "$1") from the bundle"
    done
}

# no_transformers also has the reason of no_torch.
find_torch() {
    local python_version lack

    python=none torch=none no_torch=
    python_version=$(ask python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])') &&
        python=$python_version
    lack="is missing or too old, and the bundle has none for Python $python"
    export PYTHONPATH=$bundle/python${PYTHONPATH:+:$PYTHONPATH} PYTHONDONTWRITEBYTECODE=1 PYTHONUNBUFFERED=1
    export KVSHM_LIBRARY=$bundle/libkvshm.so.0

    if ! torch=$(package_version torch); then
        torch=none no_torch="there is no python3 with PyTorch on PATH"
    elif ! provide cffi 1.15; then
        no_torch="cffi $lack"
    elif ! provide numpy 2.1; then
        no_torch="numpy $lack"
    fi
    no_transformers=$no_torch
    [ "$no_torch" ] || provide transformers 4.56 || no_transformers="transformers $lack"
}
