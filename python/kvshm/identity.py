# SPDX-License-Identifier: Apache-2.0
"""Identify a model's weights. A name would not do, since the weights under it can change."""

import fcntl
import hashlib
import json
import os
import re
import time
from collections.abc import Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from .errors import Invalid

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_PART_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5}\.)")
_WEIGHTS = {".bin", ".ckpt", ".gguf", ".npz", ".pt", ".pth", ".safetensors", ".tensors"}
_NEVER_LOADED = {".gif", ".jpeg", ".jpg", ".log", ".md", ".pdf", ".png", ".svg"}
_PIECE_BYTES = 64 << 20  # Part of every id: another size would orphan what users have stored.
_READ_BYTES = 1 << 20
_SECOND_NS = 10**9
_SETTLED_NS = 2 * _SECOND_NS


def weights_id(
    model: str,
    revision: str | None = None,
    *,
    download_dir: str | None = None,
    unchanged_since: float | None = None,
) -> str:
    """Return an id of a model's weights and configuration, to use as a `model_id`.

    A model on Hugging Face gets `NAME@COMMIT`, with the commit that `resolve_commit` gives. So ask
    after loading the model, or load that very commit.

    A folder gets `sha256:DIGEST`, over every byte of the files in and below it, except for hidden
    files, documents, pictures and logs. A file's digest also covers its other numbered parts, and a
    `config.json` or `mmproj*.gguf` beside it. Copies get the same id. Digests are remembered in
    `$XDG_CACHE_HOME/kvshm`, so only the first caller reads the files.

    Args:
        model: A folder, a file, or a name on Hugging Face, which needs `huggingface_hub`.
        revision: A branch, tag or commit on Hugging Face. The default is `main`.
        download_dir: The cache that the weights are downloaded to, if not the usual one.
        unchanged_since: A `time.time()` before the weights were loaded, for a caller who asks
            afterwards. Local files that were written or swapped since then are refused.

    Raises:
        Invalid: There are no such weights, or they are unreadable or being written.
    """
    if commit := resolve_commit(model, revision, download_dir=download_dir):
        return f"{model}@{commit}"
    try:
        files = _files_in(Path(model)) if os.path.isdir(model) else _files_with(Path(model))
        with ThreadPoolExecutor() as readers, ThreadPoolExecutor() as pool:
            digests = list(pool.map(lambda path: _digest(path, readers), files.values()))
        if unchanged_since is not None:
            _check_unchanged(Path(model), files.values(), unchanged_since)
    except OSError as error:
        raise _refusal(model, error) from error
    listing = json.dumps(sorted(zip(files, digests, strict=True)))
    return f"sha256:{hashlib.sha256(listing.encode()).hexdigest()}"


def resolve_commit(
    model: str, revision: str | None = None, *, download_dir: str | None = None
) -> str | None:
    """Return the commit of a model on Hugging Face, or None for a folder or a file.

    It asks the hub only if the revision is not in the local cache.

    Args:
        model: As for `weights_id`.
        revision: As for `weights_id`.
        download_dir: As for `weights_id`.

    Raises:
        Invalid: There is no such model or revision.
    """
    if os.path.isdir(model) or os.path.isfile(model):
        return None
    if not _HUB_NAME.fullmatch(model):
        raise _refusal(model, "it is not a local folder or file, or a name on Hugging Face")

    from huggingface_hub import errors, resolve_revision

    def resolve(cached: bool) -> str:
        found = resolve_revision(
            model, revision=revision, cache_dir=download_dir, local_files_only=cached
        )
        return str(found.resolved)

    try:
        with suppress(errors.RevisionResolutionError):
            return resolve(cached=True)
        return resolve(cached=False)
    except (errors.RevisionResolutionError, OSError, ValueError) as error:
        reason = f"it is not a local folder or file, and Hugging Face's client says: {error}"
        raise _refusal(model, reason) from error


def _refusal(model: str | Path, reason: object) -> Invalid:
    return Invalid(f'cannot identify the weights of "{model}": {reason}')


def _files_in(folder: Path) -> dict[str, Path]:
    """Map names to files. Loaders differ in what they read, so leave out only what none does."""

    def below(parent: Path) -> list[Path]:
        shown = [path for path in parent.iterdir() if not path.name.startswith(".")]
        return [file for path in shown for file in (below(path) if path.is_dir() else [path])]

    files = [path for path in below(folder) if path.suffix.lower() not in _NEVER_LOADED]
    if not any(path.suffix in _WEIGHTS for path in files):
        raise _refusal(folder, f"it has no file that ends in {', '.join(sorted(_WEIGHTS))}")
    return {str(path.relative_to(folder)): path for path in files}


def _files_with(file: Path) -> dict[str, Path]:
    """Map roles to the file and to those that are loaded with it, whatever it is called."""
    files = {"": file}
    for path in file.parent.iterdir():
        part = _PART_NUMBER.search(path.name)
        if part and _PART_NUMBER.sub("", path.name) == _PART_NUMBER.sub("", file.name):
            files[part[0]] = path
        elif path.name == "config.json" or path.match("mmproj*.gguf"):
            files[path.name] = path
    return files


def _check_unchanged(model: Path, files: Iterable[Path], since: float) -> None:
    links = [path for path in model.absolute().parents if path.is_symlink()]
    for path in (model, *links, *files):
        if path.lstat().st_ctime > since or (path not in links and path.stat().st_ctime > since):
            raise _refusal(model, f"{path} has changed since the engine started, so start it again")


def _version(status: os.stat_result) -> str:
    fields = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return "-".join(map(str, fields))


def _shows_changes(status: os.stat_result) -> bool:
    """Whether other content would have another `_version`.

    A write within the same tick of the clock leaves the times as they are. File systems with whole
    seconds include images such as SquashFS, whose times and inodes repeat from one to the next.
    """
    is_settled = time.time_ns() - status.st_ctime_ns >= _SETTLED_NS
    return is_settled and status.st_ctime_ns % _SECOND_NS != 0


def _open_note(status: os.stat_result, stack: ExitStack) -> int:
    """Open and lock the file that remembers a digest, so that one rank reads and the rest wait."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(cache, "kvshm", "digests-1")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    note = os.open(folder / _version(status), os.O_RDWR | os.O_CREAT, 0o600)
    stack.callback(os.close, note)
    fcntl.flock(note, fcntl.LOCK_EX)
    return note


def _digest(path: Path, readers: Executor) -> str:
    with ExitStack() as stack:
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Opening a FIFO must not block.
        stack.callback(os.close, file)
        status, note = os.fstat(file), None
        with suppress(OSError):  # A cache that is read-only or full only costs time.
            if _shows_changes(status):
                note = _open_note(status, stack)
                if re.fullmatch(rb"[0-9a-f]{64}", known := os.pread(note, 64, 0)):
                    return known.decode()

        starts = range(0, status.st_size, _PIECE_BYTES)
        pieces = readers.map(lambda start: _digest_piece(file, start), starts)
        digest = hashlib.sha256(b"".join(pieces)).hexdigest()
        if _version(path.stat()) != _version(status):
            raise _refusal(path, "it changed while it was read")
        if note is not None:
            with suppress(OSError):
                os.pwrite(note, digest.encode(), 0)
        return digest


def _digest_piece(file: int, start: int) -> bytes:
    digest, end = hashlib.sha256(), start + _PIECE_BYTES
    while chunk := os.pread(file, min(_READ_BYTES, end - start), start):
        digest.update(chunk)
        start += len(chunk)
    return digest.digest()
