//! The software device and its faults, against Soft-RoCE and the kernel's CM.

use rdma_cep::mad::Kind;
use rdma_cep_tests::lab::{Host, Link, Loss, Process};

use crate::Scene;
use crate::meeting::fresh_port;
use crate::serve::{RUN, assert_as_linux, succeed};

/// perftest connects again without waiting for its server to listen again, and an emulated guest can lose that race.
const SLOW_REQS: &str = "delay=500ms:req";

/// Each of `names` in `stock-programs` runs in both roles. With none, all do.
pub(crate) fn meet_with_stock_programs(linux: &Host, ours: &Host, names: &str) {
    meet(linux, ours, names, "false");
}

/// `excuse` is a command that may accept the output of a program that has failed.
fn meet(linux: &Host, ours: &Host, names: &str, excuse: &str) {
    let all = "rping rping-own-qp ucmatose ucmatose-moved rdma_client cmtime rstream udaddy ib_write_bw qperf dtestcm \
               ib_read_bw libfabric ibv_rc ibv_uc ibv_ud ibv_srq ib_atomic_bw";
    for name in if names.is_empty() { all } else { names }.split_whitespace() {
        for (passive, active) in [(linux, ours), (ours, linux)] {
            // The two ends have no folder in common, so their marks are passed on from here.
            let start = |host: &Host, role| {
                let wrap = if std::ptr::eq(host, ours) {
                    format!("CEPCTL_SOCKET={} WRAP='{RUN}'", socket(host))
                } else {
                    String::new()
                };
                host.spawn(&format!(
                    "cd $(mktemp -d); echo folder=$PWD; [ {role} = server ] || touch {name}.ready; \
                     {wrap} stock-programs {role} {} {name} || {{ cat {name}.{role}; {excuse} {name}.{role}; }}",
                    passive.ipv4
                ))
            };
            let mut server = start(passive, "server");
            let folder = server.line().get("folder").to_owned();
            server.until(": ready");
            succeed(&mut start(active, "client"), std::ptr::eq(active, ours));
            passive.run(&format!("touch {folder}/{name}.done"));
            succeed(&mut server, std::ptr::eq(passive, ours));
        }
    }
}

/// The lab's own machine shares its `/run` with the real one.
fn socket(host: &Host) -> &'static str {
    if host.name == "host" {
        "$(dirname $(command -v cepctl))/cm.sock"
    } else {
        "/run/rdma-cep/cm.sock"
    }
}

fn serve(host: &Host, options: &str) -> Process {
    let mut server = host.spawn(&format!(
        "exec cepctl serve {} {} --soft --socket {} {options}",
        host.ipv4,
        host.ipv6,
        socket(host)
    ));
    server.expect("serving");
    server
}

/// `RDMA_CEP_ALL_PROGRAMS` asks for all of them, which takes some minutes.
pub(crate) fn stock_programs_reach_linux(Scene { host, kernel, .. }: Scene) {
    let _server = serve(host, "");
    meet_with_stock_programs(kernel, host, "rping udaddy libfabric ibv_uc");

    let port = fresh_port();
    let mut listening =
        kernel.spawn(&format!("rping -s -a {} -p {port} -C 3 -S 5000", kernel.ipv6));
    kernel.await_listener(port);
    host.run(&format!(
        "cepctl run --socket {} -- rping -c -a {} -p {port} -C 3 -S 5000 -V",
        socket(host),
        kernel.ipv6
    ));
    listening.succeed_as_stock();

    host.run(&format!("cepctl inject --socket {} {SLOW_REQS}", socket(host)));
    let has_all = std::env::var_os("RDMA_CEP_ALL_PROGRAMS").is_some();
    meet_with_stock_programs(kernel, host, if has_all { "" } else { "ib_read_bw ib_atomic_bw" });
}

