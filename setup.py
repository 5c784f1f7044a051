# SPDX-License-Identifier: Apache-2.0
"""Build the C library, the kvshm command and the cffi declarations into the wheel.

pyproject.toml has the package's metadata.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

TOP = Path(__file__).resolve().parent
NEEDS = (
    "gcc make autoconf automake libtool pkg-config nettle-dev libnuma-dev libxxhash-dev "
    "libjson-c-dev libarchive-dev libcsv-dev\nPublishing events is left out without libzmq3-dev "
    "and libmsgpack-dev, the store's remote tier without libhiredis-dev, and its TLS without "
    "libssl-dev."
)


def run(folder: Path, *command: str | Path) -> None:
    try:
        subprocess.run(command, cwd=folder, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"cannot build kvshm: {error}\nOn Debian it needs: {NEEDS}") from None


class BuildWithLibrary(build_py):
    def run(self) -> None:
        super().run()
        # An editable installation imports the package from the source tree.
        package = TOP / "python/kvshm" if self.editable_mode else Path(self.build_lib, "kvshm")
        run(TOP, sys.executable, "python/generate_declarations.py", package.resolve())
        if self.editable_mode:
            return
        if not (TOP / "configure").exists():
            (TOP / "build-aux/m4").mkdir(parents=True, exist_ok=True)
            run(TOP, "autoreconf", "--install")
        bundle = package / "_bundle"
        bundle.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            left_out = "--without-microhttpd", "--without-mpi"
            run(folder, TOP / "configure", *left_out, "--with-pic")
            make = "make", f"-j{os.cpu_count() or 1}"
            run(folder, *make)
            # The command has the library linked in, so that it needs no search path.
            (folder / "kvshm").unlink()
            run(folder, *make, "kvshm", "AM_LDFLAGS=-static")
            shutil.copy(folder / ".libs/libkvshm.so.0", bundle)
            shutil.copy(folder / "kvshm", bundle)


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    distclass=PlatformDistribution,
    cmdclass={"build_py": BuildWithLibrary, "bdist_wheel": WheelForAnyPython},
)
