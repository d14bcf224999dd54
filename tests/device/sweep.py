"""How `cepctl faults` judges a command: sweep.py CEPCTL [CASE...], as root."""

import functools
import os
import re
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path
from xml.etree import ElementTree

import kit

HERE = Path(__file__).resolve().parent
LISTENING = "until cepctl status | grep -q listening; do kill -0 $! || exit; done"
NOBODY = 65534
CASES = []


def case(*programs, flags=(), user=NOBODY):
    """The case runs as `user`, in a folder that has `cepctl` and these C programs."""

    def add(body):
        @functools.wraps(body)
        def run():
            shutil.copy(os.environ["CEPCTL"], "cepctl")
            for name in programs:
                common = ["-g", "-Wall", "-Wextra", "-Werror", "-pthread", "-lrdmacm", "-libverbs"]
                subprocess.run(["cc", HERE / f"{name}.c", "-o", name, *common, *flags], check=True)
            here = os.getcwd()
            os.chmod(here, 0o755)
            os.mkdir("tmp")
            for folder in ".", "tmp":
                os.chown(folder, user, user)
            os.environ.update(
                CEPCTL=f"{here}/cepctl", PATH=f"{here}:/usr/bin", HOME=here, TMPDIR=f"{here}/tmp"
            )
            os.environ.pop("XDG_CACHE_HOME", None)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.setgroups([])
            os.setgid(user)
            os.setuid(user)
            body()
            assert not os.listdir("tmp"), f"left behind: {os.listdir('tmp')}"

        CASES.append(run)
        return run

    return add


def faults(script, *options):
    """Sweeps a line of shell. The shell stays, so it hides a crash from the sweep's own wait."""
    return kit.cepctl("faults", *options, "--", "sh", "-c", f"{script}; exit $?", timeout=120)


def sweep(script, *options):
    """Gives each run by its fault."""
    result = faults(script, "--json", *options)
    runs = {run["fault"]: run for run in kit.objects(result.stdout)}
    assert runs, result.stderr
    assert result.returncode == (results(runs) != {"survived"}), result
    return runs


def results(runs):
    return {run["result"] for run in runs.values()}


def crashes(script, *options):
    """The name, the signal and the program's own functions of each process that crashes when all data is lost."""
    run = sweep(script, *options)["drop:data"]
    assert run["result"] == "crashed" and run["signal"] == run["processes"][0]["signal"], run
    return [
        (
            it["process"],
            it["signal"],
            re.findall(r"^(\w+) at .*swept.c:\d+$", "\n".join(it["backtrace"]), re.M),
        )
        for it in run["processes"]
    ]


@case("swept")
def each_kind_of_crash_is_seen_with_its_signal_and_its_backtrace():
    for script, name, innermost in (
        ("swept null_pointer", "SIGSEGV", ["mishandle", "null_pointer", "main"]),
        ("env --block-signal swept null_pointer", "SIGSEGV", ["mishandle", "null_pointer", "main"]),
        ("swept null_function", "SIGSEGV", ["null_function", "main"]),
        ("swept null_clock", "SIGSEGV", ["null_clock", "main"]),
        ("swept aborts", "SIGABRT", ["aborts", "main"]),
        ("swept stack_overflow", "SIGSEGV", ["descend", "descend", "descend"]),
        ("swept reporter", "SIGSEGV", ["mishandle", "null_pointer", "reporter"]),
        ("swept early_thread", "SIGSEGV", ["mishandle", "mishandle_when_told"]),
    ):
        ((process, seen, functions),) = crashes(script)
        assert (process, seen, functions[:3]) == ("swept", name, innermost), (script, seen, functions)


@case("swept", flags=["-fsanitize=address", "-static-libasan"])
def a_crash_under_a_sanitizer_is_seen_and_its_search_for_leaks_does_no_harm():
    assert crashes("swept null_pointer") == [("swept", "SIGSEGV", ["mishandle", "null_pointer", "main"])]
    assert crashes("swept use_after_free") == [("swept", "SIGABRT", ["use_after_free", "main"])]


@case("swept", user=0)
def a_crash_in_another_users_process_is_seen():
    ((_, name, functions),) = crashes("swept another_user")
    assert (name, functions[0]) == ("SIGSEGV", "mishandle"), functions


@case("swept")
def a_finding_names_each_process_that_crashed():
    result = faults("swept child_and_parent")
    shape = (
        r"Finding 1: crashed with SIGSEGV under .*\n"
        r"  child \(pid \d+\) .*\n    SIGSEGV\n    #0 mishandle at .*swept.c:\d+\n(    #.*\n)+"
        r"  swept \(pid \d+\) .*\n    SIGABRT\n(    #.*\n)*    #\d+ child_and_parent at "
    )
    assert re.match(shape, result.stdout) and "Finding 2" not in result.stdout, result.stdout


