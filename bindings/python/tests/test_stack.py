"""What a `Host` and a `Device` have from the stack, and the answers that a script can choose."""

import asyncio
import os
import threading

import pytest

import rdma_cep
from rdma_cep import Access, Device, Endpoint, Host, Manager, Message, Wire

A, B = "192.0.2.1", "192.0.2.2"


def hosts(**options):
    host, design, sent = Host(A), Host(B, **options), []
    return host, design, Wire(host, design, lose=sent.append), sent


def test_a_host_has_atomics_more_regions_and_windows():
    host, design, wire, _ = hosts(rkey=5)
    design.listen(7471)
    link, far = wire.run(host.connect(f"{B}:7471")), wire.run(design.accept())
    assert [wire.run(link.fetch_add(8, 5, 3)), wire.run(link.compare_swap(8, 5, 3, 9))] == [0, 3]
    assert wire.run(link.fetch_add(8, 5, 0)) == 9

    memory = bytearray(b"secret, public")
    window = far.expose(design.register(memory, Access.NONE), 8, 6, Access.REMOTE_WRITE)
    wire.run(link.write(0, window, b"P"))
    link.send(b"done", invalidate=window)
    assert (wire.run(far.receive()), memory) == (rdma_cep.Received(b"done", None, window), b"secret, Public")
    with pytest.raises(rdma_cep.WorkError, match="RemoteAccess"):
        wire.run(link.write(0, window, b"p"))


def test_a_hosts_messages_outlive_their_connection():
    host, design, wire, _ = hosts()
    design.listen(7471)
    link, far = wire.run(host.connect(f"{B}:7471")), wire.run(design.accept())
    wire.run(link.send(b"bye"))
    wire.run(link.disconnect())
    assert far.receive().result().data == b"bye"
    for work in far.receive(), far.send(b"late"):
        with pytest.raises(rdma_cep.WorkError, match="disconnected by the peer"):
            work.result()


def test_a_host_gives_a_qpn_to_one_connection_and_none_that_is_reserved():
    host, design, wire, _ = hosts()
    design.listen(7471)
    first = wire.run(host.connect(f"{B}:7471", qpn=0x11))
    assert wire.run(host.connect(f"{B}:7471")).qpn == 0x12
    for qpn, words in (0x11, "another link"), (0, "use 2 to"), (1, "use 2 to"):
        with pytest.raises(ValueError, match=words):
            wire.run(host.connect(f"{B}:7471", qpn=qpn))
        with pytest.raises(ValueError, match=words):
            host.attach(qpn, first.attrs)


@pytest.mark.parametrize(
    ("sends_mra", "delays", "mras"), [(True, False, 1), (False, False, 0), (False, True, 1)]
)
def test_a_host_refuses_with_a_reason_and_sends_or_withholds_an_mra(sends_mra, delays, mras):
    host, design, wire, sent = hosts(manager=Manager(2, sends_mra=sends_mra))
    design.listen(7471, accepts=False)
    connecting = host.connect(f"{B}:7471", b"me")
    request = wire.run(design.request())
    assert request.pdata.startswith(b"me\0")
    if delays:
        request.delay()
    with pytest.raises(TimeoutError):
        wire.run(connecting, timeout=6)
    request.reject(b"full", reason=3)
    with pytest.raises(rdma_cep.Refused) as refusal:
        wire.run(connecting)
    assert (refusal.value.reason, refusal.value.pdata[:5]) == (3, b"full\0")
    assert [Message.parse(packet).kind for packet in sent].count("MRA") == mras

    connecting = host.connect(f"{B}:7471")
    accepting = wire.run(design.request()).accept(b"welcome", qpn=0x77)
    assert (wire.run(connecting).attrs.dest_qp_num, wire.run(accepting).qpn) == (0x77, 0x77)


def test_a_manager_and_an_endpoint_delay_and_refuse_with_a_reason():
    client, server = Manager(1), Manager(2)
    server.listen(f"{B}:7471")
    client.connect(0, f"{A}:1", f"{B}:7471", 17)
    server.handle_packet(0, client.packets()[0])
    (event,) = server.events()
    server.delay(0, event.cid, 21)
    server.reject(0, event.cid, b"no", reason=1)
    mra, rej = server.mads()
    assert (mra.service_timeout, rej.reason, rej.pdata[:2]) == (21, 1, b"no")

    def refuse(listener):
        request = listener.request()
        request.delay()
        request.reject(reason=1)

    with Endpoint("127.0.0.1", udp_port=0) as endpoint, endpoint.listen("127.0.0.1:0") as listener:
        threading.Thread(target=refuse, args=[listener]).start()
        with pytest.raises(rdma_cep.Refused, match="reason 1"):
            endpoint.connect(listener.address, 17)
        assert endpoint.counters()["rx.mra"] == 1


def linked(device):
    listener = device.listen("127.0.0.1:0")
    connecting = device.connect(listener.address, b"hi")
    far = listener.request().wait().accept(b"welcome").wait()
    return connecting.wait(), far


def test_a_device_does_every_operation():
    with Device("127.0.0.1", udp_port=0) as device:
        link, far = linked(device)
        assert (link.pdata[:8], far.pdata[:3], link.attrs.dest_qp_num) == (b"welcome\0", b"hi\0", far.qpn)
        data = os.urandom(100_000)
        region = device.register(bytes(len(data)), Access.REMOTE_READ | Access.REMOTE_WRITE)
        link.write(0, region.key, data, immediate=4)
        assert link.read(0, region.key, len(data)).wait() == region.read() == data
        assert far.receive().wait() == rdma_cep.Received(b"", 4)

        region.write(8, bytes(8))
        window = far.expose(region, 8, 8, Access.REMOTE_ATOMIC)
        assert [link.fetch_add(0, window, 2).wait(), link.compare_swap(0, window, 2, 5).wait()] == [0, 2]
        receiving = far.receive()
        with pytest.raises(TimeoutError):
            receiving.wait(0.01)
        link.send(b"done", invalidate=window)
        assert receiving.wait().invalidated == window
        with pytest.raises(rdma_cep.WorkError, match="refused access"):
            link.fetch_add(0, window, 1).wait()
        assert (link.disconnect().wait(), far.closed().wait()) == ("us", "peer")
    with pytest.raises(rdma_cep.Closed):
        device.connect("127.0.0.1:1").wait()


def test_a_device_is_awaited_and_refuses_with_a_reason():
    async def refuse(listener):
        (await listener.request()).reject(b"full", reason=3)

    async def main(device):
        link, far = linked(device)
        receiving = asyncio.ensure_future(far.receive())
        await asyncio.sleep(0.01)
        await link.send(b"hello")
        assert (await receiving).data == b"hello"
        listener = device.listen("127.0.0.1:0")
        refusal, _ = await asyncio.gather(
            device.connect(listener.address), refuse(listener), return_exceptions=True
        )
        assert (refusal.reason, refusal.pdata[:4]) == (3, b"full")

    with Device("127.0.0.1", udp_port=0) as device:
        asyncio.run(main(device))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_leaves_its_parents_device_alone():
    with Device("127.0.0.1", udp_port=0) as device:
        link, far = linked(device)
        if not (pid := os.fork()):
            try:
                link.send(b"child").wait()
            except rdma_cep.Closed:
                link.close()
                device.close()
                os._exit(0)
            os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0
        link.send(b"parent")
        assert far.receive().wait().data == b"parent"
