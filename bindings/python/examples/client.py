"""Prints the private data of a listener's reply: client.py ADDR:PORT."""

import sys

from rdma_cep import Endpoint

# Both sides need UDP port 4791, so on loopback they need different addresses.
with Endpoint("127.0.0.2" if sys.argv[1].startswith("127.") else "::") as endpoint:
    connection = endpoint.connect(sys.argv[1], qpn=17, pdata=b"hello")
    print(connection.pdata.rstrip(b"\0").decode("latin-1").encode("unicode_escape").decode())