pub(crate) fn stock_programs_survive_loss(Scene { host, kernel, .. }: Scene) {
    // A lost ACK delays perftest's server by a whole timeout.
    let mut server = serve(host, "--fault drop:data@2% --seed 3 --fault delay=3s:req");
    // perftest ends its QP as soon as the peer's farewell has come. If that message's ACK is lost, no
    // adapter could repeat it, and the peer complains after its results.
    let has_only_failed_to_close = "awk '/^ *65536 / { done = 1 } /rror|ailed|ouldn/ && !done { exit 1 } \
                                    /Failed to close connection/ { excused = 1 } END { exit !excused }'";
    meet(kernel, host, "ib_write_bw ib_read_bw", has_only_failed_to_close);
    meet_with_stock_programs(kernel, host, "rping");
    server.until("fault drop:data@");
}

/// The cases in which we follow hardware, each with Soft-RoCE's words and with ours in their place.
const AS_HARDWARE: &[(&str, &str, &str)] = &[
    ("huge CQ", "Invalid argument", "ok"),
    ("short receive", "remote operation error", "remote invalid request error"),
    ("short receive", "local QP operation", "local length"),
    ("receive with a wrong key", "local QP operation", "local protection"),
    ("receive that is read-only", "local QP operation", "local protection"),
    ("wrong local key", "local QP operation", "local protection"),
    ("local key of another domain", "local QP operation", "local protection"),
    ("wrong remote key", "notified", "event 3 notified"),
    ("remote key of another domain", "notified", "event 3 notified"),
    ("write past the end", "notified", "event 3 notified"),
    ("read that is not allowed", "notified", "event 3 notified"),
    ("atomic that is not allowed", "notified", "event 3 notified"),
    ("region under a window", "Invalid argument", "Device or resource busy"),
    ("invalidate nothing", "local QP operation", "memory management operation"),
    ("datagram that is too long", "success, opcode 0] state 3", "local length error] state 6"),
    (
        "datagram with no room for its header",
        "state 3 state 3",
        "state 3 [1: local length error] state 3",
    ),
];

fn as_hardware(answer: &str) -> String {
    let case = answer.split(':').next();
    let changes = AS_HARDWARE.iter().filter(|(name, ..)| Some(*name) == case);
    changes.fold(answer.to_owned(), |answer, (_, theirs, ours)| answer.replace(theirs, ours))
}

pub(crate) fn our_verbs_answers_are_soft_roces(Scene { kernel, other, .. }: Scene) {
    let script = format!("verbs-answers {}", kernel.ipv4);
    // This guest has a real device too, which the program must not see.
    let (theirs, ours) =
        (kernel.run(&script), kernel.run(&format!("cepctl run --soft -- {script}")));
    // Linux 6.12 reports a send that fails before it leaves as flushed. There the other kernel is right.
    let others = other.run(&format!("verbs-answers {}", other.ipv4));
    let is_wrong = |line: &str| {
        line.contains(": [0: Work Request Flushed Error]") && !line.starts_with("flush")
    };
    let theirs = theirs
        .lines()
        .zip(others.lines())
        .map(|(line, other)| as_hardware(if is_wrong(line) { other } else { line }));
    assert_as_linux(&theirs.collect::<Vec<_>>().join("\n"), &ours, 75);
    let ping = "rping -s -C 2 & until cepctl status | grep -q listening; do :; done; rping -c -a 127.0.0.1 -C 2 -V && wait $!";
    kernel.run(&format!("cepctl run --soft -- sh -c '{ping}'"));
}

