//! The whole comparison with the kernel and with the ceilings. `tests/compare` runs it.
//!
//! The measurements of a round are made in turn, and each figure is the median of the rounds.

mod device;
mod figures;
mod interfaces;
mod load;
mod table;

use rdma_cep_tests::cycles::Cycles;
use rdma_cep_tests::lab::{self, Host, Lab, Link, Loss, eventually};
use rdma_cep_tests::resident_bytes;
use rdma_cep_tests::storm::storm;

use self::figures::{Figures, bench_rate, cmtime_rate, printed_rate};
use self::load::Load;
use self::table::print_pairs;

/// A shared host's speed swings from second to second, and its rounds are short, so it has more.
const HOST_ROUNDS: usize = 15;
const GUEST_ROUNDS: usize = 5;
const MILLION: usize = 1_000_000;
const CYCLES_IN_MEMORY: usize = 400_000;

fn bench(machine: &Host, options: &str) -> f64 {
    bench_rate(&machine.run(&format!("cepctl bench --json {options}")))
}

/// Whole connections a second, QPs included, by stock `cmtime`'s own times. `run` goes before it.
fn cmtime(guest: &Host, run: &str, port: u16) -> f64 {
    let _server = guest.spawn(&format!("exec {run} cmtime -p {port}"));
    match run {
        "" => guest.await_listener(port),
        _ => {
            eventually("cmtime", || guest.run("cepctl status").contains("listening").then_some(()))
        }
    }
    let client = |count| guest.run(&format!("{run} cmtime -s {} -p {port} -c {count}", guest.ipv4));
    // The emulator translates each program's code as it first runs.
    client(10.0);
    cmtime_rate(&client(200.0))
}

fn rate(cycles: &mut Cycles) -> f64 {
    cycles.rate(Cycles::BATCH, CYCLES_IN_MEMORY / Cycles::BATCH)
}

fn holding(connections: usize) -> Cycles {
    let mut cycles = Cycles::default();
    cycles.hold(connections);
    cycles
}

fn on_the_host(figures: &mut Figures, host: &Host) {
    let before = resident_bytes("self");
    let mut crowded = holding(MILLION);
    // Each of the two managers holds one end of every connection.
    figures.add("bytes", (resident_bytes("self") - before) / (2 * MILLION) as f64);
    let mut roomy = holding(1000);
    for _ in 0..HOST_ROUNDS {
        figures.add("gso", printed_rate(&host.run("udp-limit")));
        figures.add("udp", bench(host, "--window 1024 --cycles 1000000"));
        let mut server = host.spawn("exec loads serve");
        server.expect("listening");
        figures.add("processes", bench(host, "127.0.0.1:1 --window 1024 --cycles 1000000"));
        drop(server);
        figures.add("memory", rate(&mut roomy));
        figures.add("crowded", rate(&mut crowded));
        for (name, peers) in [("one", 1), ("many", 1000)] {
            let report = storm(peers, 10_000 / peers, &rdma_cep::Config::default());
            figures.add(
                format!("storm {name}"),
                report.completed as f64 / report.elapsed.as_secs_f64(),
            );
            figures.add(format!("retries {name}"), report.retries as f64);
        }
    }
}

/// Each `Endpoint` figure is measured next to the `Driver` figure that it is compared with.
fn as_a_user(figures: &mut Figures, host: &Host) {
    const ONE_CORE: &str = "taskset -c 0";
    let pinned =
        |options| bench_rate(&host.run(&format!("{ONE_CORE} cepctl bench --json {options}")));
    for _ in 0..HOST_ROUNDS {
        figures.load(
            host,
            &format!("echo cycles 1024 300 | {ONE_CORE} loads tasks udp"),
            &["tasks"],
        );
        figures.add("one_core", pinned("--window 1024 --cycles 300000"));
        figures.load(host, "echo cycles 1 10000 | loads threads 1", &["threads"]);
        figures.add("single", bench(host, "--window 1 --cycles 10000"));
        figures.load(host, "echo cycles 1 10000 | loads threads 256", &["acceptors"]);
        let neighbour = host.spawn(&format!("exec {ONE_CORE} sh -c 'while :; do :; done'"));
        let shared = format!("echo cycles 1 20000 | {ONE_CORE} loads threads 1");
        figures.load(host, &shared, &["shared_threads"]);
        figures.add("shared_single", pinned("--window 1 --cycles 20000"));
        drop(neighbour);
    }
    for _ in 0..GUEST_ROUNDS {
        figures.load(host, "loads latency 0", &["idle_p50", "idle_p99"]);
        figures.load(host, "loads latency 1024", &["busy_p50", "busy_p99"]);
    }
    figures.load(host, "loads hold 100000", &["held", "idle_cpu", "left"]);
    let listen = "cepctl listen 127.0.0.1:1 >/dev/null & sleep 1; loads fill 100000 $!; kill -9 $!";
    figures.load(host, listen, &["listen", "left_in_listen"]);
}

