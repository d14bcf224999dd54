"""Several hosts, and faults in one place: cluster.py CEPCTL [CASE...], as root."""

import os
import shutil

import kit
import native
from native import build, passes, soft

# Starts a server on each of the hosts 2 and 3, on the same port. `reach FROM TO` succeeds if one host can use another's.
SERVERS = """for host in 2 3; do cepctl on $host -- timeout 60 rping -s -P -a 127.1.0.$host >/dev/null 2>&1 & done
until [ $(cepctl status | grep -c listening) = 2 ]; do :; done
reach() { cepctl on $1 -- timeout 20 rping -c -a 127.1.0.$2 -C 3 -V >/dev/null 2>&1; }
"""


def each_host_sees_only_its_own():
    native.add_interface()
    said = passes(soft("cepctl on 2 -- ibv_devinfo -v", "--hosts", "3", "--devices", "2"))
    assert (
        said.count("hca_id") == 2 and "127.1.0.2" in said and "127.1.1.2" in said and "127.1.0.3" not in said
    ), said
    first = passes(soft("ibv_devinfo -v -d rxe0", "--hosts", "2"))
    assert all(address in first for address in ("127.0.0.1", "192.0.2.1", "127.1.0.1")), first
    listed = passes(soft("cepctl on 2 -- fi_info -p verbs -t FI_EP_MSG -v | grep src_addr", "--hosts", "3"))
    assert "127.1.0.2" in listed and "192.0.2.1" not in listed and "127.1.0.3" not in listed, listed
    assert soft("cepctl on 2 -- timeout 20 rping -s -a 127.1.0.3", "--hosts", "3").returncode not in (0, 124)
    assert "raise --hosts" in soft("cepctl on 4 -- true", "--hosts", "3").stderr


def a_partition_heals_and_one_recording_has_all():
    steps = "reach 1 2; cepctl inject drop:cm/1-2; if reach 1 2; then exit 9; fi; reach 1 3; reach 3 2; cepctl inject --clear; reach 1 2"
    options = ["--hosts", "3", "--time-scale", "0.01", "--pcap", "a.pcap"]
    said = passes(soft(f"{SERVERS}{steps}; cepctl status --json; kill $(jobs -p)", *options))
    assert [row["host"] for row in kit.objects(said) if row["state"] == "listening"] == [2, 3]
    outcomes = [row["outcome"] for row in kit.explained("a.pcap")]
    assert len(outcomes) == 5 and outcomes.count("disconnected") == 4, outcomes


def a_port_goes_down_and_returns():
    watch = "for host in 1 2; do cepctl on $host -- timeout 20 stdbuf -oL ibv_asyncwatch >events.$host & until grep -qs FD events.$host; do :; done; done"
    state = "cepctl on 2 -- cat /sys/class/infiniband/rxe0/ports/1/state"
    held = f"cepctl inject port-down:now/2; {state}; cepctl inject --clear port-down:now/2; {state}"
    timed = "cepctl inject port-down=100ms:now/2.rxe0; until [ $(grep -c PORT_ACTIVE events.2) = 2 ]; do kill -0 $!; done"
    said = passes(
        soft(f"{watch}; {held}; {timed}; kill $(jobs -p); grep -ho 'PORT_[A-Z]*' events.*", "--hosts", "2")
    )
    assert said.splitlines() == ["1: DOWN", "4: ACTIVE", *["PORT_ERR", "PORT_ACTIVE"] * 2], said


def a_call_fails_in_its_place():
    program = build("device.c")
    for call in "open_device", "alloc_pd", "reg_mr", "create_cq", "create_qp", "modify_qp":
        script = f"{program} one_write; ! cepctl on 2 -- {program} one_write"
        assert f"ibv_{call}" in passes(soft(script, "--hosts", "2", "--fault", f"fail:{call}/2"))


def a_wrong_rule_is_named_and_a_stranger_may_inject_none():
    shutil.copy(os.environ["CEPCTL"], ".")
    os.chmod(".", 0o755)
    for command, words in {
        "setpriv --reuid 65534 ./cepctl inject drop:data": "only root and the server's own user",
        "cepctl inject drop:data/3": "raise --hosts",
        "cepctl inject drop:data/2.rxe1": "raise --devices",
        "cepctl inject port-down:now/1-2": "acts in one place",
        "cepctl inject --clear drop:data": "is not in force",
    }.items():
        result = soft(command, "--hosts", "2")
        assert result.returncode and words in result.stderr, result


def many_hosts_connect_each_to_each():
    script = f"for host in $(seq 16); do cepctl on $host -- {build('mesh.c')} $host 16 & done; for job in $(jobs -p); do wait $job; done"
    assert passes(soft(script, "--hosts", "16", "--require-traffic")).split() == ["15"] * 16


native.main()
