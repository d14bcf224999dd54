"""A server for one stock `rping` client, with no RDMA device and no root: rping_server.py ADDRESS PORT"""

import contextlib
import struct
import sys

from rdma_cep import Device, WorkError

# rping offers a buffer as its address, its key and its size.
OFFER = struct.Struct("!QII")

with Device(sys.argv[1]) as device, device.listen((sys.argv[1], int(sys.argv[2]))) as listener:
    print("listening on", listener.address)
    link = listener.request().wait().accept().wait()
    # A receive fails once the client has disconnected.
    with contextlib.suppress(WorkError):
        while True:
            text = link.read(*OFFER.unpack(link.receive().wait().data)).wait()
            print(text[:40].decode(errors="replace"))
            link.send(bytes(OFFER.size)).wait()
            address, rkey, size = OFFER.unpack(link.receive().wait().data)
            link.write(address, rkey, text[:size]).wait()
            link.send(bytes(OFFER.size)).wait()
