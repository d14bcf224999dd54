"""The C library and the Python package, in the corners where each could go wrong: bindings.py CEPCTL [CASE...]

Run it with a Python that has rdma_cep, and with PKG_CONFIG_PATH set for an installed C library.
"""

import contextlib
import gzip
import os
import struct
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import kit
import rdma_cep
from languages import compile_c, run_c, run_python

CLIENT, SERVER = "192.0.2.3", "192.0.2.2"


def rejects_do_not_shut_a_board() -> None:
    """A board with the default 8 places rejects one host 8 times, and holds no cid. Another host gets in at once."""
    run_c("""
        rcep_manager *board = boot(2, 0);
        rcep_cid cid;
        rcep_event event;
        boot(3, 64), boot(4, 64);
        for (int n = 0; n < 8; n++) {
          rcep_connect(hosts[3], now, at(3), at(2), qp(17 + n), &cid), pass(MS), next(board, &event);
          rcep_reject(board, now, event.cid, "", 0), rcep_destroy(board, now, event.cid), pass(MS);
        }
        rcep_connect(hosts[4], now, at(4), at(2), qp(17), &cid), pass(MS);
        EXPECT(next(board, &event), "the honest host is not heard\\n");
    """)


def every_accept_is_sent() -> None:
    """A board accepts its 8 requests before it takes the packets. No call that succeeded loses its REP."""
    run_c("""
        rcep_manager *board = boot(2, 0), *host = boot(3, 64);
        rcep_cid cid;
        rcep_event event;
        int replies = 0;
        for (int n = 0; n < 8; n++) rcep_connect(host, now, at(3), at(2), qp(17 + n), &cid), pass(MS);
        for (int n = 0; next(board, &event); n++) rcep_accept(board, now, event.cid, qp(40 + n));
        for (pass(MS); next(host, &event);) replies += event.kind == RCEP_EVENT_REPLY;
        EXPECT(replies == 8, "%d of 8 REPs were sent\\n", replies);
    """)


def no_call_aborts() -> None:
    """A PathRecord with the permissive LID, as on RoCE, is a RoCE path. One with no MTU is refused."""
    run_c("""
        uint8_t path[64] = {[8] = 0xfe, 0x80, [23] = 2, [24] = 0xfe, 0x80, [39] = 1, 0xff, 0xff, [43] = 1, [50] = 0xff, 0xff, [54] = 3};
        rcep_cid cid;
        rcep_manager *board = boot(2, 0);
        uint8_t packet[RCEP_MAX_PACKET];
        EXPECT(!rcep_connect_path(board, now, path, 77, qp(17), &cid), "it is refused\\n");
        EXPECT(rcep_poll_packet(board, packet, sizeof packet) == 328 && packet[39] == 2, "no REQ goes to fe80::2\\n");
        path[54] = 9;
        EXPECT(rcep_connect_path(board, now, path, 77, qp(18), &cid) == RCEP_ERR_INVALID, "MTU 9 is taken\\n");
    """)


def the_last_error_outlives_main() -> None:
    run_c("""
        rcep_manager *cm;
        void report(void) {
          char text[200];
          rcep_manager *other;
          rcep_open(&other, RCEP_VIA_UDP, rcep_ipv4(192, 0, 2, 8, 0), NULL);
          if (!strstr(rcep_last_error(NULL, text, sizeof text), "192.0.2.8")) _exit(1);
        }
        EXPECT(rcep_open(&cm, RCEP_VIA_UDP, rcep_ipv4(192, 0, 2, 9, 0), NULL) == RCEP_ERR_IO, "it opened\\n");
        atexit(report);
    """)


def c_listens_only_here_and_chooses_port_0() -> None:
    run_c("""
        rcep_manager *cm;
        rcep_cid cid;
        rcep_address local, peer;
        rcep_open(&cm, RCEP_VIA_UDP, rcep_ipv4(127, 0, 0, 2, 0), NULL);
        EXPECT(rcep_listen(cm, rcep_ipv4(192, 0, 2, 9, 7471), &cid) == RCEP_ERR_IO, "it listens elsewhere\\n");
        rcep_listen(cm, rcep_ipv4(127, 0, 0, 2, 0), &cid), rcep_get_addresses(cm, cid, &local, &peer);
        EXPECT(local.port >= 32768, "it listens on port %d\\n", local.port);
        rcep_connect(cm, 0, rcep_ipv4(0, 0, 0, 0, 0), local, qp(17), &cid), rcep_get_addresses(cm, cid, &local, &peer);
        EXPECT(local.port >= 32768 && local.ip[15] == 2, "it connects from port %d\\n", local.port);
    """)


