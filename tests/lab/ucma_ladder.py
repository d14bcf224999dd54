"""One end of one connection, which prints its events: ucma_ladder.py server|refuser|client ADDRESS PORT."""

import os
import sys

from ucma import Channel, Id, attempt, offer, sockaddr


def say(*words):
    """Both ends may share their output, so each line is one write."""
    os.write(1, " ".join(words).encode() + b"\n")


role, host, port = sys.argv[1], sys.argv[2], int(sys.argv[3])
channel, seen = Channel(), []
id = channel.create()
if role == "client":
    id.resolve(sockaddr(host, port))
else:
    id.bind(sockaddr("0.0.0.0", port))
    id.listen()
    say("listening")

while event := channel.event():
    seen.append(f"{event.kind}({event.status})")
    if event.kind == "addr_resolved":
        id.resolve_route()
    elif event.kind == "route_resolved":
        id.connect(offer(port))
    elif event.kind == "request":
        id = Id(channel, event.id)
        if role == "refuser":
            id.reject()
            break
        id.accept(offer(port + 1))
    elif event.kind == "response":
        id.accept()
        if "brief" in sys.argv:
            id.disconnect()
    elif event.kind == "established":
        say("established")
        if "hold" not in sys.argv:
            attempt(id.disconnect)
    else:
        attempt(id.disconnect)
        break
say(role, *seen)
# A client that stays can answer a message that is repeated.
if "stay" in sys.argv:
    sys.stdin.readline()
