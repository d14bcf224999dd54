"""Our manager as the peer of responder.v, at 250 MHz: `python test_responder.py`.

It needs Icarus Verilog, and `pip install cocotb`.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import FallingEdge
from cocotb.utils import get_sim_time
from cocotb_tools.check_results import get_results
from cocotb_tools.runner import get_runner

from rdma_cep import Event, Manager, Message

US, DUT = "192.0.2.1", "192.0.2.2"


def now() -> int:
    return int(get_sim_time("ns"))


async def next_event(dut: Any, manager: Manager, drop: Callable[[Message], bool]) -> Event:
    """Carries MADs both ways, one each cycle, until the manager has an event."""
    outgoing: list[Message] = []
    while True:
        await FallingEdge(dut.clock)
        if dut.out_valid.value:
            manager.handle_mad(now(), int(dut.out_mad.value).to_bytes(256, "big"), DUT, US)
        manager.handle_timeout(now())
        outgoing += [mad for mad in manager.mads() if not drop(mad)]
        dut.in_valid.value = bool(outgoing)
        if outgoing:
            dut.in_mad.value = int.from_bytes(bytes(outgoing.pop(0)), "big")
        elif event := next(manager.events(), None):
            return event


@cocotb.test(timeout_time=20, timeout_unit="us")
async def the_first_request_is_lost_and_the_second_connects(dut: Any) -> None:
    dut.in_valid.value = 0
    Clock(dut.clock, 4, "ns").start()
    # These times are exponents. A REQ is repeated after the response timeout and two packet lives: 12 µs.
    manager, sent = Manager(seed=1, response_timeout=0), []

    def drop_the_first(mad: Message) -> bool:
        sent.append(mad.kind)
        cocotb.log.info("%s is %s", mad.kind, "dropped" if len(sent) == 1 else "sent")
        return len(sent) == 1

    cid = manager.connect(now(), f"{US}:50000", f"{DUT}:7471", qpn=0x11, packet_life=0, ack_timeout=1)
    assert (await next_event(dut, manager, drop_the_first)).kind == "reply"
    assert now() > 12_000 and (manager.get_pdata(cid) or b"").startswith(b"verilog\0")
    attrs = manager.qp_attrs(cid)
    assert (attrs.dest_qp_num, attrs.sq_psn, attrs.timeout, dut.peer_qpn.value) == (0x22, 0x1000, 1, 0x11)

    manager.confirm(now(), cid)
    assert (await next_event(dut, manager, drop_the_first)).kind == "established"
    assert dut.connected.value
    manager.disconnect(now(), cid)
    assert (await next_event(dut, manager, drop_the_first)).why == "us"
    assert sent == ["REQ", "REQ", "RTU", "DREQ"] and not dut.connected.value


if __name__ == "__main__":
    here, runner = Path(__file__).resolve(), get_runner("icarus")
    with tempfile.TemporaryDirectory() as build:
        runner.build(sources=[here.with_name("responder.v")], hdl_toplevel="responder", build_dir=build)
        tests, failures = get_results(runner.test(test_module=here.stem, hdl_toplevel="responder"))
    sys.exit(tests == 0 or failures > 0)
