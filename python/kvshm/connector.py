# SPDX-License-Identifier: Apache-2.0
"""Connectors, which decide in the leader which blocks are loaded and saved outside the pool."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from ._library import CData, lib, read_bytes, read_list
from .errors import Invalid
from .records import Transfer


class ConnectorError(RuntimeError):
    """A method of the pool's `Connector` has raised the exception in `__cause__`.

    The call that raises this has done nothing, and can be repeated.
    """


class Match(NamedTuple):
    """The answer of `Connector.match`."""

    n_tokens: int
    """How many tokens the connector could supply, counted from the sequence's start."""
    load_async: bool = False
    """Let other sequences run during the load. Otherwise the ranks load it within its step."""


class SeqView:
    """A sequence as a `Connector` sees it. Its methods work only during the connector's call."""

    def __init__(self, info: CData, hash_tokens: int) -> None:
        self._info = info
        self.request_id: int = info.request_id
        """The id that the caller gave the sequence."""
        self.n_tokens: int = info.n_tokens
        """The length of the prompt plus the committed output."""
        self.n_keys: int = info.n_keys
        """How many prefix-cache keys it has."""
        self.hash_tokens: int = hash_tokens
        """The number of tokens that each key adds to the key before it."""

    @property
    def _open(self) -> CData:
        if self._info is None:
            raise Invalid("a SeqView is valid only during the connector's call that received it")
        return self._info

    def key(self, end_tokens: int) -> bytes:
        """Return the key of a prefix. Together with a cache group, it identifies a block.

        Args:
            end_tokens: The prefix's length, such as `Move.end_tokens`.
        """
        n_keys, rest = divmod(end_tokens, self.hash_tokens)
        if rest or not 0 < n_keys <= self._open.n_keys:
            raise Invalid(
                f"no key ends at token {end_tokens}: the sequence has {self.n_keys} keys of "
                f"{self.hash_tokens} tokens"
            )
        return read_bytes(self._open.keys + (n_keys - 1) * lib.KVSHM_KEY_BYTES, lib.KVSHM_KEY_BYTES)

    def keys(self) -> list[bytes]:
        """Return all of the sequence's keys."""
        size = lib.KVSHM_KEY_BYTES
        keys = read_bytes(self._open.keys, self._open.n_keys * size)
        return [keys[at : at + size] for at in range(0, len(keys), size)]

    def tokens(self) -> list[int]:
        """Return the sequence's prompt, followed by its committed output."""
        return read_list(self._open.tokens, self._open.n_tokens)


class Connector(ABC):
    """The leader's side of a KV store of your own. Subclass it, and pass one as `Pool.connector`.

    The ranks find each load and save in `Step.transfers`, move its bytes, and call
    `Worker.end_transfer`. Publish a plan that has transfers even if it has no entries.

    The methods run inside calls of the leader and its scheduler, and cannot use either. If one
    raises, that call goes on as if your store had missed, and returns its result. The next call of
    the leader or the scheduler then raises `ConnectorError`, even if it is `close`.
    """

    def match(self, seq: SeqView, local_tokens: int) -> Match | None:
        """Say how much of a sequence you could supply. The default is nothing.

        It must have no side effects, because the admission may still be refused.

        Args:
            seq: A sequence that is to be admitted.
            local_tokens: How many leading tokens the pool has.

        Returns:
            The answer, or None if there is none yet. The admission then raises `Wait`.
        """
        return Match(0)

    @abstractmethod
    def begin(self, transfer: Transfer, seq: SeqView) -> Iterable[int | None]:
        """Say where in your store each block of a load or a save is.

        For a load, this follows `match` at once. A save offers each cached block of a sequence
        once, including those that were hit or loaded.

        Args:
            transfer: The transfer, whose moves have no places yet.
            seq: Its sequence.

        Returns:
            A 64-bit place for each move. In a save, None skips the block, and if all are skipped
            there is no transfer.
        """

    @abstractmethod
    def end(self, transfer: Transfer, valid_tokens: int) -> None:
        """Learn a transfer's outcome. It is called once for each, unless `begin` has raised.

        Args:
            transfer: The transfer, with the moves that have a place.
            valid_tokens: The moves whose `end_tokens` is at most this succeeded on every rank. It
                is 0 if the transfer was withdrawn, or is still open when the leader closes.
        """

    def reset(self) -> None:  # noqa: B027
        """Learn that `Leader.reset` has emptied the cache. No transfer is open."""
