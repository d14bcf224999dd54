"""Other people's software finds the device, and gets an adapter's answers: ecosystem.py CEPCTL [CASE...], as root."""

import os
import sys

import kit
import native
from native import LISTENING, add_interface, build, passes, soft

PORT = "/sys/class/infiniband/rxe0/ports/1"
OVER_UCX = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=rc_verbs,ud_verbs,self"
OVER_LIBFABRIC = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include 'verbs;ofi_rxm'"
os.environ.update(
    OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1", UCX_UD_VERBS_ETH_DGID_CHECK="n"
)


def the_device_is_found_from_c_python_and_a_shell():
    program = build("device.c")
    passes(soft(f"{program} node_is_accessible; {program} found_by_every_function"))
    said = passes(
        soft(
            f"echo /sys/class/infiniband* /dev/infini*/*; cd {PORT}; cat state link_layer rate gid_attrs/ndevs/0"
        )
    )
    assert said.splitlines() == [
        "/sys/class/infiniband /sys/class/infiniband_verbs /dev/infiniband/rdma_cm /dev/infiniband/uverbs0",
        *("4: ACTIVE", "Ethernet", "2.5 Gb/sec (1X SDR)", "lo"),
    ], said
    script = "from pathlib import Path; print(*Path('/sys/class').glob('infiniband/*/node_type'), Path('/dev/infiniband/uverbs0').is_char_device())"
    assert passes(soft(f'{sys.executable} -c "{script}"')) == "/sys/class/infiniband/rxe0/node_type True\n"
    assert "Active" in passes(soft("ibstat")) and "ACTIVE" in passes(soft("ibstatus"))
    assert "rxe0/1 state ACTIVE" in passes(soft("rdma link"))


def counters_and_resources_are_live():
    counters = f"cat {PORT}/hw_counters/rdma_sends {PORT}/cm_tx_msgs/req"
    ping = f"rping -s -C 3 & {LISTENING}; rping -c -a 127.0.0.1 -C 3; wait"
    assert passes(soft(f"{counters}; {ping}; {counters}")).split() == ["0", "0", "12", "1"]
    busy = "until [ $(cepctl status --json | grep -c 'messages.:[1-9][0-9][0-9]') = 2 ]; do :; done"
    show = "cepctl status --json >status; rdma -j resource >all; rdma -j resource show qp >qps; rdma -j resource show cm_id >ids"
    passes(soft(f"rping -s & {LISTENING}; rping -c -a 127.0.0.1 & {busy}; {show}; kill $(jobs -p)"))
    status, (summary,), qps, ids = (_read("status"), *(_read(name)[0] for name in ("all", "qps", "ids")))
    ours = {row["qpn"]: row for row in status if "qpn" in row}
    assert (summary["qp"], summary["cm_id"], summary["ctx"]) == (2, 3, 2), summary
    assert {(qp["lqpn"], qp["pid"], qp["state"]) for qp in qps} == {
        (qpn, row["pid"], "RTS") for qpn, row in ours.items()
    }
    assert sorted(row["state"] for row in ids) == ["CONNECT", "CONNECT", "LISTEN"], ids
    assert all(row["bytes"] >= 16 * row["messages"] for row in ours.values()), ours


def _read(name):
    with open(name, encoding="utf-8") as file:
        return kit.objects(file.read())


def the_device_lives_beside_other_libraries():
    passes(soft(f"{build('device.c')} watched_by_userfaultfd; ./device large_cq"))
    result = soft("valgrind -q ./device one_write")
    passes(result)
    assert "shim" not in result.stderr, result.stderr
    for flag in "-DBARE_MMAP", "-fsanitize=address", "-fsanitize=undefined":
        passes(soft(f"ASAN_OPTIONS=$ASAN_OPTIONS:detect_leaks=0 {build('device.c', flag)} one_write"))


def the_answers_are_an_adapters():
    program = build("answers.c")
    for case in native.names_in("answers.c"):
        passes(soft(f"{program} {case}"))


def a_run_that_moved_no_data_says_so():
    assert soft(build("device.c") + " one_write", "--require-traffic").stderr == ""
    for options, status in ([], 0), (["--require-traffic"], 1):
        result = soft("env -i ./device one_write || true", *options)
        assert result.returncode == status and "cleared its environment" in result.stderr, result
        result = soft("./device one_write || true", "--fault", "fail:alloc_pd", *options)
        assert result.returncode == status and ("no QP" in result.stderr) == bool(options), result


def the_device_follows_the_hosts_addresses():
    add_interface()
    watch = "timeout 20 stdbuf -oL ibv_asyncwatch >events & until grep -qs 'event FD' events; do :; done"
    change = "ip address {} 192.0.2.7/24 dev eth0; until [ $(grep -c GID_CHANGE events) = {} ]; do kill -0 $!; done; ibv_devinfo -v | grep -c 192.0.2.7 || true"
    assert passes(
        soft(f"{watch}; {change.format('add', 1)}; {change.format('del', 2)}; kill $!")
    ).split() == ["1", "0"]


def ucx():
    add_interface()
    test = "UCX_TLS=rc_verbs,ud_verbs timeout 60 ucx_perftest -t tag_bw -s 65536 -n 200 -w 10"
    script = f"{test} >/dev/null & until ss -ltn | grep -q 13337; do :; done; {test} 192.0.2.1; wait $!"
    for options in [], ["--strict"]:
        assert "Final" in passes(soft(script, "--require-traffic", *options))


def _ranks(mca, *options, before=""):
    add_interface()
    launch = (
        "timeout 100 mpirun --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca btl self -n 4"
    )
    script = f"{launch} {mca} {before} {build('ranks.c', compiler='mpicc')}"
    for strictness in [], ["--strict"]:
        said = passes(soft(script, "--require-traffic", *options, *strictness))
    return [
        row
        for row in kit.objects("\n".join(line for line in said.splitlines() if line.startswith("{")))
        if "qpn" in row
    ]


def open_mpi_over_libfabric():
    assert any(qp["bytes"] > 1 << 20 for qp in _ranks(OVER_LIBFABRIC))


def open_mpi_over_ucx():
    assert any(qp["bytes"] > 1 << 20 for qp in _ranks(OVER_UCX))


def open_mpi_over_ucx_on_four_hosts():
    on_own_host = "sh -c 'exec cepctl on $((OMPI_COMM_WORLD_RANK + 1)) -- $0'"
    qps = _ranks(OVER_UCX, "--hosts", "4", before=on_own_host)
    assert {qp["host"] for qp in qps if qp["bytes"] > 1 << 20} == {1, 2, 3, 4}


native.main()
