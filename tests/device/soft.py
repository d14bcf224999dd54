"""The software device and its faults, as an ordinary user: soft.py CEPCTL [CASE...], as root."""

import functools
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import kit

HERE = Path(__file__).resolve().parent
LAB = HERE.parent / "lab"
LISTENING = "until cepctl status | grep -q listening; do :; done"
PING = f"rping -s -C 3 & {LISTENING}; rping -c -a 127.0.0.1 -C 3 -V && wait $!"


def as_nobody(case):
    """The case has its own folder, with the programs that it needs, and a second address."""

    @functools.wraps(case)
    def run():
        kit.ip("link add d0 up type veth peer d1", "link set d1 up", "address add 192.0.2.1/24 dev d0")
        for file in os.environ["CEPCTL"], *LAB.glob("stock-programs"), *LAB.glob("rdma-core-tests*"):
            shutil.copy(file, ".")
        for name in "planted", "verbs_uses":
            flags = ["-Wall", "-Wextra", "-Werror", "-lrdmacm", "-libverbs"]
            subprocess.run(["cc", HERE / f"{name}.c", "-o", name, *flags], check=True)
        os.mkdir("tmp")
        for folder in ".", "tmp":
            os.chown(folder, 65534, 65534)
        here = os.getcwd()
        os.environ.update(CEPCTL=f"{here}/cepctl", PATH=f"{here}:/usr/bin", HOME=here, TMPDIR=f"{here}/tmp")
        os.environ.pop("XDG_CACHE_HOME", None)
        os.setgroups([])
        os.setgid(65534)
        os.setuid(65534)
        case()
        assert not os.listdir("tmp"), f"left behind: {os.listdir('tmp')}"

    return run


def soft(script, *options, status=0):
    result = kit.cepctl("run", "--soft", *options, "--", "sh", "-c", script, timeout=300)
    assert result.returncode == status, (result.returncode, result.stdout, result.stderr)
    return result


@as_nobody
def the_stock_programs_pass():
    output = soft("stock-programs both 192.0.2.1", "--pcap", "a.pcap").stdout
    assert output.count(": exit 0") == 2 * 18, output
    summary = kit.objects(kit.cepctl("explain", "--json", "a.pcap").stdout)[0]
    assert summary["sound_qp_pairs"] > 3 and set(summary["findings"]) <= {"crossed_dreqs"}, summary


@as_nobody
def rdma_cores_own_tests_pass():
    result = soft("rdma-core-tests 192.0.2.1")
    missing = set(Path("rdma-core-tests.passes").read_text().splitlines()) - set(result.stdout.splitlines())
    assert not missing, (missing, result.stderr)


@as_nobody
def a_recording_is_whole_and_nothing_reaches_a_socket():
    assert soft(f"{PING} && ss -Huan", "--pcap", "a.pcap").stdout == ""
    (connection,) = kit.explained("a.pcap")
    assert connection["outcome"] == "disconnected" and not connection["findings"], connection
    shown = subprocess.check_output(["tshark", "-r", "a.pcap"], text=True, stderr=subprocess.DEVNULL)
    counts = [
        shown.count(text)
        for text in ("CM: ConnectRequest", "RDMA Read Request", "RDMA Write Only", "Malformed")
    ]
    assert counts == [1, 3, 3, 0], shown
    assert "Network is unreachable" in soft("rping -c -a 192.0.2.2", status=255).stderr


@as_nobody
def run_passes_on_signals_and_serves_until_the_command_ends():
    script = f"trap '{PING}; exit 7' TERM; echo ready; while :; do sleep 0.05; done"
    run = subprocess.Popen(["cepctl", "run", "--soft", "--", "sh", "-c", script], stdout=subprocess.PIPE)
    run.stdout.readline()
    run.terminate()
    assert run.wait(20) == 7
    soft("kill -USR1 $$", status=-signal.SIGUSR1)
    assert "--soft" in kit.cepctl("run", "--socket", "none", "--", "true").stderr


@as_nobody
def status_lists_qps_and_a_killed_program_leaves_nothing():
    usage = "echo $(ls /proc/$PPID/fd | wc -l) $(grep -c memfd: /proc/$PPID/maps)"
    # A question leaves a descriptor and an area behind for a moment, so the baseline has no area.
    script = f"""cepctl status; while grep -q memfd: /proc/$PPID/maps; do :; done; sleep 0.1; before=$({usage})
        rping -s & s=$!; {LISTENING}; rping -c -a 127.0.0.1 & c=$!
        until [ $(cepctl status | grep -c rts) = 2 ]; do :; done; cepctl status --json >qps
        kill -9 $s $c; wait; until [ -z "$(cepctl status --json)" ]; do :; done
        for _ in $(seq 200); do [ "$({usage})" = "$before" ] && exit; sleep 0.1; done; echo $before; {usage}; false"""
    soft(script)
    one, other = (row for row in kit.objects(Path("qps").read_text()) if "qpn" in row)
    assert (one["qpn"], one["process"]) == (other["remote_qpn"], "rping")


