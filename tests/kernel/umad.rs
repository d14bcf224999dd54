//! What is particular to the umad transport.

use rdma_cep_tests::lab::Host;
use serde_json::Value;

use crate::Scene;
use crate::meeting::{Meeting, Role, Via, fresh_port, fresh_qpn};

pub(crate) const PINGS: &str = "ping data: rdma-ping-";

pub(crate) fn stock_rping_client(kernel: &Host, count: usize, options: &str) {
    let output = kernel.spawn(&format!("rping -c -C {count} {options}")).succeed_as_stock();
    assert_eq!(output.matches(PINGS).count(), count, "{output}");
}

pub(crate) fn our_rping_meets_the_stock_one(Scene { kernel, other, .. }: Scene) {
    other.set_kernel_cm(false);
    let port = fresh_port();
    let mut stock = kernel.spawn(&format!("rping -s -p {port} -v -V"));
    kernel.await_listener(port);
    assert_eq!(
        other
            .run(&format!("our-rping -c -a {} -p {port} -C 10 -v -V", kernel.ipv4))
            .matches(PINGS)
            .count(),
        10
    );
    assert_eq!(stock.finish().1.matches(PINGS).count(), 10);

    let options = format!("-a {} -p {port} -v -V", other.ipv4);
    let mut ours = other.spawn(&format!("our-rping -s {options}"));
    ours.expect("listening");
    stock_rping_client(kernel, 10, &options);
    // It ends only because the disconnect put its QP into the error state.
    let output = ours.succeed();
    assert!(output.matches(PINGS).count() == 10 && output.ends_with("disconnected\n"), "{output}");
}

pub(crate) fn errors_name_their_cause(Scene { host, kernel, .. }: Scene) {
    let listen = format!("cepctl listen {}:1", kernel.ipv4);
    for (machine, command, cause) in [
        (kernel, format!("{listen} --via umad"), "ib_cm, or another program, owns"),
        (kernel, format!("setpriv --reuid 65534 {listen} --via umad"), "Permission denied"),
        (
            kernel,
            format!("cepctl listen {}:1 --via umad", host.ipv4),
            "not an address of an active RDMA port",
        ),
        (kernel, listen, "UDP port 4791 is taken"),
    ] {
        let (status, output) = machine.spawn(&command).finish();
        assert!(
            status == 1 && output.contains(cause) && output.lines().count() == 1,
            "{command}: {status} {output}"
        );
    }
    let ports = kernel.run("cepctl ports");
    assert!(
        ports
            .lines()
            .any(|line| line.starts_with("umad    rxe0 port 1") && line.contains("no: ib_cm")),
        "{ports}"
    );
}

/// A write to a host that does not answer ARP blocks for a second.
pub(crate) fn an_unreachable_peer_delays_no_other(scene: Scene) {
    let mut m = Meeting::new(scene, Via::Umad, Role::Active);
    m.listen();
    // Written in turn, these would hold the last REQ back for minutes.
    for (silent_host, qpn) in
        (100..104).flat_map(|silent_host| (0..100).map(move |qpn| (silent_host, qpn)))
    {
        m.active.say(&format!("connect 198.51.100.{silent_host} 1 {}", silent_host * 1000 + qpn));
    }
    m.establish(fresh_qpn());
    m.active.say("disconnect");
    m.expect_disconnected();
}

/// The kernel refuses a write while another with its TID is in flight. A DREQ for no connection
/// gets a DREP with its TID, so a burst of equal ones walks into that.
pub(crate) fn equal_tids_are_all_sent(Scene { host, other, .. }: Scene) {
    use rdma_cep::mad::{Datagram, Dreq, Mad};
    use rdma_cep::transport::{Transport, Udp};

    other.set_kernel_cm(false);
    let mut listener = other.spawn(&format!("cepctl listen {}:1 --via umad --json", other.ipv4));
    listener.until("listening");
    let mut udp = Udp::bind(host.ipv4).unwrap();
    let dreq =
        Datagram::new(udp.route(other.ipv4).unwrap(), Mad::new(7, &Dreq::default()).as_bytes());
    udp.send(&[dreq; 200]).unwrap();
    let mut answers = 0;
    rdma_cep_tests::lab::eventually("200 DREPs", || {
        answers += udp.receive(&mut |_, _| {}).unwrap();
        (answers == 200).then_some(())
    });
    drop(listener);

    let report: Value =
        serde_json::from_str(&other.run("cepctl bench --via umad --cycles 300 --window 16 --json"))
            .unwrap();
    assert_eq!([&report["cycles"], &report["failed"]], [300, 0]);
}

pub(crate) fn removal_of_the_device_is_reported(Scene { other, .. }: Scene) {
    other.set_kernel_cm(false);
    let mut listener = other.spawn(&format!("cepctl listen {}:1 --via umad", other.ipv4));
    listener.expect("listening");
    other.run("rdma link delete rxe0 && rdma link add rxe0 type rxe netdev eth0");
    let (status, output) = listener.finish();
    assert!(status == 1 && output.contains("rxe0 port 1 was removed"), "{output}");
}
