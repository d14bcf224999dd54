"""The loads on the Python package for tests/compare: cycles.py manager|threads|asyncio

Each takes the orders that tests/examples/loads/orders.rs lists.
"""

import asyncio
import itertools
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from rdma_cep import Connection, Endpoint, Manager, aio

SERVER, CLIENT = ("127.0.0.1", 1), ("127.0.0.2", 0)
# How many idle connections are opened at once.
BATCH = 100
qpns = itertools.count(2)


class Load(Protocol):
    def cycles(self, window: int, each: int) -> float:
        """Gives how many seconds the cycles took."""

    def hold(self, count: int) -> None: ...


class Managers:
    """Two managers, whose packets are carried in memory."""

    def __init__(self) -> None:
        self.client, self.server = Manager(), Manager()
        self.server.listen(SERVER)

    def _serve(self, now: int) -> None:
        for packet in self.client.packets():
            self.server.handle_packet(now, packet)
        for event in self.server.events():
            if event.kind == "request":
                self.server.accept(now, event.cid, next(qpns))
            elif event.kind == "ended":
                self.server.destroy(now, event.cid)
        for packet in self.server.packets():
            self.client.handle_packet(now, packet)

    def _run_batch(self, count: int, stay: bool) -> None:
        now = time.monotonic_ns()
        self.client.handle_timeout(now)
        self.server.handle_timeout(now)
        for _ in range(count):
            self.client.connect(now, CLIENT, SERVER, next(qpns))
        while count:
            self._serve(now)
            for event in self.client.events():
                if event.kind == "reply":
                    self.client.confirm(now, event.cid)
                    if stay:
                        count -= 1
                    else:
                        self.client.disconnect(now, event.cid)
                elif event.kind == "ended":
                    assert event.outcome == "disconnected", event
                    self.client.destroy(now, event.cid)
                    count -= 1

    def cycles(self, window: int, each: int) -> float:
        start = time.perf_counter()
        for _ in range(each):
            self._run_batch(window, stay=False)
        return time.perf_counter() - start

    def hold(self, count: int) -> None:
        for _ in range(count // BATCH):
            self._run_batch(BATCH, stay=True)


class Threads:
    """Blocking endpoints, with a thread at each end of each connection that is under way."""

    def __init__(self) -> None:
        self.server, self.client = Endpoint(SERVER[0]), Endpoint(CLIENT[0])
        self.listener = self.server.listen(SERVER)
        self.acceptors = 0
        self.held: list[Connection] = []

    def _accept_all(self) -> None:
        while True:
            with self.listener.request().accept(next(qpns)) as connection:
                connection.wait_closed()

    def cycles(self, window: int, each: int) -> float:
        while self.acceptors < window:
            threading.Thread(target=self._accept_all).start()
            self.acceptors += 1
        # The barrier keeps the start of the threads out of the time.
        ready = threading.Barrier(window)

        def client(_: int) -> tuple[float, float]:
            ready.wait()
            start = time.perf_counter()
            for _ in range(each):
                self.client.connect(SERVER, next(qpns)).disconnect()
            return start, time.perf_counter()

        with ThreadPoolExecutor(window) as pool:
            times = list(pool.map(client, range(window)))
        return max(end for _, end in times) - min(start for start, _ in times)

    def hold(self, count: int) -> None:
        # Each of these would keep an acceptor for good, so they have a listener of their own.
        with self.server.listen((SERVER[0], 0)) as listener, ThreadPoolExecutor(1) as pool:
            accepted = pool.submit(lambda: [listener.request().accept(next(qpns)) for _ in range(count)])
            self.held += [self.client.connect(listener.address, next(qpns)) for _ in range(count)]
            self.held += accepted.result()


class Tasks:
    """Endpoints under asyncio, with a task at each end of each connection."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.client = aio.Endpoint(CLIENT[0])
        self.listener = aio.Endpoint(SERVER[0]).listen(SERVER)
        self.held: list[aio.Connection] = []
        # The loop alone does not keep a task alive.
        self.tasks = {self.loop.create_task(self._accept_all())}

    async def _accept_all(self) -> None:
        while True:
            task = asyncio.create_task(self._answer(await self.listener.request()))
            self.tasks.add(task)
            task.add_done_callback(self.tasks.discard)

    async def _answer(self, request: aio.Request) -> None:
        with await request.accept(next(qpns)) as connection:
            await connection.wait_closed()

    def _run(self, window: int, each: int, stay: bool) -> None:
        async def client() -> None:
            for _ in range(each):
                connection = await self.client.connect(SERVER, next(qpns))
                if stay:
                    self.held.append(connection)
                else:
                    await connection.disconnect()

        self.loop.run_until_complete(
            asyncio.gather(*(self.loop.create_task(client()) for _ in range(window)))
        )

    def cycles(self, window: int, each: int) -> float:
        start = time.perf_counter()
        self._run(window, each, stay=False)
        return time.perf_counter() - start

    def hold(self, count: int) -> None:
        self._run(BATCH, count // BATCH, stay=True)


def obey(load: Load) -> None:
    for line in sys.stdin:
        match line.split():
            case ["cycles", window, each]:
                print(int(window) * int(each) / load.cycles(int(window), int(each)), flush=True)
            case ["hold", count]:
                load.hold(int(count))
                print("held", flush=True)
            case _:
                raise ValueError(f"there is no order {line!r}")
    # The threads and tasks that accept are still at work.
    os._exit(0)


LOADS: dict[str, type[Load]] = {"manager": Managers, "threads": Threads, "asyncio": Tasks}
obey(LOADS[sys.argv[1]]())
