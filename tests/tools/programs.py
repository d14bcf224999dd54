"""What programs do under `cepctl run`: programs.py CEPCTL [CASE...], as root."""

import contextlib
import ctypes
import operator
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import kit
from served import serve, served
from ucma import Channel, Id, attempt, sockaddr


def root_loads_no_other_users_library():
    """Under `sudo -E` the home is a user's, who can swap any folder in it: root must preload nothing from there."""
    serve()
    os.chmod(".", 0o755)
    os.makedirs("home/.cache")
    os.chown("home", 65534, 65534)
    os.environ["HOME"] = os.path.abspath("home")
    os.environ.pop("XDG_CACHE_HOME", None)
    preloaded = kit.cepctl("run", "--", "printenv", "LD_PRELOAD").stdout
    assert preloaded and os.environ["HOME"] not in preloaded, f"root preloads {preloaded.strip()}"


@served
def a_call_after_fork_and_setuid():
    """The manual says that a channel works after both."""
    channel = Channel()
    if os.fork() == 0:
        os.setuid(65534)
        channel.create()
        os._exit(0)
    assert os.wait()[1] == 0, "the child's call failed"


@served
def closing_frees_the_port_at_once():
    """As soon as `close` returns, another channel can bind the port."""
    other = Channel()
    for port in range(10000, 11000):
        channel = Channel()
        channel.create().bind(sockaddr("127.0.0.1", port))
        heir = other.create()
        channel.close()
        heir.bind(sockaddr("127.0.0.1", port))
        heir.destroy()


@served
def every_waiting_event_can_be_drained():
    """An edge-triggered loop reads until EAGAIN, and must have had them all by then."""
    for _ in range(20):
        channel, taken = Channel(os.O_NONBLOCK), 0
        for _ in range(400):
            channel.create().resolve(sockaddr("127.0.0.1", 1))
        time.sleep(0.1)
        with contextlib.suppress(BlockingIOError):
            while channel.event():
                taken += 1
        assert taken == 400, f"EAGAIN after {taken} of 400 events"
        os.close(channel.fd)


@served
def two_servers_in_one_program():
    """A channel stays with the server that it was opened on, and no call hangs."""
    first = Channel()
    first.create()
    serve("127.0.0.2", "second.sock")
    Channel().create()
    first.create()


@served
def a_burst_of_threads_uses_up_nothing():
    """After 300 threads were in a call at once, the user can still open channels, and `status` answers."""
    channel, server = Channel(), int(os.environ["SERVER_PID"])

    def call():
        with contextlib.suppress(OSError):
            channel.create().destroy()

    threads = [threading.Thread(target=call) for _ in range(300)]
    os.kill(server, signal.SIGSTOP)
    for thread in threads:
        thread.start()
    time.sleep(1)
    os.kill(server, signal.SIGCONT)
    for thread in threads:
        thread.join()
    os.close(channel.fd)
    time.sleep(1)
    assert [Channel() for _ in range(8)] and kit.cepctl("status").returncode == 0, "status is refused"


def server_in_a_container():
    """A server in its own PID namespace sees its clients' PID as 0, and still serves them."""
    serve(before=("unshare", "--pid", "--fork", "--kill-child"))
    result = kit.cepctl("status")
    assert result.returncode == 0, result.stderr.strip()


def the_shim_stays_readable_when_a_launcher_drops_root():
    serve()
    os.umask(0o077)
    os.environ["HOME"] = os.path.abspath(".")
    drop = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    result = kit.cepctl("run", "--", *drop, "grep", "-c", "shim-", "/proc/self/maps")
    assert result.returncode == 0 and not result.stderr, result.stderr


@served
def calls_from_a_signal_handler_and_a_fork_at_exit():
    source = Path(__file__).with_name("awkward_calls.c")
    subprocess.run(["cc", "-O2", "-Wall", "-Wextra", "-Werror", source, "-o", "calls"], check=True)
    assert subprocess.check_output(["./calls"]) == b"the child made a call\n"


@served
def a_call_after_chroot_with_no_descriptor_free():
    channel = Channel()
    os.chroot(".")
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
    channel.create(uid=5).write_event(1)
    assert channel.event().uid == 5


@served
def a_channel_is_kept_over_exec():
    if kept := os.environ.get("KEPT"):
        channel = Channel.__new__(Channel)
        channel.fd, number = map(int, kept.split())
        assert channel.event().uid == 5 and Id(channel, number).destroy() == 1
        return
    channel = Channel()
    id = channel.create(uid=5)
    id.write_event(1)
    os.set_inheritable(channel.fd, True)
    os.environ["KEPT"] = f"{channel.fd} {id.number}"
    os.execv(sys.executable, [sys.executable, "-B", sys.argv[0]])


@served
def a_waiter_leaves_a_reused_descriptor_alone():
    channel, other, results = Channel(), Channel.__new__(Channel), []
    other.fd, (ours, theirs) = os.dup(channel.fd), socket.socketpair()
    waiter = threading.Thread(target=lambda: results.append(attempt(channel.event)))
    waiter.start()
    time.sleep(0.3)
    os.dup2(ours.fileno(), channel.fd)
    theirs.send(b"the program's own data")
    other.create().write_event(1)
    waiter.join()
    assert results == ["EBADF"] and ours.recv(99) == b"the program's own data"
    assert other.event().kind == "user"


@served
def closing_a_channel_leaks_nothing():
    def usage():
        Channel().create().channel.close()
        time.sleep(0.2)
        folders = [Path("/proc", pid) for pid in ("self", os.environ["SERVER_PID"])]
        maps = [(folder / "maps").read_text().count("memfd:") for folder in folders]
        return maps + [len(list((folder / "fd").iterdir())) for folder in folders]

    before = usage()
    for _ in range(500):
        Channel().create().channel.close()
    # The server notices a close in its own time.
    is_back = (all(map(operator.le, usage(), before)) for _ in range(100))
    assert any(is_back), (before, usage())


@served
def a_client_in_another_network_namespace_has_no_address_of_ours():
    host = Channel().create()
    host.bind(sockaddr("0.0.0.0", 7001))
    assert ctypes.CDLL(None).unshare(0x40000000) == 0  # CLONE_NEWNET
    channel = Channel()
    assert attempt(channel.create().resolve, sockaddr("127.0.0.1", 1)) == "ENETUNREACH"
    channel.create().bind(sockaddr("0.0.0.0", 7001))


kit.main([
    root_loads_no_other_users_library, a_call_after_fork_and_setuid, closing_frees_the_port_at_once,
    every_waiting_event_can_be_drained, two_servers_in_one_program, a_burst_of_threads_uses_up_nothing,
    server_in_a_container, the_shim_stays_readable_when_a_launcher_drops_root,
    calls_from_a_signal_handler_and_a_fork_at_exit, a_call_after_chroot_with_no_descriptor_free,
    a_channel_is_kept_over_exec, a_waiter_leaves_a_reused_descriptor_alone, closing_a_channel_leaks_nothing,
    a_client_in_another_network_namespace_has_no_address_of_ours,
])  # fmt: skip
