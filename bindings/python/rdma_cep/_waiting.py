"""Waiting for a native result, by blocking or under asyncio."""

from __future__ import annotations

import asyncio
import itertools
import math
import threading
import time
from typing import TypeVar
from weakref import WeakKeyDictionary

from . import _native

T = TypeVar("T")
# Python handles a signal only between two of these.
_SLICE_SECONDS = 0.05
# Only the main thread handles signals. If a thousand others woke as often, they would fill a core.
_OTHER_THREADS_SLICE_SECONDS = 5.0


def block_again(
    wait: _native.Wait[T], timeout: float | None = None, slice_seconds: float = _SLICE_SECONDS
) -> T:
    """Blocks, and after a `TimeoutError` leaves the wait as it was."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        left = max(deadline - time.monotonic(), 0)
        if results := wait.block(min(left, slice_seconds)):
            return results[0]
        if left == 0:
            raise TimeoutError(f"nothing came in {timeout} s")


def block(wait: _native.Wait[T], timeout: float | None = None) -> T:
    """Blocks, and cancels the wait if it does not complete."""
    is_main = threading.get_ident() == threading.main_thread().ident
    try:
        return block_again(wait, timeout, _SLICE_SECONDS if is_main else _OTHER_THREADS_SLICE_SECONDS)
    finally:
        wait.cancel()


class _Sleepers:
    """All the waits of one event loop, behind one descriptor."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.notifier = _native.Notifier()
        self.keys = itertools.count()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.notifier.fileno(), self._wake_notified)

    def _wake_notified(self) -> None:
        for key in self.notifier.take():
            self.wake(key)

    def wake(self, key: int) -> None:
        future = self.futures.get(key)
        if future is not None and not future.done():
            future.set_result(None)


_sleepers: WeakKeyDictionary[asyncio.AbstractEventLoop, _Sleepers] = WeakKeyDictionary()


async def sleep_on(wait: _native.Wait[T], timeout: float | None = None) -> T:
    loop = asyncio.get_running_loop()
    sleepers = _sleepers.get(loop) or _sleepers.setdefault(loop, _Sleepers(loop))
    key = next(sleepers.keys)
    timer = None if timeout is None else loop.call_later(timeout, sleepers.wake, key)
    try:
        while not (results := wait.poll(sleepers.notifier, key)):
            # A timer may run a clock's tick early.
            if timer and loop.time() + 0.001 >= timer.when():
                raise TimeoutError(f"nothing came in {timeout} s")
            woken = sleepers.futures[key] = loop.create_future()
            await woken
        return results[0]
    finally:
        sleepers.futures.pop(key, None)
        wait.cancel()
        if timer:
            timer.cancel()
