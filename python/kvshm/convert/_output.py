# SPDX-License-Identifier: Apache-2.0
"""Writes the trace so that it appears whole or not at all."""

import os
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TextIO

from ._errors import ConvertError


def _identity(path: str, standard_fd: int) -> tuple[int, int] | None:
    try:
        status = os.stat(standard_fd if path == "-" else path)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def check_is_no_input(output: str, inputs: Sequence[str]) -> None:
    identity = _identity(output, 1)
    for path in inputs:
        if identity and identity == _identity(path, 0):
            raise ConvertError(f"the output would overwrite the input {path}")


@contextmanager
def _replacing(path: Path) -> Iterator[TextIO]:
    scratch = path.with_name(f".kvshm-convert-{secrets.token_hex(8)}")
    try:
        with open(scratch, "x") as file:
            yield file
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def _streaming(path: str) -> Iterator[TextIO]:
    with (
        nullcontext(sys.stdout) if path == "-" else open(path, "w") as stream,
        tempfile.TemporaryFile("w+") as file,
    ):
        yield file
        file.seek(0)
        shutil.copyfileobj(file, stream)
        stream.flush()


@contextmanager
def open_output(path: str) -> Iterator[TextIO]:
    """A file, a pipe or "-" gets the text only if the `with` block ends without an exception."""
    is_stream = path == "-" or (os.path.exists(path) and not os.path.isfile(path))
    try:
        with _streaming(path) if is_stream else _replacing(Path(path).resolve()) as file:
            yield file
    except OSError as error:
        name = "standard output" if path == "-" else path
        raise ConvertError(f"cannot write {name}: {error.strerror}") from None