@as_nobody
def an_idle_device_sleeps():
    wakeups = "grep ^voluntary /proc/$PPID/status"
    # The first samples may catch the end of the server's work, but a timer would wake it between all of them.
    is_asleep = f'old=$({wakeups}); sleep 2; [ "$old" = "$({wakeups})" ]'
    soft(
        f"rping -s & {LISTENING}; for _ in 1 2 3; do sleep 0.3; {is_asleep} && kill $! && exit; done; kill $!; false"
    )


@as_nobody
def a_thousand_qps_move_verified_data():
    soft("verbs_uses thousand")


@as_nobody
def a_region_costs_the_server_no_memory():
    assert int(soft("exec verbs_uses gigabyte").stdout.split()[1]) < 64 << 10


@as_nobody
def a_region_stays_with_its_process_and_a_broken_bound_is_named():
    log = soft("verbs_uses forked", "-v").stderr
    assert re.search(r"the region with the key 0x\w+ ends at 0x\w+000, but 97 bytes at 0x\w+fa0 were", log), (
        log
    )


@as_nobody
def a_receive_that_is_posted_to_a_failed_qp_is_flushed():
    soft("verbs_uses drained")


@as_nobody
def arming_a_cq_needs_no_call_and_loses_no_event():
    soft("exec verbs_uses armed")


@as_nobody
def a_process_whose_first_thread_has_ended_can_register():
    soft("verbs_uses orphan")


def a_child_that_changes_its_user_keeps_the_device_and_a_stranger_cannot_find_it():
    nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups"
    shutil.copy(os.environ["CEPCTL"], ".")
    os.chmod(".", 0o755)
    soft(f"PATH=$PWD:$PATH; {nobody} timeout 30 sh -c '{PING}'")
    secret = "secret=$(dirname $CEPCTL_SOCKET)"
    soft(f"{secret}; ! {nobody} ls $(dirname $secret) && ! grep $secret /proc/net/unix")


@as_nobody
def rubbish_in_the_rings_harms_no_other_program():
    soft(f"verbs_uses scribble && {{ {PING}; }}")


@as_nobody
def a_connection_survives_loss_repeats_and_delay():
    faults = [
        "drop:data@10%",
        "duplicate:data@10%",
        "delay=2ms:data@10%",
        "drop:cm@2",
        "duplicate:cm",
        "fail:rnr@2",
    ]
    log = soft(PING, "--time-scale", "0.01", *(f"--fault={fault}" for fault in faults)).stderr
    assert "fault drop:cm@2 fired" in log and "never" not in log, log


@as_nobody
def explain_names_each_fault_that_shows_on_the_wire():
    for fault, words in {
        "drop:req@1": "repeated_request",
        "drop:req": "no_answer",
        "drop:rep@1": "repeated_re",
        "drop:rep": "lost_rtu",
        "drop:rtu": "lost_rtu",
        "drop:dreq": "lost_dreq",
        "drop:drep": "lost_drep",
        "drop:data@5": "retransmitted",
        "drop:data": "never_acknowledged",
        "duplicate:rep": "duplicate them: the REP",
        "duplicate:data": "duplicate them: ",
        "delay=300ms:rep": "repeated_re",
        "reject=28:req": "application_rejected",
        "reject=8:req": "no_listener",
        "reject=28:rep": "rejected the reply",
        "fail:rnr@2": "rnr_stall",
        "fail:access@1": "remote access error",
        "disconnect:data@5": "crossed_dreqs",
    }.items():
        script = f"timeout 5 rping -s -C 3 & {LISTENING}; timeout 3 rping -c -a 127.0.0.1 -C 3; kill $!; true"
        # The repeats of a DREQ go on after the programs have ended.
        script += "; sleep 1" * ("dre" in fault)
        soft(script, "--fault", fault, "--time-scale", "0.01", "--pcap", "a.pcap")
        text = kit.cepctl("explain", "a.pcap").stdout
        assert words in text, (fault, text)


@as_nobody
def a_fault_that_never_fires_is_reported_and_a_wrong_one_is_named():
    assert (
        "fault drop:req@2 never fired: req came up 1 time\n"
        in soft("planted", "--fault", "drop:req@2").stderr
    )
    assert "did nothing" in soft("verbs_uses orphan", "--fault", "disconnect:data@1").stderr
    mistakes = {
        "run --soft --fault lose:req true": "use drop, duplicate",
        "run --soft --fault drop:addr true": "use one of req, rep",
        "run --soft --fault disconnect:listening true": "use one of requested, established, data",
        "run --soft --fault delay:req true": "delay=50ms",
        "run --soft --fault reject:req true": "reject=28",
        "run --soft --fault drop:req@0 true": "@3 for the third",
        "run --fault drop:req true": "--soft",
        "serve --fault fail:rnr": "add --soft",
        "serve --soft 0.0.0.0": "name each of its addresses",
    }
    for arguments, words in mistakes.items():
        result = kit.cepctl(*arguments.split())
        assert result.returncode == 2 and words in result.stderr, result


CASES = [case for case in list(globals().values()) if hasattr(case, "__wrapped__")]
kit.main([*CASES, a_child_that_changes_its_user_keeps_the_device_and_a_stranger_cannot_find_it])
