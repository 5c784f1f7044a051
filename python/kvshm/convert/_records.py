# SPDX-License-Identifier: Apache-2.0
"""Reads JSON objects ("records") one at a time, from JSON Lines or from one JSON array."""

import io
import json
import re
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple, TextIO

from ._errors import ConvertError

MAX_CHARACTERS = 1 << 26
MAX_OBJECTS = 1 << 20
_CHUNK = 1 << 16
_SPACE = re.compile("[ \t\n\ufeff]*")  # files joined with cat have a byte-order mark each
_UNDECODED = re.compile("[\udc80-\udcff]")
_LONGEST_WORD = len("-Infinity")


class Record(NamedTuple):
    place: str  # FILE:LINE
    fields: dict[str, Any]


class _Scanner:
    """Holds the unread part of a text, of which it reads more as a record needs it."""

    def __init__(self, name: str, file: TextIO) -> None:
        self._name, self._file = name, file
        self._text, self._at, self._line = "", 0, 1
        self._n_objects = 0
        self._decoder = json.JSONDecoder(
            object_hook=self._count_object,
            parse_constant=lambda word: None if word == "NaN" else float(word),  # pandas' null
        )

    @property
    def place(self) -> str:
        return f"{self._name}:{self._line}"

    def fail(self, cause: str) -> ConvertError:
        return ConvertError(f"{self.place}: {cause}")

    def _count_object(self, fields: dict[str, Any]) -> dict[str, Any]:
        self._n_objects += 1
        if self._n_objects > MAX_OBJECTS:
            raise self.fail(f"the record has more objects than the limit, {MAX_OBJECTS}")
        return fields

    def _read_more(self) -> bool:
        """Double the unread text, so that parsing a long record again and again stays linear."""
        try:
            more = self._file.read(max(_CHUNK, len(self._text) - self._at))
        except Exception as error:  # each decompressor has its own
            raise self.fail(f"cannot read it: {error}") from None
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _advance(self, end: int) -> None:
        self._line += self._text.count("\n", self._at, end)
        self._at = end

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            assert space
            self._advance(space.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def expected(self, what: str) -> ConvertError:
        found = f"found {self.peek()!a}" if self.peek() else "the file ends"
        is_binary = _UNDECODED.search(self._text, self._at, self._at + 32)
        hint = "; a compressed file needs its suffix, such as .gz" if is_binary else ""
        return self.fail(f"expected {what}, but {found}{hint}")

    def record(self) -> Record:
        if self.peek() != "{":
            raise self.expected("a JSON object")
        while True:
            self._n_objects = 0
            try:
                fields, end = self._decoder.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                near_end = error.pos >= len(self._text) - _LONGEST_WORD
                is_cut = near_end or error.msg.startswith("Unterminated string")
                if is_cut and len(self._text) - self._at > MAX_CHARACTERS:
                    cause = f"the record is longer than the limit, {MAX_CHARACTERS} characters"
                    raise self.fail(cause) from None
                if not (is_cut and self._read_more()):
                    cause = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise self.fail(f"the record is not valid JSON: {cause}") from None
            except (RecursionError, ValueError) as error:
                raise self.fail(f"the record is beyond Python's limits: {error}") from None
        if _UNDECODED.search(self._text, self._at, end):
            raise self.fail("the record is not valid UTF-8; save the file as that")
        record = Record(self.place, fields)
        self._advance(end)
        return record


def _split(scanner: _Scanner) -> Iterator[Record]:
    if not scanner.skip("["):
        while scanner.peek():
            yield scanner.record()
        return
    if not scanner.skip("]"):
        yield scanner.record()
        while not scanner.skip("]"):
            if not scanner.skip(","):
                raise scanner.expected("',' or ']'")
            yield scanner.record()
    if scanner.peek():
        raise scanner.expected("nothing after ']'")


def read_records(path: str) -> Generator[Record, None, None]:
    """Read a file, which its suffix can show to be compressed, or standard input for "-"."""
    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    name = "standard input" if path == "-" else path
    with ExitStack() as stack:
        try:
            raw = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            data = stack.enter_context(compr[infer_compression(path)](raw, mode="rb"))
            encoding = json.detect_encoding(data.peek(4)[:4])
        except Exception as error:  # each decompressor has its own
            cause = getattr(error, "strerror", None) or error
            raise ConvertError(f"cannot read {name}: {cause}") from None
        yield from _split(_Scanner(name, io.TextIOWrapper(data, encoding, "surrogateescape")))
