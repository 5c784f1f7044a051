# SPDX-License-Identifier: Apache-2.0
"""Generate the module kvshm._declarations from the public C headers.

The module holds every struct, enum, constant and function prototype of <kvshm/kvshm.h>, in the
form of cffi's ABI mode. It is pure Python, so one wheel serves every Python version and can load
any build of the library. setup.py and tests/python/package.sh run this script.

It needs cffi and a C compiler, which is $CC or else cc.
"""

import argparse
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import cffi

INCLUDE = Path(__file__).resolve().parents[1] / "include"
HEADER = "#include <kvshm/kvshm.h>\n"


def run_compiler(source: str, *options: str) -> str:
    """Run the C compiler on `source`, and return what it prints."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, "-std=c11", f"-I{INCLUDE}", *options, "-xc", "-"]
    return subprocess.check_output(command, input=source, text=True)


def read_declarations(scratch: Path) -> str:
    """Return the preprocessed headers, without anything from the system's headers.

    cffi cannot parse the system's headers, and already knows types such as uint32_t and size_t.
    So the preprocessor gets empty files in their place.
    """
    for header in INCLUDE.glob("kvshm/*.h"):
        for name in re.findall(r"#include <(?!kvshm/)(.+)>", header.read_text()):
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).touch()
    return run_compiler(HEADER, "-E", "-P", "-nostdinc", f"-I{scratch}")


def read_constants(scratch: Path) -> str:
    """Return a line such as `#define KVSHM_MAX_SEQS 65536` for each KVSHM_ macro with a value.

    cffi accepts only literal numbers in macros, so a small C program prints the values.
    """
    names = re.findall(r"^#define (KVSHM_\w+) \S", run_compiler(HEADER, "-E", "-dM"), re.M)
    calls = "".join(f"PRINT({name});\n" for name in sorted(names))
    source = rf"""
        {HEADER}
        #include <stdio.h>
        #define PRINT(name) \
            ((name) > 0 ? printf("#define %s %ju\n", #name, (uintmax_t)((name) | 0)) \
                        : printf("#define %s %jd\n", #name, (intmax_t)(name)))
        int main(void) {{ {calls} }}
    """  # With `| 0`, a macro that is not an integer fails to compile.
    program = scratch / "constants"
    run_compiler(source, "-o", str(program))
    return subprocess.check_output([program], text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path, help="the folder in which to write _declarations.py")
    package: Path = parser.parse_args().package

    ffi = cffi.FFI()
    with tempfile.TemporaryDirectory() as scratch:
        ffi.cdef(read_declarations(Path(scratch)) + read_constants(Path(scratch)))
    ffi.set_source("kvshm._declarations", None)
    ffi.emit_python_code(str(package / "_declarations.py"))


if __name__ == "__main__":
    main()
