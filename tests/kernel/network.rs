//! A data path beside the CM, and what a real network does to both.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use rdma_cep::mad::Kind;
use rdma_cep_tests::lab::{Host, Link, Loss, Process, eventually};
use serde_json::Value;

use crate::Scene;
use crate::meeting::fresh_port;
use crate::umad::{PINGS, stock_rping_client};

fn soft_rping_in_both_roles(Scene { host, kernel, .. }: Scene, ipv6: bool, count: usize) {
    let [ours, theirs] = [host, kernel].map(|side| if ipv6 { side.ipv6 } else { side.ipv4 });
    let port = fresh_port();
    let options = format!("-p {port} -S 3000 -v -V");
    let mut stock = kernel.spawn(&format!("rping -s -a {theirs} {options}"));
    kernel.await_listener(port);
    let output = host.run(&format!("soft_rping -c -a {theirs} -C {count} {options}"));
    assert_eq!(output.matches(PINGS).count(), count);
    assert_eq!(stock.finish().1.matches(PINGS).count(), count);

    let mut server = host.spawn(&format!("soft_rping -s -a {ours} {options}"));
    server.expect("listening");
    stock_rping_client(kernel, count, &format!("-a {ours} {options}"));
    assert_eq!(server.succeed().matches(PINGS).count(), count);
}

pub(crate) fn soft_rping_meets_the_stock_one(scene: Scene) {
    soft_rping_in_both_roles(scene, false, 10);
    soft_rping_in_both_roles(scene, true, 10);
}

pub(crate) fn soft_rping_survives_loss(scene: Scene) {
    let loss = Loss::random(scene.host, Link::HostAndGuest, 5);
    // The stock client exits as soon as it has sent its DREQ, and Linux then never repeats it. No
    // server could tell the loss of that one packet from an idle client.
    loss.spare_arriving(Kind::Dreq);
    soft_rping_in_both_roles(scene, false, 15);
    assert!(loss.has_struck());
}

pub(crate) fn a_loop_that_owns_the_socket_serves_rping(Scene { host, kernel, .. }: Scene) {
    let (ours, port) = (host.ipv4, fresh_port());
    let mut server = host.spawn(&format!("own_socket {ours}:{port}"));
    server.expect("listening");
    let client = kernel.spawn(&format!("rping -c -a {ours} -p {port}"));
    server.until("Established");
    server.until("send only");
    drop(client);
    assert!(server.succeed().contains("Ended(Disconnected)"));
}

/// Runs `command` until the next line of input, and then sends it SIGTERM.
fn until_told(host: &Host, command: &str) -> Process {
    host.spawn(&format!("{command} & read -r _; kill $!; wait $!"))
}

pub(crate) fn every_message_has_the_traffic_class(Scene { host, kernel, other }: Scene) {
    other.set_kernel_cm(false);
    for (us, via) in [(host, "udp"), (other, "umad")] {
        let (ours, port) = (us.ipv4, fresh_port());
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("ours.pcap").display().to_string();
        let filter = format!("src {ours} and udp dst port 4791");
        let mut capture = until_told(
            host,
            &format!("tcpdump -i br0 -Z root --immediate-mode -U -w {file} {filter}"),
        );
        capture.until("listening on");

        let mut listener = until_told(us, &format!("cepctl listen {ours}:{port} --via {via}"));
        listener.expect("listening");
        let ucmatose = "ucmatose -t 104 -C 0";
        kernel.spawn(&format!("{ucmatose} -s {ours} -p {}", fresh_port())).finish();
        let mut client = kernel.spawn(&format!("{ucmatose} -s {ours} -p {port}"));
        listener.until("established");
        listener.say("").succeed();
        client.succeed();

        let mut server = kernel.spawn(&format!("{ucmatose} -p {port}"));
        kernel.await_listener(port);
        let peer = kernel.ipv4;
        us.run(&format!("cepctl connect {peer}:{port} --via {via} --traffic-class 104 --hold 60s"));
        server.succeed();

        let fields = "-T fields -e infiniband.mad.attributeid -e ip.dsfield 2>/dev/null";
        let seen = eventually("tcpdump to write the DREP", || {
            let (_, seen) = host.spawn(&format!("tshark -r {file} {fields}")).finish();
            seen.contains("0x0016").then_some(seen)
        });
        capture.say("").finish();
        // REQ, REJ, REP, RTU, DREQ and DREP. An MRA may come too.
        let mut expected: BTreeSet<_> =
            (0x10..=0x16).map(|id| format!("{id:#06x}\t0x68")).collect();
        expected.retain(|line| !line.starts_with("0x0011") || seen.contains("0x0011"));
        assert_eq!(seen.lines().map(String::from).collect::<BTreeSet<_>>(), expected, "{via}");
    }
}

pub(crate) fn the_keepalive_tells_a_live_guest_from_a_lost_one(Scene { host, kernel, .. }: Scene) {
    let (peer, port) = (kernel.ipv4, fresh_port());
    let _listener = kernel.spawn(&format!("QUIET=1 rdmacm-bench serve {peer} {port} accept"));
    kernel.await_listener(port);
    let logged = kernel.run("dmesg");
    // It is cut off after 12 s, so if the keepalive took 15 s more, the hold would end first.
    let mut client =
        host.spawn(&format!("cepctl connect {peer}:{port} --keepalive 1s --hold 27s --json"));
    client.until("established");
    sleep(Duration::from_secs(12));
    assert_eq!(kernel.run("dmesg"), logged);

    let _cut = Loss::random(host, Link::HostAndGuest, 100);
    let (status, output) = client.finish();
    let lines: Vec<Value> = output.lines().flat_map(serde_json::from_str).collect();
    assert_eq!((status, lines[0]["why"].as_str()), (1, Some("keepalive")), "{output}");
    assert!(lines[1]["rx.drep"].as_u64() >= Some(5), "{output}");
}

pub(crate) fn a_path_mtu_that_the_link_cannot_carry_is_refused(Scene { host, kernel, .. }: Scene) {
    let (ours, port) = (host.ipv4, fresh_port());
    // Linux offers 1,024 bytes, and needs 1,120 for that.
    let route = format!("{}/32 dev br0 mtu lock 1119", kernel.ipv4);
    host.run(&format!("ip route add {route}"));
    let mut listener = host.spawn(&format!("cepctl listen {ours}:{port}"));
    listener.expect("listening");
    let (_, output) = kernel.spawn(&format!("rping -c -a {ours} -p {port}")).finish();
    host.run(&format!("ip route delete {route}"));
    assert!(output.contains("RDMA_CM_EVENT_REJECTED, error 26"), "{output}");
}
