# SPDX-License-Identifier: Apache-2.0
"""The id of weights in a folder or a file. tests/engines has the models on a hub."""

import hashlib
import json
import os
import shutil
import tempfile
import unittest
from pathlib import Path

from kvshm import Invalid, identity
from kvshm.identity import weights_id

FILES = {"config.json": b"{}", "model.safetensors": b"weights", "vision/model.bin": b"tower"}


def bytes_read() -> int:
    return int(Path("/proc/self/io").read_text().split()[1])


class Identity(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.top = Path(folder.name)
        self.addCleanup(os.environ.update, dict(os.environ))
        os.environ["XDG_CACHE_HOME"] = str(self.top / "cache")

    def write(self, name: str, files: dict[str, bytes]) -> Path:
        for file, content in files.items():
            (self.top / name / file).parent.mkdir(parents=True, exist_ok=True)
            (self.top / name / file).write_bytes(content)
        return self.top / name

    def id_of(self, name: str, files: dict[str, bytes], file: str = "") -> str:
        return weights_id(str(self.write(name, files) / file))

    def remember_new_files(self) -> None:
        self.addCleanup(setattr, identity, "_SETTLED_NS", identity._SETTLED_NS)
        identity._SETTLED_NS = 0

    def notes(self) -> list[Path]:
        return list(self.top.glob("cache/kvshm/*/*"))

    def test_the_id_stays_what_stored_objects_are_named_by(self) -> None:
        digest = hashlib.sha256(hashlib.sha256(b"x").digest()).hexdigest()
        expected = hashlib.sha256(json.dumps([["a.bin", digest]]).encode()).hexdigest()
        self.assertEqual(self.id_of("a", {"a.bin": b"x"}), f"sha256:{expected}")

    def test_copies_and_links_agree_whatever_documents_lie_beside_them(self) -> None:
        original = self.write("a", FILES)
        extras = {"README.md": b"new", ".cache/huggingface/lock": b"1"}
        (links := self.top / "links").mkdir()
        for path in original.iterdir():
            (links / path.name).symlink_to(path)
        ids = weights_id(str(original)), self.id_of("b", FILES | extras), weights_id(str(links))
        self.assertEqual(len(set(ids)), 1)

    def test_each_file_that_may_be_loaded_counts(self) -> None:
        changes = [{}, {"modeling.py": b""}, *({name: b"other"} for name in FILES)]
        changes.append({"model.safetensors": b"tower", "vision/model.bin": b"weights"})
        ids = {self.id_of(str(i), FILES | change) for i, change in enumerate(changes)}
        self.assertEqual(len(ids), len(changes))

    def test_one_byte_anywhere_in_a_large_file_counts(self) -> None:
        piece = identity._PIECE_BYTES
        path = self.write("a", {"model.gguf": b""}) / "model.gguf"
        ids = set()
        for offset in 0, piece // 2, piece - 1, piece, piece + 9:
            with path.open("wb") as file:
                file.truncate(piece + 10)
                os.pwrite(file.fileno(), b"\1", offset)
            ids.add(weights_id(str(path)))
        self.assertEqual(len(ids), 5)

    def test_a_file_is_known_by_what_is_loaded_with_it_and_not_by_its_name(self) -> None:
        alone = self.id_of("a", {"a.gguf": b"1"}, "a.gguf")
        self.assertEqual(self.id_of("b", {"b.gguf": b"1", "c.gguf": b"2"}, "b.gguf"), alone)
        for other in "config.json", "mmproj-f16.gguf":
            self.assertNotEqual(self.id_of(other, {"a.gguf": b"1", other: b"2"}, "a.gguf"), alone)

        def in_parts(name: str, second: bytes) -> str:
            first = f"{name}-00001-of-00002.gguf"
            return self.id_of(name, {first: b"1", f"{name}-00002-of-00002.gguf": second}, first)

        self.assertEqual(in_parts("x", b"2"), in_parts("y", b"2"))
        self.assertNotEqual(in_parts("x", b"2"), in_parts("z", b"3"))

    def test_a_file_is_read_once_until_it_changes_even_if_its_mtime_is_put_back(self) -> None:
        self.remember_new_files()
        size = 1 << 20
        path = self.write("a", {"model.bin": bytes(size)}) / "model.bin"
        first, before, status = weights_id(str(path)), bytes_read(), path.stat()
        self.assertEqual(weights_id(str(path)), first)
        self.assertLess(bytes_read() - before, size)

        while path.stat().st_ctime_ns == status.st_ctime_ns:
            path.write_bytes(b"\1" * size)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        self.assertNotEqual(weights_id(str(path)), first)

    def test_a_file_whose_times_could_hide_a_change_is_not_remembered(self) -> None:
        self.remember_new_files()
        identity._SETTLED_NS = 3600 * 10**9
        self.id_of("a", FILES)
        self.assertEqual(self.notes(), [])
        for ctime_ns, expected in (10**9, False), (10**9 + 1, True):
            status = os.stat_result((0,) * 10, {"st_ctime_ns": ctime_ns})
            self.assertEqual(identity._shows_changes(status), expected)

    def test_a_damaged_or_unusable_cache_changes_nothing(self) -> None:
        self.remember_new_files()
        folder = str(self.write("a", FILES))
        expected = weights_id(folder)
        self.assertEqual(len(self.notes()), len(FILES))
        for note, damage in zip(self.notes(), (b"", b"0f", bytes(64)), strict=True):
            note.write_bytes(damage)
        self.assertEqual(weights_id(folder), expected)

        shutil.rmtree(self.top / "cache")
        (self.top / "cache").touch()
        self.assertEqual(weights_id(folder), expected)

    def test_weights_that_were_written_or_swapped_after_loading_began_are_refused(self) -> None:
        def tick() -> float:
            """Return a time after all changes so far, and before all later ones."""
            (clock := self.top / "clock").touch()
            now = clock.stat().st_ctime
            while clock.stat().st_ctime == now:
                clock.touch()
            return now

        def point(version: str) -> None:
            (self.top / "next").symlink_to(version)
            (self.top / "next").rename(self.top / "current")

        self.write("v1/model", FILES)
        second = self.write("v2/model", FILES)
        point("v1")
        model = str(self.top / "current/model")
        for change in lambda: point("v2"), lambda: (second / "config.json").write_text("[]"):
            since = tick()
            self.assertEqual(weights_id(model, unchanged_since=since), weights_id(model))
            change()
            with self.assertRaisesRegex(Invalid, "has changed since"):
                weights_id(model, unchanged_since=since)

    def test_what_cannot_be_identified_is_refused_with_the_reason(self) -> None:
        broken = self.write("broken", FILES)
        (broken / "more.safetensors").symlink_to("gone")
        for model, reason in (
            ("s3://bucket/model", "not a local folder"),
            (self.top / "missing", "not a local folder"),
            ("", "not a local folder"),
            (self.write("bare", {"config.json": b"{}"}), "no file that ends in"),
            (broken, "more.safetensors"),
        ):
            with self.subTest(model), self.assertRaisesRegex(Invalid, f'"{model}": .*{reason}'):
                weights_id(str(model))
