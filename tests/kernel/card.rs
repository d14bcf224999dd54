//! `--via ethernet` and `--exec`: an address that no host has, with its data path in another process.

use crate::Scene;
use crate::bindings::{BINDINGS, built};
use crate::meeting::fresh_port;
use crate::umad::stock_rping_client;

const MAC: &str = "02:00:00:00:ca:4d";

pub(crate) fn rping_reaches_a_card_in_both_roles_also_on_a_vlan(Scene { host, kernel, .. }: Scene) {
    kernel.run(
        "for m in $(cat /modules/links); do [ -d /sys/module/$m ] || insmod /modules/$m.ko; done; \
         ip link add eth0.9 link eth0 up type vlan id 9 egress-qos-map 0:5 && ip address add 10.9.0.1/24 dev eth0.9",
    );
    let mut capture = host.spawn("exec tcpdump -l -e -n -i br0 vlan 9 and udp port 4791 2>&1");
    capture.until("listening on");
    for (linux, card, vlan) in
        [(&*kernel.ipv4.to_string(), "198.51.100.200", ""), ("10.9.0.1", "10.9.0.2", "9")]
    {
        let cepctl = |command: String| {
            host.spawn(&format!(
                "cd $(mktemp -d); exec cepctl {command} --via ethernet --interface br0 --mac {MAC} {} \
                 --exec '{}/bin/python {BINDINGS}/python/examples/card.py br0 {MAC} {vlan}' 2>&1",
                if vlan.is_empty() { "" } else { "--vlan 9" },
                built("venv"),
            ))
        };
        let port = fresh_port();
        let mut server = cepctl(format!("listen {card}:{port} --count 1"));
        server.expect("listening");
        stock_rping_client(kernel, 3, &format!("-a {card} -p {port} -S 3000 -v -V"));
        assert!(server.succeed().contains("disconnected"));

        let mut server = kernel.spawn(&format!("rping -s -a {linux} -p {port} -v"));
        kernel.await_listener(port);
        let mut client =
            cepctl(format!("connect {linux}:{port} --from {card} --hold 8s --traffic-class 104"));
        assert!(client.succeed().contains("echo: from the card"));
        assert!(server.finish().1.contains("server ping data: from the card"));
    }
    // Our REP has the priority of Linux's REQ, and our REQ that of its traffic class.
    for priority in [5, 2] {
        capture.until(&format!("p {priority}, ethertype IPv4 (0x0800), 10.9.0.2."));
    }
    kernel.run("ip link delete eth0.9");
}

pub(crate) fn a_card_on_a_tap_is_found_over_ipv6_and_through_a_gateway(
    Scene { host, kernel, .. }: Scene,
) {
    let (card, port) = (format!("--via ethernet --interface card0 --mac {MAC}"), fresh_port());
    host.run("ip tuntap add card0 mode tap && ip link set card0 master br0 up");
    let mut server = host.spawn(&format!(
        "cepctl listen [2001:db8::200]:{port} {card} --count 1 --exec 'sh -c \"cat >&2\"' 2>&1"
    ));
    server.expect("listening");
    kernel.run(&format!("python3 /job/ucma_ladder.py client 2001:db8::200 {port} brief"));
    assert!(server.succeed().contains(r#""peer_mac":"02:00:00:00:00:0"#));

    host.run("ip link set card0 nomaster && ip address add 203.0.113.65/26 dev card0 && echo 1 >/proc/sys/net/ipv4/ip_forward");
    kernel.run(&format!("ip route replace 203.0.113.66 via {}", host.ipv4));
    let mut server =
        kernel.spawn(&format!("python3 /job/ucma_ladder.py server {} {port} hold", kernel.ipv4));
    server.expect("listening");
    host.run(&format!(
        "cepctl connect {}:{port} --from 203.0.113.66 {card} --gateway 203.0.113.65",
        kernel.ipv4
    ));
    assert!(server.succeed().contains("established(0)"));
    host.run("ip link delete card0; echo 0 >/proc/sys/net/ipv4/ip_forward");
}