def c_keeps_working_in_a_child() -> None:
    with kit.listening("127.0.0.1:7471"):
        run_c("""
            rcep_manager *cm;
            rcep_cid cid;
            rcep_event event;
            int status;
            rcep_open(&cm, RCEP_VIA_UDP, rcep_ipv4(127, 0, 0, 2, 0), NULL);
            if (fork()) return wait(&status), status != 0;
            rcep_connect(cm, 0, rcep_ipv4(127, 0, 0, 2, 0), rcep_ipv4(127, 0, 0, 1, 7471), qp(17), &cid);
            while (!next(cm, &event)) rcep_process(cm, -1);
            EXPECT(event.kind == RCEP_EVENT_REPLY, "no reply\\n");
    """)


def timers_run_beside_steady_traffic() -> None:
    """A loop with a 10 ms tick finds one packet on each. A timeout of 100 ms still ends within a second."""
    with kit.peer("127.0.0.3") as stranger:
        stranger.connect(("127.0.0.2", 4791))
        run_c(
            f"""
            rcep_manager *cm;
            rcep_cid cid;
            rcep_event event;
            rcep_params *params = qp(17);
            params->timeout_ms = 100;
            rcep_open(&cm, RCEP_VIA_UDP, rcep_ipv4(127, 0, 0, 2, 0), NULL);
            rcep_connect(cm, 0, rcep_ipv4(127, 0, 0, 2, 5), rcep_ipv4(127, 0, 0, 3, 7471), params, &cid);
            for (int tick = 0; !next(cm, &event); tick++) {{
              EXPECT(tick < 100 && write({stranger.fileno()}, "x", 1) == 1, "it has not ended after a second\\n");
              usleep(10000), rcep_process(cm, 0);
            }}
        """,
            stranger.fileno(),
        )


def a_childs_exit_leaves_the_parent_connected() -> None:
    with kit.listening("127.0.0.1:7471") as events:
        run_python("""
            connection = rdma_cep.Endpoint("127.0.0.2").connect("127.0.0.1:7471", qpn=17)
            if os.fork() == 0:
                sys.exit()
            os.wait(), time.sleep(0.3), os._exit(0)
        """)
        assert "disconnected" not in [row["event"] for row in events()], "the child disconnected it"


def a_childs_calls_fail() -> None:
    """The endpoint is busy at each fork, so that its locks are often held."""
    run_python("""
        endpoint = rdma_cep.Endpoint("127.0.0.1")
        listener = endpoint.listen("127.0.0.1:7471")
        def knock():
            while True:
                try:
                    endpoint.connect("127.0.0.1:1", qpn=17)
                except rdma_cep.Refused:
                    pass
        threading.Thread(target=knock, daemon=True).start()
        for _ in range(100):
            if os.fork() == 0:
                for call in listener.request, lambda: endpoint.connect(listener.address, 18), lambda: endpoint.listen("127.0.0.1:2"):
                    try:
                        call()
                    except rdma_cep.Closed as error:
                        assert "fork" in str(error)
                    else:
                        os._exit(1)
                listener.close(), endpoint.close(), os._exit(0)
            assert os.wait()[1] == 0
    """)


def on_end_runs_before_the_drep() -> None:
    endpoint, seen = rdma_cep.Endpoint("127.0.0.1"), []
    listener = endpoint.listen("127.0.0.1:7471")
    threading.Thread(target=kit.cepctl, args=("connect", "127.0.0.1:7471", "--no-early-repeats")).start()
    request = listener.request()
    request.on_end(lambda: time.sleep(0.1) or seen.append(endpoint.counters()["tx.drep"]))
    request.accept(18).wait_closed(10)
    assert (seen, endpoint.counters()["tx.drep"]) == ([0], 1)


