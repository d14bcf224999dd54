"""The pytest plugin of the installed package, with the `cepctl` that the variable CEPCTL names."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from rdma_cep.cluster import Cluster, ClusterError

HERE = Path(__file__).resolve().parent


def run_pytest(folder, code, python=sys.executable):
    (folder / "test_it.py").write_text(code)
    command = [python, "-m", "pytest", "-q", "--strict-markers", "-W", "error"]
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=120, check=False
    ).stdout


def test_the_manuals_test_of_failover_passes_and_needs_its_fault(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (HERE / "../../docs/faults.md").read_text(), re.S)
    assert len(code.splitlines()) < 25
    assert "1 passed" in run_pytest(tmp_path, code)
    assert "1 failed" in run_pytest(tmp_path, code.replace("port-down:now", "duplicate:cm"))


def test_only_a_test_that_uses_the_fixture_needs_cepctl(tmp_path, monkeypatch):
    monkeypatch.delenv("CEPCTL", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    output = run_pytest(tmp_path, "def test_plain(): pass\ndef test_cluster(rdma_cluster): pass\n")
    assert "1 passed, 1 error" in output and "install cepctl, or set CEPCTL" in output, output


def environment_with_wheel(folder, cepctl):
    """Gives the Python of a new environment that has our packages, and a wheel whose program runs `cepctl`."""
    files = {
        "cepctl-0.data/scripts/cepctl": f'#!/bin/sh\nexec "{cepctl}" "$@"\n',
        "cepctl-0.dist-info/METADATA": "Metadata-Version: 2.1\nName: cepctl\nVersion: 0\n",
        "cepctl-0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n",
        "cepctl-0.dist-info/RECORD": "",
    }
    wheel, python = folder / "cepctl-0-py3-none-any.whl", folder / "env/bin/python"
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, text in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100755 << 16
            archive.writestr(entry, text)
    venv.create(folder / "env", symlinks=True)
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([python, "-m", "pip", "install", "-q", "--no-index", wheel], check=True, timeout=120)
    return python


def test_the_wheels_cepctl_is_found_without_activation_after_the_variable_and_before_path(
    tmp_path, monkeypatch
):
    python = environment_with_wheel(tmp_path, os.path.abspath(os.environ["CEPCTL"]))
    (tmp_path / "cepctl").symlink_to("/bin/false")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    code = "def test_cluster(rdma_cluster): assert rdma_cluster.hosts[1].run('true').returncode == 0\n"

    monkeypatch.delenv("CEPCTL")
    output = run_pytest(tmp_path, code, python)
    assert "1 passed" in output, output

    monkeypatch.setenv("CEPCTL", "cepctl")
    assert "the cluster did not start" in run_pytest(tmp_path, code, python)


@pytest.mark.rdma_cluster(hosts=3, options=["--time-scale", "0.01"])
def test_a_fault_has_its_place_and_ends_with_its_block_even_by_an_exception(rdma_cluster):
    one, two, three = rdma_cluster.hosts
    two.start("rping", "-s", "-P", "-a", two.address(), "-p", "7000")
    two.wait_listening(7000)

    def reaches(host):
        return host.run("rping", "-c", "-a", two.address(), "-p", "7000", "-C", "1").returncode == 0

    with pytest.raises(KeyError), rdma_cluster.fault("drop:cm/1-2"):
        assert not reaches(one) and reaches(three)
        raise KeyError
    assert reaches(one)
    for host, port in (one, None), (two, 7001):
        with pytest.raises(TimeoutError, match="nothing listens on host"):
            host.wait_listening(port, timeout=0.05)


def test_mistakes_of_the_test_are_named(rdma_cluster):
    with pytest.raises(ClusterError, match="use drop, duplicate"):
        rdma_cluster.inject("lose:req")
    with pytest.raises(ClusterError, match="raise --hosts"):
        rdma_cluster.inject("drop:req/3")
    with pytest.raises(ClusterError, match="did not start.*--hosts"):
        Cluster(hosts=0)
    with pytest.raises(ValueError, match="no device 1"):
        rdma_cluster.hosts[0].address(1)
    with pytest.raises(TypeError, match="list of words"):
        Cluster(options="--strict")
    rdma_cluster.hosts[0].start("no-such-program", text=True)
    with pytest.raises(ClusterError, match="no-such-program has ended with status 127"):
        rdma_cluster.hosts[0].wait_listening()
    missing = rdma_cluster.hosts[1].run("no-such-program")
    assert missing.returncode == 127 and "no such program" in missing.stderr


def test_no_program_outlives_its_time_or_its_cluster():
    with Cluster() as cluster:
        host = cluster.hosts[1]
        with pytest.raises(subprocess.TimeoutExpired):
            host.run("sh", "-c", "sleep 86397 & wait", timeout=0.5)
        program = host.start("sleep", "86397")
    assert program.returncode < 0
    assert subprocess.run(["pgrep", "-xf", "sleep 86397"], check=False).returncode == 1
    with pytest.raises(ClusterError, match="closed"):
        host.run("true")


def test_a_fault_that_never_fired_is_a_warning_also_once_it_is_cleared():
    warning = pytest.warns(RuntimeWarning, match="fail:create_srq never fired")
    with warning, Cluster() as cluster, cluster.fault("fail:create_srq"):
        pass


def test_a_crash_is_an_error_unless_the_test_has_seen_it():
    crash = ["sh", "-c", "ulimit -c 0; kill -SEGV $$"]
    with Cluster() as cluster:
        assert cluster.hosts[1].run(*crash).returncode == -11
    with pytest.raises(ClusterError, match="sh on host 2 has crashed with SIGSEGV"), Cluster() as cluster:
        os.waitid(os.P_PID, cluster.hosts[1].start(*crash).pid, os.WEXITED | os.WNOWAIT)


def test_a_strict_cluster_fails_with_its_finding(tmp_path):
    subprocess.run(["cc", HERE / "swept.c", "-o", tmp_path / "swept", "-lrdmacm", "-libverbs"], check=True)
    with pytest.raises(ClusterError, match="buffer_in_use"), Cluster(options=["--strict"]) as cluster:
        cluster.hosts[0].run(tmp_path / "swept", "shared_buffer")
