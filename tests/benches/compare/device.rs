//! The software device under stock programs, against the ceilings of the host and against Soft-RoCE.

use rdma_cep_tests::lab::Host;

use crate::figures::{Figures, cmtime_rate};
use crate::table::print_pairs;

const ROUNDS: usize = 5;
const SOFT: &str = "cepctl run --soft --";
const MIB: f64 = (1 << 20) as f64;

/// The word at `index` of the line that begins with the word `first`.
fn figure(output: &str, first: &str, index: usize) -> f64 {
    let mut lines = output.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    lines
        .rfind(|words| words.first() == Some(&first))
        .and_then(|words| words.get(index)?.parse().ok())
        .expect(output)
}

/// Runs both ends of a stock program behind `run`, and gives what the client prints.
fn both_ends(machine: &Host, run: &str, program: &str) -> String {
    let ip = machine.ipv4;
    machine.run(&format!(
        "{run} sh -c 'gid=$(ibv_devinfo -v | sed -n \"s/.*GID\\[ *\\([0-9]*\\).*ffff:{ip},.*/\\1/p\" | head -n 1); \
         {program} >/dev/null & until ss -ltn | grep -q :18515; do sleep 0.1; done; {program} {ip} && wait $!'"
    ))
}

/// The figure at `index` of a perftest program's results.
fn perftest(machine: &Host, run: &str, test: &str, (size, count): (u32, u32), index: usize) -> f64 {
    figure(
        &both_ends(machine, run, &format!("ib_{test} -x $gid -F -s {size} -n {count}")),
        &size.to_string(),
        index,
    )
}

fn on_the_host(figures: &mut Figures, host: &Host) {
    let limits = host.run("copy-limit");
    let [latency, rate, bandwidth] = [1, 2, 3]
        .map(|index| ["process_vm_writev", "proc_mem"].map(|call| figure(&limits, call, index)));
    figures.add("limit trips", 1e6 / latency[0].min(latency[1]));
    figures.add("limit messages", rate[0].max(rate[1]));
    figures.add("limit MiB", bandwidth[0].max(bandwidth[1]));
    for test in ["write_lat", "send_lat"] {
        figures.add(test, 1e6 / perftest(host, SOFT, test, (8, 20_000), 4));
    }
    figures.add("messages", 1e6 * perftest(host, SOFT, "write_bw -N", (64, 300_000), 4));
    for test in ["write_bw", "read_bw"] {
        figures.add(test, perftest(host, SOFT, &format!("{test} -N"), (65_536, 30_000), 3));
    }
}

/// The link is loopback with Ethernet's MTU, in a namespace of its own.
fn on_the_wire(figures: &mut Figures, host: &Host) {
    let writes = "ib_write_bw -x 0 -F -N -n 5000";
    let output = host.run(&format!(
        "cd $(mktemp -d); unshare --net sh -c 'ip link set lo up mtu 1500; \
         for n in 1 2; do cepctl serve 127.0.0.$n --soft --socket s$n >/dev/null & all=\"$all $!\"; done; qperf & all=\"$all $!\"; \
         until cepctl status --socket s1 && cepctl status --socket s2; do sleep 0.1; done >/dev/null 2>&1; \
         cepctl run --socket s1 -- {writes} >/dev/null & until ss -ltn | grep -q :18515; do sleep 0.1; done; \
         cepctl run --socket s2 -- {writes} 127.0.0.1; qperf 127.0.0.1 -t 1 -m 64K -uu tcp_bw; kill $all; wait'; rm -r $PWD"
    ));
    figures.add("wire", figure(&output, "65536", 3));
    figures.add("tcp", figure(&output, "bw", 2) / MIB);
}

fn in_the_guest(figures: &mut Figures, name: &str, guest: &Host, run: &str) {
    figures.add(format!("{name} MiB"), perftest(guest, run, "write_bw -N", (65_536, 1000), 3));
    figures.add(
        format!("{name} messages"),
        1e6 * perftest(guest, run, "write_bw -N", (64, 10_000), 4),
    );
    figures.add(
        format!("{name} trips"),
        1e6 / figure(&both_ends(guest, run, "ibv_rc_pingpong -g $gid -e -n 2000"), "2000", 6),
    );
    // The emulator translates each program's code as it first runs, so a short run comes first.
    let client = format!("cmtime -s {}", guest.ipv4);
    let report = guest.run(&format!(
        "{run} sh -c 'cmtime >/dev/null & until rdma resource show cm_id | grep -q LISTEN; do sleep 0.1; done; \
         {client} -c 10 >/dev/null; {client} -c 200; kill $!'"
    ));
    figures.add(format!("{name} connections"), cmtime_rate(&report));
}

pub(crate) fn compare(host: &Host, guest: &Host) {
    let mut figures = Figures::default();
    guest.set_kernel_cm(true);
    for _ in 0..ROUNDS {
        on_the_host(&mut figures, host);
        on_the_wire(&mut figures, host);
        in_the_guest(&mut figures, "rxe", guest, "");
        in_the_guest(&mut figures, "soft", guest, SOFT);
    }
    let rows = [
        ("`ib_write_lat` at 8 bytes, one-way trips", "write_lat", "`copy-limit`", "limit trips"),
        ("`ib_send_lat` at 8 bytes, one-way trips", "send_lat", "`copy-limit`", "limit trips"),
        ("`ib_write_bw` at 64 bytes, messages", "messages", "`copy-limit`", "limit messages"),
        ("`ib_write_bw` at 64 KiB, MiB", "write_bw", "`copy-limit`", "limit MiB"),
        ("`ib_read_bw` at 64 KiB, MiB", "read_bw", "`copy-limit`", "limit MiB"),
        ("`ib_write_bw` between two servers, MiB", "wire", "TCP on the same link", "tcp"),
        ("In the guest, `ib_write_bw` at 64 KiB, MiB", "soft MiB", "Soft-RoCE", "rxe MiB"),
        (
            "In the guest, `ib_write_bw` at 64 bytes, messages",
            "soft messages",
            "Soft-RoCE",
            "rxe messages",
        ),
        (
            "In the guest, round trips of `ibv_rc_pingpong -e`",
            "soft trips",
            "Soft-RoCE",
            "rxe trips",
        ),
        (
            "In the guest, connections of `cmtime`",
            "soft connections",
            "Soft-RoCE with `ib_cm`",
            "rxe connections",
        ),
    ];
    print_pairs(&figures, ["The software device", "A second"], &rows);
}
