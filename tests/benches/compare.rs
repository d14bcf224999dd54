//! The whole comparison with the kernel and with the ceilings. `tests/compare` runs it.
//!
//! The measurements of a round are made in turn, and each figure is the median of the rounds.

use std::collections::BTreeMap;
use std::time::Instant;

use rdma_cep_tests::cycles::Cycles;
use rdma_cep_tests::lab::{self, Host, Lab, eventually};
use rdma_cep_tests::storm::storm;

/// A shared host's speed swings from second to second, and its rounds are short, so it has more.
const HOST_ROUNDS: usize = 15;
const GUEST_ROUNDS: usize = 5;
const MILLION: usize = 1_000_000;

#[derive(Default)]
struct Figures(BTreeMap<String, Vec<f64>>);

impl Figures {
    fn add(&mut self, name: impl Into<String>, value: f64) {
        self.0.entry(name.into()).or_default().push(value);
    }

    /// The best median of the figures whose names begin with `prefix`, and the rest of its name.
    fn best(&self, prefix: &str) -> (f64, &str) {
        let medians = self.0.iter().filter_map(|(name, values)| {
            let mut values = values.clone();
            values.sort_by(f64::total_cmp);
            Some((values[values.len() / 2], name.strip_prefix(prefix)?))
        });
        medians.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_else(|| panic!("no figure {prefix}"))
    }
}

/// The number before the last `cycles/s` that a C program printed.
fn printed_rate(output: &str) -> f64 {
    output
        .rsplit_once(" cycles/s")
        .and_then(|(start, _)| start.rsplit(' ').next()?.parse().ok())
        .expect(output)
}

fn bench(machine: &Host, options: &str) -> f64 {
    let report: serde_json::Value =
        serde_json::from_str(&machine.run(&format!("cepctl bench --json {options}"))).unwrap();
    report["cycles_per_second"].as_f64().unwrap()
}

/// Whole connections a second, QPs included, by stock `cmtime`'s own times. `run` goes before it.
fn cmtime(guest: &Host, run: &str, port: u16) -> f64 {
    const CONNECTIONS: f64 = 200.0;
    let _server = guest.spawn(&format!("exec {run} cmtime -p {port}"));
    match run {
        "" => guest.await_listener(port),
        _ => {
            eventually("cmtime", || guest.run("cepctl status").contains("listening").then_some(()))
        }
    }
    let report = guest.run(&format!("{run} cmtime -s {} -p {port} -c {CONNECTIONS}", guest.ipv4));
    let total_ms =
        |line: &str| line.split_once(':')?.1.split_whitespace().next()?.parse::<f64>().ok();
    CONNECTIONS * 1000.0 / report.lines().filter_map(total_ms).sum::<f64>()
}

fn rate(cycles: &mut Cycles) -> f64 {
    let start = Instant::now();
    cycles.run(MILLION);
    MILLION as f64 / start.elapsed().as_secs_f64()
}

fn resident_bytes() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() * 1024.0
}

fn holding(connections: usize) -> Cycles {
    let mut cycles = Cycles::default();
    (0..connections.div_ceil(Cycles::BATCH)).for_each(|_| _ = cycles.open());
    cycles
}

fn on_the_host(figures: &mut Figures, host: &Host) {
    let before = resident_bytes();
    let mut crowded = holding(MILLION);
    // Each of the two managers holds one end of every connection.
    figures.add("bytes", (resident_bytes() - before) / (2 * MILLION) as f64);
    let mut roomy = holding(1000);
    for _ in 0..HOST_ROUNDS {
        figures.add("gso", printed_rate(&host.run("udp-limit")));
        figures.add("udp", bench(host, "--window 1024 --cycles 2000000"));
        figures.add("memory", rate(&mut roomy));
        figures.add("crowded", rate(&mut crowded));
        for (name, peers) in [("one", 1), ("many", 1000)] {
            let report = storm(peers, 10_000 / peers);
            figures.add(
                format!("storm {name}"),
                report.completed as f64 / report.elapsed.as_secs_f64(),
            );
            figures.add(format!("retries {name}"), report.retries as f64);
        }
    }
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
        figures.add("cmtime_kernel", cmtime(guest, "", port + 100));
        figures.add("ib_cm_single", *figures.0["ib_cm 1"].last().unwrap());
        figures.add("guest_single", bench(guest, "--window 1 --cycles 3000"));
        for window in [32, 64, 256, 1024] {
            figures.add(
                format!("guest {window}"),
                bench(guest, &format!("--window {window} --cycles 50000")),
            );
        }
        guest.set_kernel_cm(false);
        let server = guest.spawn("exec cepctl serve >/dev/null");
        eventually("the server", || (guest.spawn("cepctl status").finish().0 == 0).then_some(()));
        figures.add("cmtime_ours", cmtime(guest, "cepctl run --", port + 100));
        drop(server);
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

fn main() {
    let Some(cache) = lab::cache() else {
        return eprintln!("skipped: run tests/compare, which sets the lab up");
    };
    lab::isolate();
    let (lab, mut figures) = (Lab::boot(&cache), Figures::default());
    let guest = lab.guests.last().unwrap();
    on_the_host(&mut figures, &lab.host);
    in_the_guest(&mut figures, guest);

    println!(
        "\n| What | Cycles a second | Compared with | Cycles a second | Ratio |\n|---|--:|---|--:|--:|"
    );
    let ib_cm = format!("`ib_cm` of Linux {}", guest.name);
    for (what, ours, baseline, theirs) in [
        ("UDP loopback, window 1,024", "udp", "GSO ceiling", "gso"),
        ("Two managers in memory, one core", "memory", "GSO ceiling", "gso"),
        ("The same beside 1,000,000 connections", "crowded", "Beside 1,000", "memory"),
        ("UDP in the guest", "guest ", &ib_cm, "ib_cm "),
        ("UDP in the guest, one at a time", "guest_single", &ib_cm, "ib_cm_single"),
        ("umad in the guest", "umad ", "Bare writes and reads", "bare "),
        ("`cmtime` under `cepctl run`, with QPs", "cmtime_ours", &ib_cm, "cmtime_kernel"),
    ] {
        let [(ours, our_window), (theirs, their_window)] =
            [ours, theirs].map(|name| figures.best(name));
        let [our_window, their_window] = [our_window, their_window].map(|window| {
            if window.is_empty() { String::new() } else { format!(", window {window}") }
        });
        println!(
            "| {what}{our_window} | {ours:.0} | {baseline}{their_window} | {theirs:.0} | {:.2} |",
            ours / theirs
        );
    }
    println!("\nResident bytes for each of 1,000,000 connections: {:.0}", figures.best("bytes").0);
    for (name, what) in [("one", "one peer"), ("many", "1,000 peers")] {
        let (rate, retries) = (
            figures.best(&format!("storm {name}")).0,
            figures.0[&format!("retries {name}")].iter().sum::<f64>(),
        );
        println!(
            "10,000 connections at once from {what}: {rate:.0} cycles a second, {retries} retransmissions in all rounds"
        );
    }
    lab.discard_evidence();
}