fn in_the_guest(figures: &mut Figures, guest: &Host) {
    let ip = guest.ipv4;
    for port in (7000..).take(GUEST_ROUNDS) {
        guest.set_kernel_cm(true);
        let listener = guest.spawn(&format!("QUIET=1 rdmacm-bench serve {ip} {port} accept"));
        guest.await_listener(port);
        for window in [1, 16, 64] {
            figures.add(
                format!("ib_cm {window}"),
                printed_rate(&guest.run(&format!("rdmacm-bench connect {ip} {port} 600 {window}"))),
            );
        }
        drop(listener);
        figures.add("ib_cm_single", *figures.0["ib_cm 1"].last().unwrap());
        figures.add("guest_single", bench(guest, "--window 1 --cycles 3000"));
        for window in [32, 64, 256, 1024] {
            figures.add(
                format!("guest {window}"),
                bench(guest, &format!("--window {window} --cycles 50000")),
            );
        }
        guest.set_kernel_cm(false);
        for window in [16, 64] {
            figures.add(
                format!("bare {window}"),
                printed_rate(&guest.run(&format!("umad-limit {ip} {window} 1000"))),
            );
            figures.add(
                format!("umad {window}"),
                bench(guest, &format!("--via umad --window {window} --cycles 1000")),
            );
        }
    }
}

fn with_queue_pairs(figures: &mut Figures, guest: &Host) {
    for port in (7100..).take(HOST_ROUNDS) {
        guest.set_kernel_cm(true);
        figures.add("cmtime_kernel", cmtime(guest, "", port));
        guest.set_kernel_cm(false);
        let _server = guest.spawn("exec cepctl serve >/dev/null");
        eventually("the server", || (guest.spawn("cepctl status").finish().0 == 0).then_some(()));
        figures.add("cmtime_ours", cmtime(guest, "cepctl run --", port));
    }
}

fn under_loss(figures: &mut Figures, host: &Host, client: &Host, server: &Host) {
    let mut timed = |name: &str, report: String| {
        let report: serde_json::Value = serde_json::from_str(&report).unwrap();
        for key in ["seconds", "latency_p99_us", "failed"] {
            figures.add(format!("{name} {key}"), report[key].as_f64().unwrap());
        }
    };
    let listener = host.spawn("exec cepctl listen 127.0.0.1:1 >/dev/null");
    host.run("cepctl connect 127.0.0.1:1");
    let loss = Loss::random(host, Link::Loopback, 1);
    for _ in 0..GUEST_ROUNDS {
        timed("loopback", host.run("cepctl bench --json 127.0.0.1:1 --window 16 --cycles 5000"));
    }
    drop((listener, loss));

    let (ip, mut kernels) = (server.ipv4, Vec::new());
    server.set_kernel_cm(true);
    let _listener = server.spawn(&format!("QUIET=1 rdmacm-bench serve {ip} 7200 accept"));
    server.await_listener(7200);
    let _loss = Loss::random(host, Link::Guests, 1);
    for _ in 0..3 {
        client.set_kernel_cm(false);
        timed(
            "lossy",
            client.run(&format!(
                "cepctl bench --json --via umad {ip}:7200 --window 16 --cycles 1000"
            )),
        );
        client.set_kernel_cm(true);
        kernels.push(
            1000.0 / printed_rate(&client.run(&format!("rdmacm-bench connect {ip} 7200 1000 16"))),
        );
    }
    kernels.into_iter().for_each(|seconds| figures.add("lossy_kernel", seconds));
}

