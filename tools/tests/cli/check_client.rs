//! `check --listen`, against clients that are each broken in one way.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};
use std::thread;
use std::time::Duration;

use rdma_cep::mad::{self, CommId, Datagram, Kind, Mad, TimeExponent};
use rdma_cep::transport::{Transport, UdpOptions};
use rdma_cep::{Config, ConnectParams, EventKind, Instant, Manager, Qpn, Target};

use crate::run::*;

/// A real manager, with `fault` between it and the wire.
struct Broken {
    fault: &'static str,
    seen: HashSet<(Kind, CommId)>,
    own_id: CommId,
}

impl Broken {
    fn incoming(&mut self, mut mad: Mad) -> Option<Mad> {
        let is_repeat = !self.seen.insert((mad.kind(), mad.local_comm_id()));
        match (self.fault, mad.kind()) {
            ("client_stray_rep", Kind::Rep) => {
                _ = mad.get_mut::<mad::Rep>()?.set_remote_comm_id(self.own_id)
            }
            ("client_repeated_rep", Kind::Rep) if is_repeat => return None,
            ("client_mra", Kind::Mra)
            | ("client_rejected", Kind::Rej)
            | ("client_disconnect", Kind::Dreq) => return None,
            ("client_unknown_dreq", Kind::Dreq) if mad.remote_comm_id() != self.own_id => {
                return None;
            }
            _ => {}
        }
        Some(mad)
    }

    fn outgoing(&mut self, mut mad: Mad) -> Option<Mad> {
        let is_repeat = !self.seen.insert((mad.kind(), mad.local_comm_id()));
        if let Some(req) = mad.get_mut::<mad::Req>() {
            self.own_id = req.local_comm_id();
            // Linux refuses a multicast address as the source.
            let mut pdata = req.pdata().to_vec();
            pdata[16] = if self.fault == "client_request" { 224 } else { 192 };
            req.set_pdata(&pdata).unwrap();
        }
        match (self.fault, mad.kind()) {
            ("client_handshake", Kind::Rtu) => {
                _ = mad.get_mut::<mad::Rtu>()?.set_remote_comm_id(CommId::UNKNOWN)
            }
            ("client_lost_req", Kind::Req) if is_repeat => return None,
            _ => {}
        }
        Some(mad)
    }

    /// Connects again and again, until `is_over`.
    fn connect(mut self, listener: SocketAddr, udp_port: u16, is_over: impl Fn() -> bool) {
        let own: IpAddr = free_socket().0.parse().unwrap();
        let mut udp = UdpOptions::new().port(udp_port).bind(own).unwrap();
        let mut config = Config::default();
        config.response_timeout = TimeExponent::masked(17);
        let (mut manager, start) = (Manager::new(config, 1), std::time::Instant::now());
        let (target, mut qpn, mut is_open) = (Target::ip((own, 1).into(), listener), 1, false);
        while !is_over() {
            let now = Instant::ORIGIN + start.elapsed();
            if !std::mem::replace(&mut is_open, true) {
                qpn += 1;
                manager.connect(now, &target, &ConnectParams::new(Qpn::masked(qpn))).unwrap();
            }
            udp.receive(&mut |route, bytes| {
                let mad = self.incoming(*Mad::parse(bytes).unwrap());
                mad.iter().for_each(|mad| manager.handle_mad(now, route, mad.as_bytes()))
            })
            .unwrap();
            manager.handle_timeout(now);
            while let Some(event) = manager.poll_event() {
                match event.kind {
                    EventKind::Reply => manager.confirm(now, event.cid, &[]).unwrap(),
                    EventKind::Ended(_) => {
                        manager.destroy(now, event.cid).unwrap();
                        is_open = false;
                    }
                    _ => {}
                }
            }
            while let Some(datagram) = manager.poll_transmit() {
                let mad = self.outgoing(*Mad::parse(datagram.mad()).unwrap());
                mad.iter().for_each(|mad| {
                    udp.send(&[Datagram::new(*datagram.route(), mad.as_bytes())]).unwrap()
                });
            }
            udp.wait(Some(Duration::from_millis(5))).unwrap();
        }
    }
}

fn against(fault: &'static str, options: &str) -> Ran {
    let (ip, port) = free_socket();
    let command =
        format!("check --listen {ip}:7471 --udp-port {port} --timeout 2s --json {options}");
    let check = thread::spawn(move || run(&command));
    let client = Broken { fault, seen: HashSet::new(), own_id: CommId::UNKNOWN };
    client.connect(format!("{ip}:7471").parse().unwrap(), port, || check.is_finished());
    check.join().unwrap()
}

#[test]
fn each_case_fails_against_its_own_fault_and_otherwise_passes() {
    let listed = run("check --listen 127.0.0.1:1 --case none").stderr.leak();
    let names: Vec<_> = listed.trim().rsplit_once("choose from ").unwrap().1.split(", ").collect();
    assert_eq!(names.len(), 9);
    thread::scope(|scope| {
        for name in names {
            scope.spawn(move || {
                let broken = against(name, &format!("--case {name}"));
                broken.complains(1, "1 case failed");
                assert_eq!(
                    against("none", &format!("--case {name}")).json()[0]["result"],
                    "pass",
                    "{name}"
                );
            });
        }
    });
}

#[test]
fn the_results_are_written_as_junit() {
    let file = tempfile::NamedTempFile::new().unwrap();
    against("client_mra", &format!("--junit {}", file.path().display()))
        .complains(1, "1 case failed");
    let xml = std::fs::read_to_string(file).unwrap();
    assert!(xml.contains(r#"tests="9""#) && xml.contains(r#"failures="1""#), "{xml}");
    assert!(xml.contains("expected no more REQs; got the REQ again"), "{xml}");
}
