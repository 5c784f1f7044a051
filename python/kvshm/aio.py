# SPDX-License-Identifier: Apache-2.0
"""A leader and a rank whose waits can be awaited in asyncio."""

import asyncio
import math
from contextlib import suppress
from typing import Any

from ._event_loop import Watched
from ._library import Data, as_bytes, milliseconds
from .arrays import DeviceArray
from .errors import Invalid, TimedOut, Wait
from .leader import Leader
from .records import Batch, Message, PoolInfo, Seq, Stats, Step, Tier
from .worker import Worker

ATTACH_PAUSE = 0.02  # Seconds between looks for a worker group, as in the C library.


class AsyncLeader(Leader, Watched):
    """A `Leader` with a coroutine for each wait. It takes the same arguments.

    Use it in one event loop at a time. Several tasks can wait at once. Cancelling one loses
    nothing, and closing the leader makes them all raise `Invalid`. A coroutine that has no need to
    wait returns without letting other tasks run.
    """

    _sending: asyncio.Task[None] | None = None  # Sends the newest message that had to wait.

    def _on_readable(self) -> None:
        if self._connector.failures:
            self._wake()  # A task's call must raise them, since nobody would catch them here.
        else:
            super()._on_readable()

    async def changed(self, timeout: float = math.inf) -> None:
        """Wait until something may have happened, as an idle leader should.

        It returns when a rank has made progress, after `notify`, and at least once a second. It
        also returns when `timeout` has passed, so it never raises `TimedOut`.

        Args:
            timeout: The most seconds to wait.

        Raises:
            PeerDead: A rank has died.
            Stalled: A rank has stalled.
        """
        milliseconds(timeout)
        if trouble := await self._sleep(timeout):
            raise type(trouble)(*trouble.args)  # Each task gets a traceback of its own.
        _ = self._open  # It raises if the leader was closed meanwhile.

    def notify(self) -> None:
        """Make the tasks that are in `changed` return, as after a submit or an abort."""
        self._wake()

    async def wait_ranks_async(self, timeout: float) -> None:
        """Await `Leader.wait_ranks`.

        Args:
            timeout: Seconds to wait.
        """
        await self._retry(lambda: self.wait_ranks(0), timeout)

    async def wait_async(self, timeout: float) -> Batch:
        """Await `Leader.wait`.

        Args:
            timeout: Seconds to wait.
        """
        return await self._retry(lambda: self.wait(0), timeout)

    async def discard_async(self, timeout: float) -> None:
        """Await `Leader.discard`. Repeat it after a cancellation, as after `TimedOut`.

        Args:
            timeout: Seconds to wait.
        """
        await self._retry(lambda: self.discard(0), timeout)

    async def wait_transfer_async(self, timeout: float) -> None:
        """Await `Leader.wait_transfer`. It also returns if another task's call ends a transfer.

        While an admission waits for the store, it returns whenever the store may have answered.

        Args:
            timeout: Seconds to wait.
        """
        before: Stats | None = None

        def check() -> None:
            nonlocal before
            earlier, before = before, self.stats()
            if not earlier:
                return self.wait_transfer(0)
            # Meanwhile poll() or a commit can have ended a transfer, or taken the store's answer.
            if before.open_transfers >= earlier.open_transfers and not earlier.waits_for_store:
                with suppress(Invalid):  # Nothing is awaited any more.
                    self.wait_transfer(0)

        await self._retry(check, timeout)

    async def wait_stored_async(self, seq: Seq, tier: Tier, timeout: float) -> int:
        """Await `Leader.wait_stored`. After `Wait`, let the task that runs the steps go on.

        Args:
            seq: A sequence that has finished.
            tier: The tier to wait for.
            timeout: Seconds to wait.
        """
        return await self._retry(lambda: self.wait_stored(seq, tier, 0), timeout)

    async def send_async(self, data: Data, timeout: float, *, wants_reply: bool = False) -> None:
        """Await `Leader.send`. Messages go out whole, in the order of the calls.

        No step can be published while half a message is sent. So after a cancellation or
        `TimedOut`, the message is still sent. Do not repeat the call, but await `flush`.

        Args:
            data: The message, of up to 1 GiB.
            timeout: Seconds to wait for the ranks to make room by reading.
            wants_reply: Require every rank to answer with `Worker.reply`.
        """
        milliseconds(timeout)
        message = as_bytes(data)
        earlier = self._sending if self._is_sending() else None

        def send_more() -> None:
            Leader.send(self, message, 0, wants_reply=wants_reply)

        async def send_rest() -> None:
            try:
                if earlier:
                    await earlier  # If that fails so does this, or it would be taken for its rest.
                await self._retry(send_more, math.inf)
            finally:
                self._wake()  # A task may be waiting for the replies.

        if not earlier:
            self._sending = None
            try:
                return send_more()
            except TimedOut:
                pass
        self._sending = asyncio.create_task(send_rest())
        # asyncio would log a failure that nobody awaits, but the leader's next wait reports it.
        self._sending.add_done_callback(lambda task: task.cancelled() or task.exception())
        await self.flush(timeout)

    async def flush(self, timeout: float) -> None:
        """Wait until the messages of all earlier calls of `send_async` are sent.

        Args:
            timeout: Seconds to wait.

        Raises:
            Error: What made the last of those messages fail. If one fails, so do all behind it.
        """
        milliseconds(timeout)
        if sending := self._sending:
            await asyncio.wait([sending], timeout=timeout if timeout < math.inf else None)
            if not sending.done():
                raise TimedOut(f'a message to group "{self.name}" is still being sent: await flush')
            sending.result()

    def _is_sending(self) -> bool:
        return self._sending is not None and not self._sending.done()

    def send(self, data: Data, timeout: float, *, wants_reply: bool = False) -> None:
        """Call `Leader.send`, which blocks the event loop.

        Args:
            data: The message, of up to 1 GiB.
            timeout: Seconds to wait for the ranks to make room by reading.
            wants_reply: Require every rank to answer with `Worker.reply`.

        Raises:
            Wait: A message of `send_async` is still being sent.
        """
        if self._is_sending():
            raise Wait(f'a message to group "{self.name}" is still being sent: await flush')
        super().send(data, timeout, wants_reply=wants_reply)

    async def message_reply_async(self, rank: int, timeout: float) -> bytes:
        """Await `Leader.message_reply`, once every message of `send_async` is sent.

        Args:
            rank: The rank whose answer to return.
            timeout: Seconds to wait.
        """

        def check() -> bytes:
            if self._is_sending():  # The library would return the answer to an earlier message.
                raise TimedOut(f'a message to group "{self.name}" is still being sent')
            return self.message_reply(rank, 0)

        return await self._retry(check, timeout)

    def hand_over(self) -> None:
        """Call `Leader.hand_over`. The tasks that wait then raise `Invalid`."""
        self._wake()
        super().hand_over()


