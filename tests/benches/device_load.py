"""The loads of `examples/device-load.rs`, on Python's `Device`: device_load.py OWN [PEER LOAD SIZE COUNT]"""

import contextlib
import sys
import time
from collections import deque

from rdma_cep import Access, Device, WorkError

PORT, DEPTH = 7471, 128


def serve(device: Device, own: str) -> None:
    region = device.register(bytes(1 << 20), Access.REMOTE_READ | Access.REMOTE_WRITE)
    listener = device.listen((own, PORT))
    link = listener.request().wait().accept(region.key.to_bytes(4, "big")).wait()
    with contextlib.suppress(WorkError):
        while True:
            link.send(link.receive().wait().data)


def drive(device: Device, peer: str, load: str, size: int, count: int) -> None:
    link = device.connect((peer, PORT)).wait()
    key, data, start = int.from_bytes(link.pdata[:4], "big"), bytes(size), time.monotonic()
    under_way = deque()
    for _ in range(count):
        if load == "send":
            link.send(data)
            link.receive().wait()
            continue
        under_way.append(link.write(0, key, data) if load == "write" else link.read(0, key, size))
        if len(under_way) == DEPTH:
            under_way.popleft().wait()
    for work in under_way:
        work.wait()
    print((time.monotonic() - start) * 1e6 / count)


with Device(sys.argv[1]) as device:
    if sys.argv[2:]:
        drive(device, sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
    else:
        serve(device, sys.argv[1])