pub(crate) fn a_port_that_goes_down_and_returns_gives_soft_roces_events(
    Scene { kernel, .. }: Scene,
) {
    let watch = |device, down, up| {
        format!(
            "cd $(mktemp -d); ibv_asyncwatch -d {device} >events & until grep -q FD events; do sleep 0.1; done; \
             state() {{ until grep -q $1 events; do sleep 0.1; done; sleep 1; cat /sys/class/infiniband/{device}/ports/1/*state; }}; \
             {down}; state PORT_ERR; {up}; state PORT_ACTIVE; kill $!; grep event_type events"
        )
    };
    kernel.run(
        "for m in $(cat /modules/links); do [ -d /sys/module/$m ] || insmod /modules/$m.ko; done",
    );
    kernel.run("ip link add flap0 up type veth peer name flap1 && ip link set flap1 up && sleep 3 && rdma link add rxe9 type rxe netdev flap0");
    let theirs = kernel.run(&watch("rxe9", "ip link set flap1 down", "ip link set flap1 up"));
    kernel.run("rdma link delete rxe9 && ip link delete flap0");
    let script = watch("rxe0", "cepctl inject port-down:now", "cepctl inject --clear");
    assert_as_linux(
        &theirs,
        &kernel.run(&format!("cepctl run --soft -- sh -c '{script}' 2>/dev/null")),
        5,
    );
}

/// What the two ends print under a fault of ours.
fn events_under(host: &Host, fault: &str, server: &str) -> Vec<String> {
    let ladder = "python3 $(dirname $(command -v cepctl))/ucma_ladder.py";
    let both = format!(
        "{ladder} server 127.0.0.1 7007 {server} & until cepctl status | grep -q listening; do :; done; \
         sleep 2 | timeout 60 {ladder} client 127.0.0.1 7007 stay; kill $! 2>/dev/null; wait"
    );
    let output =
        host.run(&format!("cepctl run --soft --time-scale 0.01 --fault {fault} -- sh -c '{both}'"));
    assert!(output.contains(" fired") && !output.contains("never"), "{output}");
    output.lines().map(String::from).collect()
}

pub(crate) fn faults_show_the_events_that_linux_would(Scene { host, kernel, other, .. }: Scene) {
    other.set_kernel_cm(true);
    let end = |on: &Host, role: &str, port, options: &str| {
        on.spawn(&format!(
            "exec python3 /job/ucma_ladder.py {role} {} {port} {options}",
            kernel.ipv4
        ))
    };
    let check = |fault: &str, options, theirs: &[String]| {
        let ours = events_under(host, fault, options);
        assert!(
            theirs.iter().all(|line| ours.contains(line)),
            "{fault}: Linux {theirs:?}, we {ours:?}"
        );
    };
    let start = |role: &str, options: &str| {
        // Linux repeats a DREP only briefly, but answers any DREQ once the ID is gone.
        let client = if options == "leave" { "" } else { "stay" };
        let port = fresh_port();
        let mut server = end(kernel, role, port, options);
        server.expect("listening");
        (server, end(other, "client", port, client))
    };
    for kind in [Kind::Req, Kind::Rep, Kind::Rtu, Kind::Dreq, Kind::Drep] {
        let _loss = Loss::first(host, Link::Guests, kind);
        let (mut server, mut client) =
            start("server", if kind == Kind::Drep { "leave" } else { "" });
        let theirs = [server.until("server ").0, client.until("client ").0];
        check(&format!("drop:{}@1", kind.name().to_lowercase()), "", &theirs);
    }
    check("reject=28:req", "", &[start("refuser", "").1.until("client ").0]);
    check("reject=8:req", "", &[end(other, "client", fresh_port(), "").until("client ").0]);
    check(
        "fail:addr",
        "",
        &[other.spawn("python3 /job/ucma_ladder.py client 198.51.100.77 7").until("client ").0],
    );

    let (mut server, client) = start("server", "hold");
    server.expect("established");
    drop(client);
    check("disconnect:established@2", "hold", &[server.until("server ").0]);
    let (mut server, _client) = start("server", "hold");
    server.expect("established");
    kernel.run("rdma link delete rxe0; rdma link add rxe0 type rxe netdev eth0");
    check("remove-device:established@2", "hold", &[server.until("server ").0]);
}