@case("swept")
def a_blocked_or_handled_signal_is_no_crash_and_signals_keep_their_effect():
    for name in "blocks_abort", "runtime", "signals":
        assert results(sweep(f"swept {name}")) == {"survived"}, name


@case("swept")
def a_call_is_made_to_fail():
    runs = sweep("swept failed_call")
    assert [fault for fault, run in runs.items() if run["result"] != "survived"] == ["fail:reg_mr@3"], runs
    assert runs["fail:reg_mr@3"]["signal"] == "SIGSEGV"


@case("swept")
def corruption_under_one_loss_has_failed():
    runs = sweep("swept shared_buffer")
    assert runs["drop:data@1"]["result"] == "failed" and runs["drop:data"]["result"] == "survived", runs
    replay = subprocess.run(runs["drop:data@1"]["replay"], shell=True, capture_output=True, check=False)
    assert (replay.returncode, replay.stdout) == (1, b"message 0 is wrong\n"), replay
    assert "  > message 0 is wrong\n" in faults("swept shared_buffer", "--budget", "20").stdout


@case("swept")
def a_loss_that_the_transport_cannot_hide_is_no_failure():
    for name, status in ("sound", 0), ("no_retry", 1), ("unreliable", 1):
        runs = sweep(f"swept {name}", "--budget", "20")
        assert results(runs) == {"survived"} and runs["drop:data@1"]["status"] == status, (name, runs)


@case("swept")
def a_sound_program_that_waits_survives():
    assert results(sweep("swept late_receive", "--budget", "20")) == {"survived"}


@case("swept")
def an_ignored_process_is_left_out_and_the_others_are_not():
    shutil.copy("swept", "a-client-with-a-long-name")
    client, ignore = "a-client-with-a-long-name aborts", ["--ignore", "a-client-with-a-long-name"]
    assert results(sweep(f"exec timeout 60 {client}", *ignore)) == {"survived"}
    assert [it[0] for it in crashes(f"{client}; swept aborts", *ignore)] == ["swept"]
    assert [it[0] for it in crashes("swept child_and_parent", "--ignore", "child")] == ["swept"]
    assert "--ignore swpet names none" in faults("swept sound", "--ignore", "swpet", "--budget", "1").stderr


@case("swept")
def a_hang_of_ignored_processes_alone_is_none():
    shutil.copy("swept", "client")
    options = "--ignore", "client", "--budget", "1", "--timeout", "2s"
    (alone,) = sweep("client hangs", *options).values()
    assert (alone["result"], alone["status"]) == ("survived", None), alone
    (both,) = sweep("swept awaits_client", *options).values()
    names = {it["process"] for it in both["processes"]}
    assert (both["result"], names) == ("hung", {"swept", "client"}), both


