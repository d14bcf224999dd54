"""Waiting for a native result, by blocking or under asyncio."""

from __future__ import annotations

import asyncio
import math
import time
from typing import TypeVar
from weakref import WeakKeyDictionary

from . import _native

T = TypeVar("T")
# Python handles a signal only between two of these.
_SLICE_SECONDS = 0.05


def block_again(wait: _native.Wait[T], timeout: float | None = None) -> T:
    """Blocks, and after a `TimeoutError` leaves the wait as it was."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        left = max(deadline - time.monotonic(), 0)
        if results := wait.block(min(left, _SLICE_SECONDS)):
            return results[0]
        if left == 0:
            raise TimeoutError(f"nothing came in {timeout} s")


def block(wait: _native.Wait[T], timeout: float | None = None) -> T:
    """Blocks, and cancels the wait if it does not complete."""
    try:
        return block_again(wait, timeout)
    finally:
        wait.cancel()


class _Sleepers:
    """All the waits of one event loop, behind one descriptor."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.notifier = _native.Notifier()
        self.events: dict[int, asyncio.Event] = {}
        loop.add_reader(self.notifier.fileno(), self._wake)

    def _wake(self) -> None:
        for key in self.notifier.take():
            if event := self.events.get(key):
                event.set()


_sleepers: WeakKeyDictionary[asyncio.AbstractEventLoop, _Sleepers] = WeakKeyDictionary()


async def sleep_on(wait: _native.Wait[T], timeout: float | None = None) -> T:
    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    sleepers = _sleepers.get(loop) or _sleepers.setdefault(loop, _Sleepers(loop))
    sleepers.events[id(woken)] = woken
    timer = None if timeout is None else loop.call_later(timeout, woken.set)
    try:
        while not (results := wait.poll(sleepers.notifier, id(woken))):
            # A timer may run a clock's tick early.
            if timer and loop.time() + 0.001 >= timer.when():
                raise TimeoutError(f"nothing came in {timeout} s")
            await woken.wait()
            woken.clear()
        return results[0]
    finally:
        del sleepers.events[id(woken)]
        wait.cancel()
        if timer:
            timer.cancel()