fn connections(lab: &Lab, guest: &Host) {
    let mut figures = Figures::default();
    on_the_host(&mut figures, &lab.host);
    as_a_user(&mut figures, &lab.host);
    in_the_guest(&mut figures, guest);
    with_queue_pairs(&mut figures, guest);
    under_loss(&mut figures, &lab.host, &lab.guests[0], guest);

    let ib_cm = format!("`ib_cm` of Linux {}", guest.name);
    let rows = [
        ("`Driver`, two threads, window 1,024", "udp", "GSO ceiling", "gso"),
        ("`Driver`, two processes, window 1,024", "processes", "GSO ceiling", "gso"),
        ("`Endpoint`, 1,024 tasks on one core", "tasks", "`Driver` on one core", "one_core"),
        ("`Endpoint`, one blocking thread a side", "threads", "`Driver`, window 1", "single"),
        ("The same with 255 idle acceptors", "acceptors", "With none", "threads"),
        (
            "The same on one core with a busy loop",
            "shared_threads",
            "`Driver` there",
            "shared_single",
        ),
        ("Two managers in memory, one core", "memory", "GSO ceiling", "gso"),
        ("The same beside 1,000,000 connections", "crowded", "Beside 1,000", "memory"),
        ("UDP in the guest", "guest ", &ib_cm, "ib_cm "),
        ("UDP in the guest, one at a time", "guest_single", &ib_cm, "ib_cm_single"),
        ("umad in the guest", "umad ", "Bare writes and reads", "bare "),
        ("`cmtime` under `cepctl run`, with QPs", "cmtime_ours", &ib_cm, "cmtime_kernel"),
    ];
    print_pairs(&figures, ["What", "Cycles a second"], &rows);
    println!("\nResident bytes for each of 1,000,000 connections: {:.0}", figures.best("bytes").0);
    for (what, name) in [
        ("The same on `Endpoint`, with 100,000", "held"),
        ("What is left of them 20 s after the close", "left"),
        ("The same in `cepctl listen`", "listen"),
        ("What is left of those 20 s after the close", "left_in_listen"),
        ("CPU µs in a second, idle with 100,000 connections", "idle_cpu"),
        ("µs for a connect on `Endpoint`, idle, median", "idle_p50"),
        ("The same, 99th percentile", "idle_p99"),
        ("The same beside 1,024 at a time, median", "busy_p50"),
        ("The same, 99th percentile", "busy_p99"),
    ] {
        println!("{what}: {:.0}", figures.best(name).0);
    }
    for (name, what) in [("one", "one peer"), ("many", "1,000 peers")] {
        let (rate, retries) = (
            figures.best(&format!("storm {name}")).0,
            figures.0[&format!("retries {name}")].iter().sum::<f64>(),
        );
        println!(
            "10,000 connections at once from {what}: {rate:.0} cycles a second, {retries} retransmissions in all rounds"
        );
    }
    println!("\nWith 1% of the packets lost, and a window of 16:");
    for (what, name) in [
        ("Seconds for 5,000 cycles over loopback", "loopback seconds"),
        ("µs for a connect there, 99th percentile", "loopback latency_p99_us"),
        (
            "Seconds for 1,000 cycles from one guest to another's `ib_cm`, over umad",
            "lossy seconds",
        ),
        ("The same from `ib_cm`", "lossy_kernel"),
    ] {
        println!("{what}: {:.1}", figures.best(name).0);
    }
    let failed = ["loopback failed", "lossy failed"].iter().flat_map(|name| &figures.0[*name]);
    println!("Cycles of ours that failed, in all rounds: {}", failed.sum::<f64>());
}

fn main() {
    let Some(cache) = lab::cache() else {
        return eprintln!("skipped: run tests/compare, which sets the lab up");
    };
    lab::isolate();
    // Cargo adds a flag of its own to the arguments.
    let part = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    assert!(
        matches!(part.as_deref(), None | Some("interfaces" | "device")),
        "usage: tests/compare [interfaces|device]"
    );
    let wants = |name| part.as_deref().is_none_or(|part| part == name);
    let lab = Lab::boot(&cache);
    let guest = lab.guests.last().unwrap();
    if part.is_none() {
        connections(&lab, guest);
    }
    if wants("interfaces") {
        // Alone, this table is for a quick look, so it does not wait long for any row.
        interfaces::compare(&lab.host, guest, if part.is_some() { 60.0 } else { f64::INFINITY });
    }
    if wants("device") {
        device::compare(&lab.host, guest);
    }
    lab.discard_evidence();
}
