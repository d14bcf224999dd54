"""The installed package, as a testbench uses it."""

import asyncio
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import rdma_cep
from rdma_cep import Endpoint, Manager, Message, aio

ROOT = Path(__file__).resolve().parents[3]
CAPTURE = ROOT / "tests/data/linux-6.1-to-6.12.pcap"
A, B = "192.0.2.1", "192.0.2.2"


@pytest.fixture
def endpoint():
    with Endpoint("127.0.0.1", udp_port=0) as opened:
        yield opened


def serve(listener, answer):
    thread = threading.Thread(target=lambda: answer(listener.request(60)))
    thread.start()
    return thread


def test_a_thread_accepts_while_another_waits(endpoint):
    def answer(request):
        assert request.pdata == b"hello".ljust(56, b"\0")
        request.accept(18, b"welcome", psn=200).wait_closed(60)

    with endpoint.listen("127.0.0.1:0") as listener:
        server = serve(listener, answer)
        reply = endpoint.start_connect(listener.address, 17, b"hello", psn=100, mtu=512, timeout=60)
        attrs = reply.qp_attrs()
        assert (attrs.dest_qp_num, attrs.rq_psn, attrs.sq_psn, attrs.path_mtu) == (18, 100, 200, 512)
        with reply.confirm() as connection:
            assert connection.pdata.startswith(b"welcome") and connection.peer == listener.address
        server.join()
    counters = endpoint.counters()
    assert counters["rx.dreq"] - counters["dup.dreq"] == 1


def test_each_outcome_is_an_exception(endpoint):
    with pytest.raises(rdma_cep.Refused, match="nothing listens") as refused:
        endpoint.connect("127.0.0.1:9", 17)
    listener = endpoint.listen(("127.0.0.1", 7471))
    server = serve(listener, lambda request: request.reject(b"no"))
    with pytest.raises(rdma_cep.Rejected) as rejected:
        endpoint.connect("127.0.0.1:7471", 17)
    server.join()
    assert (refused.value.reason, rejected.value.reason, rejected.value.pdata[:3]) == (8, 28, b"no\0")
    with pytest.raises(rdma_cep.TimedOut):
        endpoint.connect("127.0.0.1:7471", 17, timeout=0.01)
    with pytest.raises(rdma_cep.CallError, match="already has a listener"):
        endpoint.listen("127.0.0.1:7471")
    with pytest.raises(TimeoutError):
        endpoint.listen("127.0.0.1:0").request(timeout=0)
    endpoint.close()
    with pytest.raises(rdma_cep.Closed):
        listener.request()


@pytest.mark.parametrize(
    ("address", "options", "error", "words"),
    [
        ("127.0.0.1", {}, ValueError, "write 192.0.2.2:7471"),
        ("localhost:1", {}, ValueError, "not an IP address"),
        ("127.0.0.1:1", {"pdata": bytes(57)}, ValueError, "the limit is 56"),
        ("127.0.0.1:1", {"mtu": 1500}, ValueError, "1024"),
        ("127.0.0.1:1", {"psn": 1 << 24}, ValueError, "out of range"),
        ("127.0.0.1:1", {"colour": 1}, TypeError, "colour"),
    ],
)
def test_a_bad_argument_is_named(endpoint, address, options, error, words):
    with pytest.raises(error, match=words):
        endpoint.connect(address, 17, **options)


def test_ctrl_c_ends_a_wait():
    script = "import rdma_cep as r; l = r.Endpoint('127.0.0.1', udp_port=0).listen('127.0.0.1:1'); print(flush=True); l.request()"
    with subprocess.Popen(
        [sys.executable, "-c", script],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in child.communicate(timeout=60)[1]


def test_many_tasks_connect_and_a_cancelled_one_withdraws():
    async def accept(listener, qpn):
        return await (await listener.request(60)).accept(qpn, b"welcome")

    async def main():
        async with aio.Endpoint("127.0.0.1", udp_port=0) as endpoint:
            listener = endpoint.listen("127.0.0.1:0")
            servers = asyncio.gather(*(accept(listener, 1000 + n) for n in range(200)))
            clients = await asyncio.gather(*(endpoint.connect(listener.address, 2 + n) for n in range(200)))
            assert len({client.qp_attrs().dest_qp_num for client in clients}) == len(await servers) == 200
            await clients[0].disconnect(60)

            connecting = asyncio.create_task(endpoint.connect(listener.address, 500))
            request = await listener.request(60)
            connecting.cancel()
            await asyncio.wait([connecting])
            with pytest.raises(rdma_cep.Refused) as gone:
                await request.accept(501)
            assert gone.value.reason == 4
            with pytest.raises(TimeoutError):
                await listener.request(0.01)

    asyncio.run(main())


def test_a_built_request_is_served_and_a_wrong_one_is_refused():
    server = Manager(seed=1)
    listener = server.listen(f"{B}:7471")
    pdata = rdma_cep.ip_cm_header(f"{A}:50000", B) + b"hello"
    request = Message("REQ", local_comm_id=5, service_id=0x01060000 + 7471, pkey=0xFFFF, mtu=3, pdata=pdata)
    request.primary_path_local_gid = A
    assert Message.parse(request.packet(A, B)) == request == eval(repr(request))
    server.handle_packet(0, request.packet(A, B))
    (event,) = server.events()
    assert (event.kind, event.listener, server.get_pdata(event.cid)[:6]) == ("request", listener, b"hello\0")

    request.local_comm_id, request.local_qpn, request.transport_type = 6, 1, 2
    server.handle_mad(0, request, A, B)
    (rej,) = server.mads()
    assert (rej.kind, rej.reason, rej.remote_comm_id) == ("REJ", 9, 6)
    request.class_version = 9
    assert Message.parse(bytes(request)).class_version == 9
    with pytest.raises(ValueError, match="ICRC"):
        server.handle_packet(0, request.packet(A, B)[:-4] + bytes(4))
    with pytest.raises(ValueError, match="0 to 15"):
        request.mtu = 16
    server.destroy(0, event.cid)
    with pytest.raises(ValueError, match="destroyed"):
        server.get_pdata(event.cid)


def test_a_capture_is_read_as_explain_reads_it(tmp_path):
    connections = rdma_cep.explain(CAPTURE)
    assert connections[0]["type"] == "connection" and connections[0]["messages"][0]["message"] == "REQ"
    with pytest.raises(FileNotFoundError):
        rdma_cep.explain(tmp_path / "none.pcap")
    with pytest.raises(ValueError, match="not a pcap"):
        rdma_cep.explain(__file__)


def test_the_manuals_code_runs_and_is_well_typed(tmp_path):
    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    blocks = re.findall(r"```python\n(.*?)```", pages, re.DOTALL)
    assert len(blocks) >= 5
    for number, block in enumerate(blocks):
        (tmp_path / f"block{number}.py").write_text(block)
        subprocess.run([sys.executable, f"block{number}.py"], cwd=tmp_path, check=True, timeout=60)
    subprocess.run([sys.executable, "-m", "mypy", "--strict", "."], cwd=tmp_path, check=True)