class AsyncWorker(Worker, Watched):
    """A `Worker` with a coroutine for each wait. The rules of `AsyncLeader` apply.

    Its constructor blocks as that of `Worker` does, so in a running event loop use `attach`.
    `Worker.sum` has no coroutine, since it cannot be resumed.
    """

    @classmethod
    async def attach(
        cls, name: str | None = None, rank: int | None = None, *, timeout: float, **options: Any
    ) -> "AsyncWorker":
        """Wait for the worker group to exist, and return a worker that is attached to it.

        There is no descriptor until then, so it looks for the worker group every 20 ms.

        Args:
            name: The worker group's name, as for `Worker`.
            rank: This process's rank, as for `Worker`.
            timeout: Seconds to wait.
            **options: The other arguments of `Worker`.
        """
        milliseconds(timeout)
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        while True:
            try:
                return cls(name, rank, timeout=0, **options)
            except TimedOut:
                if loop.time() >= deadline:
                    raise
            await asyncio.sleep(ATTACH_PAUSE)

    async def wait_pool_async(self, timeout: float) -> PoolInfo:
        """Await `Worker.wait_pool`.

        Args:
            timeout: Seconds to wait.
        """
        return await self._retry(lambda: self.wait_pool(0), timeout)

    async def next_async(self, timeout: float) -> Step:
        """Await `Worker.next`.

        Args:
            timeout: Seconds to wait.
        """
        return await self._retry(lambda: self.next(0), timeout)

    async def upload_inert_async(
        self, n_entries: int, n_tokens: int, length: int, stream: int = 0, *, timeout: float
    ) -> None:
        """Await `Worker.upload_inert`.

        Args:
            n_entries: The number of sequences in the batch.
            n_tokens: The number of query tokens in each sequence.
            length: The length of each sequence, including its query tokens.
            stream: The CUDA stream, as for `upload`.
            timeout: Seconds to wait for the device.
        """
        await self._retry(
            lambda: self.upload_inert(n_entries, n_tokens, length, stream, timeout=0), timeout
        )

    async def done_async(self, reply: Data = b"", *, timeout: float) -> None:
        """Await `Worker.done`. After a cancellation the step is still unfinished.

        Args:
            reply: Bytes for `Leader.reply`.
            timeout: Seconds to wait for the device.
        """
        reply = as_bytes(reply)
        await self._retry(lambda: self.done(reply, timeout=0), timeout)

    async def fail_async(self, reason: str, *, timeout: float) -> None:
        """Await `Worker.fail`. Repeat it after a cancellation, as after `TimedOut`.

        Args:
            reason: A text for the leader.
            timeout: Seconds to wait for the device.
        """
        await self._retry(lambda: self.fail(reason, timeout=0), timeout)

    async def recv_async(self, timeout: float) -> Message:
        """Await `Worker.recv`. After a cancellation, the next call has the pieces received so far.

        Args:
            timeout: Seconds to wait.
        """
        return await self._retry(lambda: self.recv(0), timeout)

    async def download_async(self, array: DeviceArray, timeout: float) -> list[int]:
        """Await `Worker.download`.

        Args:
            array: An array of `Worker.view` or `Worker.tables`, or a part of one.
            timeout: Seconds to wait for the device.
        """
        return await self._retry(lambda: self.download(array, 0), timeout)

    async def comm_async(self, timeout: float) -> int:
        """Await `Worker.comm`.

        Args:
            timeout: Seconds to wait for the other ranks.
        """
        return await self._retry(lambda: self.comm(0), timeout)

    async def wait_stream_async(self, stream: int, timeout: float) -> None:
        """Await `Worker.wait_stream`.

        Args:
            stream: The address of the CUDA stream.
            timeout: Seconds to wait.
        """
        await self._retry(lambda: self.wait_stream(stream, 0), timeout)
