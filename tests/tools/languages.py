"""Runs a few lines of C or Python, which must end well and say nothing."""

import subprocess
import sys
import textwrap
from pathlib import Path


def assert_quiet(command: list[str], *descriptors: int) -> None:
    result = subprocess.run(
        command, capture_output=True, text=True, timeout=30, pass_fds=descriptors, check=False
    )
    assert not result.returncode and not result.stderr, (
        f"status {result.returncode}: {' '.join(result.stderr.split())[:120]}"
    )


def compile_c(source: Path, flags: str = "-Wall -Wextra -Werror") -> str:
    link = "$(pkg-config --cflags --libs rdma-cep)"
    subprocess.run(
        f"cc {flags} -I'{Path(__file__).parent}' '{source}' {link} -o case", shell=True, check=True
    )
    return "./case"


def run_c(body: str, *descriptors: int) -> None:
    """`body` is that of `main`, after board.h."""
    includes = "".join(f"#include <{name}.h>\n" for name in ("board", "string", "sys/wait", "unistd"))
    Path("case.c").write_text(f"{includes}int main(void) {{{body}}}\n", encoding="utf-8")
    assert_quiet([compile_c(Path("case.c"), "-Wall -Wextra -Werror -Wno-unused-function")], *descriptors)


def run_python(script: str) -> None:
    assert_quiet(
        [sys.executable, "-c", "import os, sys, threading, time, rdma_cep\n" + textwrap.dedent(script)]
    )
