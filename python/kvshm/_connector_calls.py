# SPDX-License-Identifier: Apache-2.0
"""Turn the library's calls of a `struct kvshm_connector` into calls of a `Connector`."""

from collections.abc import Callable
from functools import partial

from ._callbacks import Callbacks
from ._library import CData, flags, lib, make, unsigned
from .connector import Connector, ConnectorError, Match, SeqView
from .errors import Invalid
from .records import NO_PLACE, TransferType, read_transfer


class ConnectorCalls(Callbacks):
    """One leader's calls of its connector."""

    def __init__(self) -> None:
        super().__init__()
        self.hash_tokens = 0  # The leader sets it once it has its pool.
        self.is_calling = False
        self._view: SeqView | None = None
        self._failed_loads: set[int] = set()  # The tickets of those whose `begin` has raised.

    def to_c(self, connector: Connector | None) -> CData:
        """Return a `struct kvshm_connector *`, or None for no connector."""
        if connector is None:
            return None
        if not isinstance(connector, Connector):
            raise TypeError(f"connector must be a kvshm.Connector, not {type(connector).__name__}")
        struct = make("kvshm_connector")
        for name in "match", "begin", "end", "reset":
            call = partial(self._call, getattr(self, f"_{name}"), connector)
            setattr(struct, name, self.wrap("kvshm_connector", name, call))
        return struct

    def forbid_reentry(self) -> None:
        if self.is_calling:
            raise Invalid("a connector cannot use its leader or scheduler, since it runs in them")

    def check(self) -> None:
        """Raise inside a connector's method, or if one has raised since the last check."""
        self.forbid_reentry()
        if not self.failures:
            return
        failures, self.failures[:] = self.failures[:], []
        for failure in failures:
            if not isinstance(failure, Exception):  # Such as the KeyboardInterrupt of Ctrl-C.
                self.failures += [other for other in failures if other is not failure]
                raise failure
        # A bare Wait or TimedOut would be taken for the leader's own, and be swallowed.
        raise ConnectorError(
            f"the connector has raised {', then '.join(dict.fromkeys(map(repr, failures)))}"
        ) from failures[0]

    def _call(
        self, method: Callable[..., object], connector: Connector, _context: CData, *rest: object
    ) -> object:
        try:
            self.is_calling = True
            return method(connector, *rest)
        finally:
            self.is_calling = False
            if self._view:
                self._view._info = None

    def _lend(self, info: CData) -> SeqView:
        self._view = SeqView(info, self.hash_tokens)
        return self._view

    def _match(self, connector: Connector, info: CData, local_tokens: int, bits: CData) -> int:
        match = connector.match(self._lend(info), local_tokens)
        if match is None:
            bits[0] = lib.KVSHM_MATCH_LATER
            return 0
        if not isinstance(match, Match):
            raise TypeError(f"match must return a Match or None, not {type(match).__name__}")
        n_tokens = unsigned("the match's n_tokens", match.n_tokens)
        bits[0] = flags({lib.KVSHM_MATCH_ASYNC: match.load_async})
        return n_tokens

    def _begin(self, connector: Connector, c_transfer: CData, info: CData, moves: CData) -> None:
        is_load, n_moves = c_transfer.type != TransferType.SAVE, c_transfer.n_moves
        try:
            given = connector.begin(read_transfer(c_transfer, moves), self._lend(info))
            places = [NO_PLACE if p is None else unsigned("a place", p, 64) for p in given]
            if len(places) != n_moves:
                raise Invalid(f"begin has returned {len(places)} places for {n_moves} moves")
            if is_load and NO_PLACE in places:
                raise Invalid("begin must give a place to every move of a load")
        except BaseException:
            if is_load:  # It cannot be refused any more. Without places, Worker.next() fails it.
                self._failed_loads.add(c_transfer.ticket)
            raise
        for i, place in enumerate(places):
            moves[i].place = place

    def _end(self, connector: Connector, c_transfer: CData, moves: CData, n_valid: int) -> None:
        if c_transfer.ticket in self._failed_loads:
            self._failed_loads.remove(c_transfer.ticket)
        else:
            connector.end(read_transfer(c_transfer, moves), n_valid)

    def _reset(self, connector: Connector) -> None:
        connector.reset()