@case("swept")
def where_ptrace_is_taken_or_forbidden_the_sweep_says_so():
    assert "may need ptrace for itself: leave that out with --ignore" in faults("swept debugger").stderr
    assert results(sweep("swept debugger", "--ignore", "swept", "--budget", "2")) == {"survived"}
    command = ["swept", "sandbox", "cepctl", "faults", "--", "swept", "null_pointer"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert result.stderr.count("cannot trace swept: Operation not permitted") == 1, result
    assert "Finding 1: crashed with SIGSEGV" in result.stdout, result


@case("swept")
def a_mistake_under_strict_is_a_finding_of_its_own():
    assert results(sweep("swept fallback")) == {"survived"}
    runs = sweep("swept fallback", "--strict")
    ((fault, run),) = ((fault, run) for fault, run in runs.items() if run["result"] != "survived")
    assert (fault, run["result"]) == ("fail:reg_mr@3", "mistaken"), run
    assert [it["finding"] for it in run["findings"]] == ["buffer_in_use"] and " --strict " in run["replay"]
    assert "Finding 1: buffer_in_use under fail:reg_mr@3" in faults("swept fallback", "--strict").stdout
    assert results(sweep("swept fallback", "--strict", "--allow", "buffer_in_use")) == {"survived"}
    assert "with no fault: mend that first" in faults("swept shared_buffer", "--strict").stderr


@case()
def a_sweep_has_hosts_and_takes_their_ports_down():
    server = "cepctl on 2 -- rping -s -a 127.1.1.2 -C 1 &"
    script = f"{server} {LISTENING}; timeout 1 rping -c -a 127.1.1.2 -C 1"
    runs = sweep(script, "--hosts", "2", "--devices", "2", "--budget", "8", "--timeout", "3s")
    down = [run for fault, run in runs.items() if fault.startswith("port-down")]
    assert down and all(run["fired"] and " --hosts 2 --devices 2 " in run["replay"] for run in down), runs


@case("swept")
def a_replay_of_a_removal_at_the_listen_ends_the_same_way_each_time():
    runs = sweep("swept listens")
    replay = runs["remove-device:listening@1"]["replay"]
    ends = {subprocess.run(replay, shell=True, capture_output=True, check=False).stdout for _ in range(40)}
    assert [end.split()[0] for end in ends] == [b"-1"], ends


@case("swept")
def the_junit_file_is_well_formed_whatever_is_printed():
    rubbish = bytes(range(256)) + "\ufffe\uffff]]><&".encode() + b"\xed\xa0\x80 end"
    Path("rubbish").write_bytes(rubbish)
    faults("trap 'cat rubbish' EXIT; swept shared_buffer", "--budget", "20", "--junit", "report.xml")
    report = ElementTree.parse("report.xml")
    assert report.findtext(".//system-out").endswith(" end") and " end\n" in report.findtext(".//failure")


@case("planted")
def every_run_of_a_sweep_has_the_same_limits():
    resource.setrlimit(resource.RLIMIT_NOFILE, (500, 1000))
    kit.cepctl("faults", "--budget", "2", "--", "sh", "-c", "ulimit -Sn >>limits; planted")
    assert Path("limits").read_text().split() == ["500"] * 3


@case("planted")
def a_sweep_finds_five_planted_bugs_under_a_shell_and_each_replays():
    command = ["sh", "-c", "setsid sleep 86399 & planted bugs; true"]
    result = kit.cepctl("faults", "--timeout", "2s", "--junit", "report.xml", "--", *command, timeout=120)
    findings = re.findall(
        r"^Finding \d+: (.*) under .*\n.* last took .*?([A-Z_]+)( \(.*\))?\n(?:    .*\n)*  Replay: (.*)",
        result.stdout,
        re.M,
    )
    assert (result.returncode, len(findings)) == (1, 5), result.stdout
    assert {(how, event) for how, event, *_ in findings} == {
        ("crashed with SIGABRT", "ADDR_ERROR"),
        ("crashed with SIGSEGV", "REJECTED"),
        ("crashed with SIGFPE", "ADDR_CHANGE"),
        ("hung", "UNREACHABLE"),
        ("hung", "ESTABLISHED"),
    }, result.stdout
    assert len(ElementTree.parse("report.xml").findall(".//failure")) >= 5
    assert subprocess.run(["pgrep", "-xf", "sleep 86399"], check=False).returncode == 1

    def replay(line):
        return subprocess.Popen(
            line.split(" -- ")[0].split() + ["timeout", "3", "planted", "bugs"], stderr=subprocess.DEVNULL
        )

    for how, _, _, line in findings:
        status = 124 if how == "hung" else -signal.Signals[how.split()[-1]]
        assert [run.wait() for run in [replay(line) for _ in range(10)]] == [status] * 10, line


@case("planted")
def the_sound_twin_survives_everything():
    result = kit.cepctl("faults", "--json", "--", "planted", timeout=120)
    runs = kit.objects(result.stdout)
    assert result.returncode == 0 and {(run["result"], run["fired"]) for run in runs} == {
        ("survived", True)
    }, result
    actions = {re.split("[=:]", run["fault"])[0] for run in runs}
    assert len(actions) == 9 and {0, 1} <= {run["status"] for run in runs}
    for command, words in ("false", "fails with no fault"), ("true", "nothing can fail"):
        assert words in kit.cepctl("faults", command).stderr
    hidden = f"rping -s & {LISTENING}; kill -ABRT $!; wait; true"
    assert "with SIGABRT in rping (pid " in kit.cepctl("faults", "--", "sh", "-c", hidden).stderr


@case()
def a_sweep_names_every_process_that_crashed_by_the_events_that_it_saw():
    script = f"cmtime & {LISTENING}; cmtime -s 127.0.0.1 -c 1; kill $!; true"
    runs = sweep(script, "--timeout", "2s")
    events = {fault: [it["events"] for it in run["processes"]] for fault, run in runs.items()}
    assert events["reject=28:rep@1"] == [["CONNECT_REQUEST", "REJECTED (28)"]], events
    assert ["ADDR_RESOLVED", "ROUTE_RESOLVED", "ESTABLISHED", "DEVICE_REMOVAL"] in events[
        "remove-device:established@2"
    ], events


@case()
def an_interrupted_sweep_leaves_no_process():
    sweep = subprocess.Popen(["cepctl", "faults", "--", "sh", "-c", "touch began; sleep 86398; true"])
    while not Path("began").exists():
        time.sleep(0.02)
    sweep.send_signal(signal.SIGINT)
    assert (
        sweep.wait(20) == 1 and subprocess.run(["pgrep", "-xf", "sleep 86398"], check=False).returncode == 1
    )


kit.main(CASES)
