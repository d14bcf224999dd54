"""Traffic between two `serve --soft`, on a link that loses nothing: wire.py CEPCTL [CASE...], as root."""

import contextlib
import os
import subprocess

import kit
import native
from native import passes


@contextlib.contextmanager
def _serving(host, *options):
    command = [os.environ["CEPCTL"], "serve", host, "--soft", "--socket", host, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert "serving" in server.stdout.readline()
            yield
        finally:
            server.terminate()
            server.communicate()


def _between(command, *options):
    """Runs both ends of a stock program."""
    kit.ip("link set lo mtu 1500")
    run = ["--", "timeout", "60", *command.split()]
    with _serving("127.0.0.1"), _serving("127.0.0.2", *options):
        server = subprocess.Popen(
            [os.environ["CEPCTL"], "run", "--socket", "127.0.0.1", *run], stdout=subprocess.DEVNULL
        )
        while b":18515" not in subprocess.check_output(["ss", "-ltn"]):
            assert server.poll() is None
        passes(kit.cepctl("run", "--socket", "127.0.0.2", *run, "127.0.0.1", timeout=70))
        assert not server.wait(), "the server did not get all of it"


def reads_on_many_qps():
    _between("ib_read_bw -x 0 -F -q 2048 -n 5 -t 5")


def writes_on_many_qps_in_both_directions():
    _between("ib_write_bw -x 0 -F -b -q 512 -n 5 -t 5")


def unreliable_send_on_a_slow_link():
    """The link's queue has room for all of it, so nothing may be lost before it."""
    subprocess.run("tc qdisc add dev lo root tbf rate 100mbit burst 64k limit 64m".split(), check=True)
    _between("ib_send_bw -x 0 -F -c UC -s 2097152 -n 5")


def the_recording_has_the_real_ports_and_hop_limit():
    """The ping-pong asks for a hop limit of 1."""

    def fields(file):
        shown = ["-e", "ip.ttl", "-e", "udp.srcport", "-e", "udp.dstport"]
        command = ["tshark", "-r", file, "-Y", "ip.src == 127.0.0.2", "-T", "fields", *shown]
        return set(subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).splitlines())

    capture = ["tcpdump", "-Z", "root", "--immediate-mode", "-c", "4", "-i", "lo", "-w", "real.pcap", "udp"]
    with subprocess.Popen(["timeout", "60", *capture], stderr=subprocess.PIPE) as tcpdump:
        tcpdump.stderr.readline()
        _between("ibv_rc_pingpong -g 0 -n 5 -s 100", "--pcap", "own.pcap")
    assert fields("own.pcap") == fields("real.pcap") == {"1\t4791\t4791"}


def the_port_follows_its_link():
    native.add_interface()
    watch = "timeout 20 stdbuf -oL ibv_asyncwatch >events & until grep -qs FD events; do :; done"
    change = "ip link set eth1 {}; until grep -q PORT_{} events; do kill -0 $!; done; rdma link"
    script = f"{watch}; {change.format('down', 'ERR')}; {change.format('up', 'ACTIVE')}; kill $!"
    with _serving("192.0.2.1"):
        said = passes(kit.cepctl("run", "--socket", "192.0.2.1", "--", "bash", "-ec", script))
    assert [line.split()[3] for line in said.splitlines()] == ["DOWN", "ACTIVE"], said


native.main()