def explain_keeps_what_came_before_the_damage() -> None:
    whole = Path(kit.write_pcap("a.pcap", kit.handshake())).read_bytes()
    for data, words in (
        (whole[:-9], "cut short"),
        (whole + b"\xff" * 20, "damaged"),
        (gzip.compress(whole)[:-4], "cut short"),
    ):
        Path("a.pcap").write_bytes(data)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert len(rdma_cep.explain("a.pcap")) == 1
        assert words in str(caught[0].message), caught[0]


def three_languages_agree() -> None:
    """The same script and seeds give the same packets, events and QP attributes in Rust, C and Python."""
    folder = Path(__file__).with_name("scripted")
    rust = Path(os.environ["CEPCTL"]).with_name("examples") / "scripted"
    commands = [[rust], [compile_c(folder / "play.c")], [sys.executable, folder / "play.py"]]
    script = (folder / "script").read_bytes()
    in_rust, *others = (
        subprocess.check_output(command, input=script).decode().splitlines() for command in commands
    )
    assert others == [in_rust] * 2, next(
        lines for lines in zip(in_rust, *others, strict=True) if len(set(lines)) > 1
    )
    counts = [
        sum(line.startswith(word) for line in in_rust) for word in ("packet", "event", "attrs", "error")
    ]
    assert counts == [12, 10, 2, 4], counts


def exit_while_a_daemon_thread_waits() -> None:
    """The interpreter takes a moment to finish, as it does with many objects. The status is 0."""
    run_python("""
        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)
        sys.slow = Slow()
        threading.Thread(target=rdma_cep.Endpoint("127.0.0.1").listen("127.0.0.1:7471").request, daemon=True).start()
        time.sleep(0.1)
    """)


def a_refused_argument_changes_nothing() -> None:
    """An accept with too much private data raises, and the request can still be accepted."""
    listener = rdma_cep.Endpoint("127.0.0.1").listen("127.0.0.1:7471")
    threading.Thread(target=kit.cepctl, args=("connect", "127.0.0.1:7471", "--timeout", "2s")).start()
    request = listener.request()
    with contextlib.suppress(ValueError):
        request.accept(18, pdata=bytes(197))
    with contextlib.suppress(ValueError):
        request.reject(bytes(149))
    request.accept(18)
    time.sleep(0.2)


def answer_to(body: bytes, pkey: int = 0xFFFF) -> bytes:
    """The IP packet with which a bare manager that accepts everything answers a REQ."""
    manager, message = rdma_cep.Manager(), kit.message(CLIENT, SERVER, kit.REQ, body)
    manager.listen(SERVER + ":7001")
    message = kit.with_icrc(CLIENT, SERVER, message[:2] + struct.pack(">H", pkey) + message[4:-4])
    manager.handle_packet(0, kit.frame(CLIENT, SERVER, message)[14:])
    for event in manager.events():
        manager.accept(0, event.cid, 18)
    return manager.packets()[0]


def reply_stays_in_its_partition() -> None:
    request = bytearray(kit.request(CLIENT, SERVER))
    request[48:50] = b"\x81\x23"
    assert (pkey := answer_to(bytes(request), 0x8123)[30:32].hex()) == "8123", f"the REP's P_Key is {pkey}"


def an_mtu_that_does_not_exist_is_refused() -> None:
    """Otherwise the QP's path MTU is 0, and firmware divides by it."""
    answer = answer_to(kit.request(CLIENT, SERVER, mtu=9))
    assert (answer[65], answer[83]) == (kit.REJ, 26), "it is not refused with REJ 26"


kit.main(
    [
        rejects_do_not_shut_a_board,
        every_accept_is_sent,
        no_call_aborts,
        timers_run_beside_steady_traffic,
        a_childs_exit_leaves_the_parent_connected,
        exit_while_a_daemon_thread_waits,
        a_refused_argument_changes_nothing,
        reply_stays_in_its_partition,
        an_mtu_that_does_not_exist_is_refused,
        the_last_error_outlives_main,
        c_listens_only_here_and_chooses_port_0,
        c_keeps_working_in_a_child,
        a_childs_calls_fail,
        on_end_runs_before_the_drep,
        explain_keeps_what_came_before_the_damage,
        three_languages_agree,
    ]
)
