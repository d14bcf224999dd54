"""Builds the C cases, and runs commands on the software device."""

import inspect
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kit

HERE = Path(__file__).resolve().parent
LISTENING = "until cepctl status | grep -q listening; do :; done"


def build(source, *flags, compiler="cc"):
    program = "./" + Path(source).stem
    strict = ["-Wall", "-Wextra", "-Werror", "-O1", "-g", "-fno-builtin"]
    libraries = ["-libverbs", "-lrdmacm", "-pthread"]
    subprocess.run([compiler, *strict, *flags, "-o", program, HERE / source, *libraries], check=True)
    return program


def names_in(source):
    """The cases that a C program has."""
    return re.findall(r"^  CASE\((\w+)\);", (HERE / source).read_text(), re.MULTILINE)


def run(*arguments):
    """The command line of `run --soft`. Under it, `cepctl` is the one under test."""
    os.environ["PATH"] = os.path.dirname(os.environ["CEPCTL"]) + ":" + os.environ["PATH"]
    return [os.environ["CEPCTL"], "run", "--soft", *arguments]


def soft(script, *options, timeout=120):
    """Runs a line of shell under `run --soft`."""
    return kit.cepctl(*run(*options, "--", "bash", "-ec", script)[1:], timeout=timeout)


def passes(result):
    """Gives the output of a command that must have succeeded."""
    assert not result.returncode, (
        f"status {result.returncode}: {result.args[-1]}\n{result.stdout}{result.stderr}"
    )
    return result.stdout


def holds(source, case, *options):
    return passes(soft(f"exec {build(source)} {case}", *options))


def at_once(work, items):
    """Does `work` for several items at a time, since most of it is waiting."""
    assert items
    with ThreadPoolExecutor(6) as pool:
        return list(pool.map(work, items))


def add_interface():
    """Gives the namespace 192.0.2.1, for programs that pass over loopback."""
    kit.ip(
        "link add eth0 up type veth peer name eth1", "link set eth1 up", "address add 192.0.2.1/24 dev eth0"
    )


def main():
    """Runs the script's functions as cases: those that take nothing, and have no leading underscore."""
    functions = [it for it in vars(sys.modules["__main__"]).values() if inspect.isfunction(it)]
    own = [it for it in functions if it.__module__ == "__main__" and not it.__name__.startswith("_")]
    kit.main([it for it in own if not inspect.signature(it).parameters])
