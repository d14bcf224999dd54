"""The software device touches, loses and strands nothing: safety.py CEPCTL [CASE...], as root."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import kit
import native
from native import build, holds, passes, run, soft


def work_never_reaches_what_is_mapped_after_a_region():
    program = build("unmapping.c")
    for case in native.names_in("unmapping.c"):
        # A rule that never fires turns the direct path off.
        for options in [], ["--fault", "drop:req"]:
            result = soft(f"{program} {case}", *options)
            passes(result)
            assert ("has unmapped or freed" in result.stderr) != case.startswith("kept"), (
                case,
                result.stderr,
            )


def other_allocators_give_memory_back_too():
    program = build("unmapping.c")
    for library in "libtcmalloc_minimal.so.4", "libjemalloc.so.2":
        for case in "by_munmap", "by_advice", "by_mapping_a_file_over_it":
            for preload in f"{library}:$LD_PRELOAD", f"$LD_PRELOAD:{library}":
                result = soft(f"LD_PRELOAD={preload} {program} {case}")
                passes(result)
                assert "cannot be preloaded" not in result.stderr


def results_are_right():
    program = build("device.c")
    for case, *options in (
        ["last_byte_last"],
        ["last_byte_last", "--fault", "drop:req"],
        ["no_success_for_a_lost_receive"],
        ["short_receive_on_a_shared_queue"],
        ["after_setuid"],
        ["completions_outlive_the_device", "--fault", "remove-device:data@3"],
        ["wait_for_an_event_of_a_removed_device"],
        ["late_copy_of_a_read", "--fault", "delay=300ms:data@1"],
        ["bad_pointers"],
        ["rubbish_in_a_shared_queue"],
        ["descriptors_come_and_go"],
    ):
        passes(soft(f"{program} {case}", *options))


def _under(limit, script):
    command = ["prlimit", limit, *run("--", "sh", "-c", script)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def limits_are_roomy_and_named():
    program = build("device.c")
    passes(_under("--nofile=1024", f"{program} hundred_processes"))
    passes(_under("--fsize=1000000000", f"{program} one_write"))
    assert "`ulimit -Hn` is 200" in _under("--nofile=200", f"{program} opens_until_refused").stderr
    assert "`ulimit -f`" in _under("--fsize=1500000", f"{program} one_write").stderr
    assert "events are lost" in _under("--nofile=1024", f"{program} events_are_never_read").stderr


def a_recording_that_fails_leaves_the_command_its_device():
    script = f"for n in $(seq 40); do {build('device.c')} one_write || exit; done; echo finished"
    small = 'mkdir small && mount -t tmpfs -o size=4k none small && exec "$@"'
    command = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        small,
        "-",
        *run("--pcap", "small/a.pcap", "--", "sh", "-c", script),
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout) == (1, "finished\n") and "No space left" in result.stderr, (
        result
    )


def a_log_that_cannot_be_written_ends_nothing():
    script = f"{build('device.c')} one_write; ./device one_write"
    reader, writer = os.pipe()
    os.close(reader)
    for log in os.open("/dev/full", os.O_WRONLY), writer:
        command = run("-v", "--fault", "fail:access@1", "--", "sh", "-c", script)
        subprocess.run(command, stderr=log, stdout=subprocess.DEVNULL, check=True)


def the_command_inherits_the_mask_and_what_is_ignored():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, signal.SIGUSR1])
    command = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    ignoring = ["env", "--ignore-signal=HUP,CHLD"]
    assert subprocess.check_output([*ignoring, *run("--", *command)], timeout=20) == subprocess.check_output(
        [*ignoring, *command]
    )


COUNT_SIGNALS = """import signal, sys
print(flush=True)
count = 0
while signal.sigtimedwait([signal.SIGINT], 0.3 if count else 10):
    count += 1
sys.exit(count)"""


def a_signal_comes_once():
    os.mkdir("tmp")
    os.environ["TMPDIR"] = os.path.abspath("tmp")
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])

    def count(way):
        send, pause = way
        command = run("--", sys.executable, "-c", COUNT_SIGNALS)
        with subprocess.Popen(
            command, start_new_session=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ) as process:
            process.stdout.readline() if pause is None else time.sleep(pause)
            send(process.pid, signal.SIGINT)
            return process.wait()

    pauses = [None, None, *(tenths / 10000 for tenths in range(0, 150, 10))]
    counts = native.at_once(count, [(send, pause) for send in (os.kill, os.killpg) for pause in pauses])
    assert set(counts) == {1}, counts
    assert not os.listdir("tmp")


def it_runs_as_the_first_process_of_a_namespace():
    subprocess.run(
        ["unshare", "--pid", "--fork", "--mount-proc", *run(build("device.c"), "one_write")], check=True
    )


def _await(is_done):
    for _ in range(400):
        if is_done():
            return
        time.sleep(0.05)
    raise AssertionError("it did not happen in 20 s")


def a_killed_run_leaves_no_folder_and_nobody_spinning():
    os.mkdir("tmp")
    os.environ["TMPDIR"] = os.path.abspath("tmp")
    assert soft(f"exec {build('device.c')} server_dies").stdout == "told\n"
    ping = "ibv_rc_pingpong -g 0 -n 999999999"
    both = f"{ping} & until ss -ltn | grep -q 18515; do :; done; {ping} 127.0.0.1 & echo $CEPCTL_SOCKET; wait; touch ended"
    for options in [], ["--fault", "delay=20ms:data"]:
        with subprocess.Popen(
            run(*options, "--", "sh", "-c", both), stdout=subprocess.PIPE, text=True
        ) as process:
            socket = process.stdout.readline().strip()
            _await(lambda socket=socket: kit.cepctl("status", "--socket", socket).stdout.count("rts") == 2)
            process.kill()
            _await(lambda: Path("ended").exists() and not os.listdir("tmp"))
        os.remove("ended")


def the_direct_path_is_taken_only_where_it_is_allowed():
    holds("direct.c", "needs_no_server")
    passes(soft("exec ./direct passes_over_a_process_that_is_not_dumpable"))
    result = soft("./direct leaves_a_forbidden_call_to_the_server", "-v")
    passes(result)
    assert "may not call process_vm_writev" in result.stderr, result.stderr


def the_direct_path_bears_stopped_and_killed_processes():
    holds("direct.c", "no_byte_lands_late")
    passes(soft("./direct senders_are_stopped_and_killed"))


def both_paths_give_the_same_results():
    program = build("direct.c")
    digests = set()
    for seed in range(1, 13):
        direct, by_packets = (
            passes(soft(f"{program} random_work {seed}", *it)) for it in ([], ["--fault", "drop:req"])
        )
        assert direct == by_packets, seed
        digests.add(direct)
    assert len(digests) == 12


native.main()
