"""`--strict`, `--like` and the reasons of refusals: strict.py CEPCTL [CASE...], as root."""

import re
import shutil
from pathlib import Path

import kit
import native
from native import build, passes, soft

KINDS = "buffer_in_use send_queue_overrun cq_overrun missed_completion unacknowledged_event missing_fence no_receive region_gone leak".split()
# The limits are those of one real adapter, in the form that `ibv_devinfo -v` takes once it is pasted into a report.
SMALL_ADAPTER = """$ ibv_devinfo -v
hca_id: qedr0
        transport:                      InfiniBand (0)
        phys_port_cnt:                  1
        max_qp:                         8568
        max_qp_wr:                      32767
        device_cap_flags:               0x00209080
                                        RC_RNR_NAK_GEN
        max_sge:                        4
        max_sge_rd:                     4
        max_cqe:                        8388480
        max_qp_rd_atom:                 32
"""


def _findings_of(arguments, *options):
    file = Path(arguments.replace(" ", "."))
    result = soft(f"exec ./mistakes {arguments}", "--strict", "--findings", str(file), *options)
    return result, kit.objects(file.read_text())


def each_bug_is_named_and_no_sound_twin_is():
    def check(case):
        kind, name = case
        result, found = _findings_of(f"{name} bug")
        assert result.returncode == 1 and {row["finding"] for row in found} == {kind}, (name, result)
        assert all(row["process"] == "mistakes" and row["text"] in result.stderr for row in found), found
        result, found = _findings_of(f"{name} sound")
        assert (result.returncode, found) == (0, []), (name, result)

    build("mistakes.c")
    cases = [
        (kind, name) for kind in KINDS for name in native.names_in("mistakes.c") if name.startswith(kind)
    ]
    assert len(cases) == 3 * len(KINDS)
    native.at_once(check, cases)


def a_finding_names_its_line_once_and_can_be_allowed():
    build("mistakes.c")
    _, (finding,) = _findings_of("missing_fence bug")
    lines = (native.HERE / "mistakes.c").read_text().splitlines()
    number = int(re.search(r"missing_fence at \S*mistakes.c:(\d+)", finding["text"])[1])
    assert "IBV_SEND_FENCE" in lines[number - 1], finding
    result, found = _findings_of("leak bug", "--allow", "leak")
    assert (result.returncode, found) == (0, []), result


def a_refusal_explains_itself_only_when_asked():
    program = build("mistakes.c")
    assert "ibv_modify_qp" not in soft(f"{program} refused_call bug").stderr
    for option in "-v", "--strict":
        said = soft(f"{program} refused_call bug", option).stderr
        assert "ibv_modify_qp fails with EINVAL, since ah_attr.is_global is 0" in said, said
        result = soft(f"{program} full_queue", option)
        passes(result)
        assert (
            "ibv_post_send fails with ENOMEM, since the queue is full with its 3 requests" in result.stderr
        ), result
        said = soft("rping -s -a 192.0.2.9", option).stderr
        assert re.search("rdma_bind_addr fails with .*192.0.2.9", said), said


def the_limit_on_locked_memory_is_kept():
    limited = f"ulimit -l 64; setpriv --bounding-set -ipc_lock {build('direct.c')} random_work"
    passes(soft(limited))
    assert "`ulimit -l` is 64" in soft(limited, "--strict").stderr


def its_memory_does_not_grow_with_a_runs_length():
    program = build("mistakes.c")
    short, long = (
        int(passes(soft(f"exec {program} long_run {it}", "--strict")).split()[1]) for it in ("sound", "bug")
    )
    assert long < short + 256, (short, long)


def the_stock_programs_draw_no_finding():
    native.add_interface()
    shutil.copy(native.HERE.parent / "lab/stock-programs", ".")
    assert (
        passes(soft("./stock-programs both 192.0.2.1", "--strict", timeout=300)).count(": exit 0") == 2 * 18
    )


def another_adapters_limits_hold():
    program = build("mistakes.c")
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        Path("adapter.txt").write_text(SMALL_ADAPTER, encoding=encoding)
        passes(soft(f"{program} assumed_limit sound", "--like", "adapter.txt"))
        result = soft(f"{program} assumed_limit bug", "--like", "adapter.txt", "-v")
        assert result.returncode == 1 and "the device's max_sge is 4" in result.stderr, result
    own = passes(soft("ibv_devinfo -v", "--like", "adapter.txt"))
    Path("own.txt").write_text(own.replace("active_mtu:\t\t4096 (5)", "active_mtu: 1024 (3)"))
    again = passes(soft("ibv_devinfo -v", "--like", "own.txt"))
    assert re.findall(r"max_\w+:.*", again) == re.findall(r"max_\w+:.*", own) and "1024 (3)" in again
    for file, words in (
        ("/dev/zero", "over 4 MiB"),
        ("/dev/null", "ibv_devinfo -v"),
        ("none", "cannot read none"),
    ):
        assert words in soft("true", "--like", file).stderr


native.main()
