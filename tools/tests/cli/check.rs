//! `check`, against `cepctl listen` and against peers that are each broken in one way.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use rdma_cep::mad::{self, CommId, Datagram, Kind, Mad, ServiceId, TimeExponent};
use rdma_cep::transport::{Transport, Udp, UdpOptions};
use rdma_cep::{AcceptParams, Config, EventKind, Instant, ListenParams, Manager, Qpn};

use crate::run::*;

const QPN: Qpn = Qpn::masked(0x77);

/// A real manager, with `fault` between it and the wire.
struct Broken {
    fault: &'static str,
    seen: HashSet<(Kind, CommId)>,
    accepted: HashSet<CommId>,
}

impl Broken {
    /// What the manager gets to see of a received MAD.
    fn incoming(&mut self, mut bytes: [u8; 256]) -> Option<Mad> {
        if self.fault == "class_version" {
            bytes[2] = 2;
        }
        let mut mad = *Mad::parse(&bytes).ok()?;
        let (kind, repeat) = (mad.kind(), !self.seen.insert((mad.kind(), mad.local_comm_id())));
        let known = self.seen.contains(&(Kind::Req, mad.local_comm_id()));
        if let Some(req) = mad.get_mut::<mad::Req>() {
            match self.fault {
                "retry_timing" => req.set_local_response_timeout(TimeExponent::masked(15)),
                "retry_count" => req.set_max_cm_retries(mad::CmRetries::MAX),
                "stale_qpn" => req.set_local_qpn(Qpn::masked(req.local_comm_id().get())),
                "repeated_req" if repeat => req.set_local_ca_guid(mad::Guid::new(1)),
                _ => req,
            };
        }
        if let Some(dreq) = mad.get_mut::<mad::Dreq>().filter(|_| self.fault == "wrong_qpn") {
            dreq.set_remote_qpn(QPN);
        }
        let deaf = match (self.fault, kind) {
            ("rtu", Kind::Rtu) | ("mra", Kind::Mra) | ("disconnect", Kind::Dreq) => true,
            ("withdrawal", Kind::Rej) => mad.remote_comm_id() == CommId::UNKNOWN,
            ("rejected_rep", Kind::Rej) => mad.remote_comm_id() != CommId::UNKNOWN,
            ("repeated_dreq", Kind::Dreq) => repeat,
            ("first_packet_lost", Kind::Req) => !repeat,
            ("unknown_dreq", Kind::Dreq) => !known,
            ("reserved_bits", Kind::Req) => bytes[28] != 0,
            _ => false,
        };
        (!deaf).then_some(mad)
    }

    fn outgoing(&mut self, mut mad: Mad) -> Option<Mad> {
        let first = mad.kind() == Kind::Rep && self.accepted.insert(mad.local_comm_id());
        match (self.fault, mad.kind()) {
            ("handshake", Kind::Rep) => {
                _ = mad.get_mut::<mad::Rep>()?.set_local_comm_id(CommId::UNKNOWN)
            }
            ("tid", _) => _ = mad.set_tid(0),
            ("unknown_service", Kind::Rej) => {
                _ = mad.get_mut::<mad::Rej>()?.set_reason(mad::RejectReason::CONSUMER)
            }
            ("lost_rtu", Kind::Rep) if !first => return None,
            _ => {}
        }
        Some(mad)
    }

    fn serve(mut self, mut udp: Udp, over: &AtomicBool) -> Manager {
        let (mut manager, start) = (Manager::new(Config::default(), 1), std::time::Instant::now());
        manager.listen(&ListenParams::new(ServiceId::tcp(7471))).unwrap();
        // One more turn after the end, for the last goodbye.
        let mut last_turns = 3;
        while last_turns > 0 {
            last_turns -= u8::from(over.load(Ordering::Relaxed));
            udp.wait(Some(Duration::from_millis(5))).unwrap();
            let now = Instant::ORIGIN + start.elapsed();
            udp.receive(&mut |route, bytes| {
                self.incoming(*bytes)
                    .iter()
                    .for_each(|mad| manager.handle_mad(now, route, mad.as_bytes()))
            })
            .unwrap();
            manager.handle_timeout(now);
            while let Some(event) = manager.poll_event() {
                match event.kind {
                    EventKind::Request => {
                        _ = manager.accept(now, event.cid, &AcceptParams::new(QPN));
                    }
                    EventKind::Ended(_) => manager.destroy(now, event.cid).unwrap(),
                    _ => {}
                }
            }
            while let Some(datagram) = manager.poll_transmit() {
                let mad = self.outgoing(*Mad::parse(datagram.mad()).unwrap());
                mad.iter().for_each(|mad| {
                    udp.send(&[Datagram::new(*datagram.route(), mad.as_bytes())]).unwrap()
                });
            }
        }
        manager
    }
}

/// Runs one case against a peer with `fault`, and gives what it printed and the peer's manager.
fn against(fault: &'static str, case: &str) -> (Ran, Manager) {
    let udp = UdpOptions::new()
        .port(0)
        .verify_icrc(fault != "bad_icrc")
        .bind(free_socket().0.parse().unwrap())
        .unwrap();
    let (address, over) = (udp.local_addr(), AtomicBool::new(false));
    thread::scope(|scope| {
        let peer = scope.spawn(|| {
            Broken { fault, seen: HashSet::new(), accepted: HashSet::new() }.serve(udp, &over)
        });
        let ran = run(&format!(
            "check {}:7471 --udp-port {} --case {case} --json",
            address.ip(),
            address.port()
        ));
        over.store(true, Ordering::Relaxed);
        (ran, peer.join().unwrap())
    })
}

fn case_names() -> Vec<&'static str> {
    let listed = run("check 127.0.0.1:1 --case none").stderr.leak();
    listed.trim().rsplit_once("choose from ").unwrap().1.split(", ").collect()
}

#[test]
fn each_case_fails_against_its_own_fault_and_otherwise_passes_and_closes_what_it_opened() {
    let names = case_names();
    assert!(names.len() >= 12);
    thread::scope(|scope| {
        for name in names {
            scope.spawn(move || {
                let (broken, _) = against(name, name);
                broken.complains(1, "1 case failed");
                assert!(
                    ["sent", "expected", "got"]
                        .iter()
                        .all(|key| broken.lines()[0][key].is_string()),
                    "{broken:?}"
                );

                let (sound, mut manager) = against("none", name);
                assert_eq!(sound.json()[0]["result"], "pass");
                // Only timewait may be left, which ends with no message.
                let sent = manager.counters().clone();
                manager.handle_timeout(Instant::ORIGIN + Duration::from_secs(3600));
                assert!(
                    manager.is_idle() && *manager.counters() == sent,
                    "{name} left {manager:?}"
                );
            });
        }
    });
}

#[test]
fn a_lost_first_packet_fails_nothing() {
    assert_eq!(against("first_packet_lost", "handshake").0.json()[0]["result"], "pass");
}

#[test]
fn cepctl_listen_passes_and_the_evidence_is_kept() {
    let ((_server, address), pcap) = (listener(""), tempfile::NamedTempFile::new().unwrap());
    let checked = run(&format!("check {address} --pcap {}", pcap.path().display()));
    assert!(
        checked.status == 0
            && checked.stdout.contains("Linux's behaviour")
            && checked.stdout.ends_with("0 failed, 0 skipped\n"),
        "{checked:?}"
    );
    let messages = Ran::of(cepctl("decode --json").arg(pcap.path())).lines();
    assert_eq!(messages.iter().filter(|message| message["icrc"] == "bad").count(), 1);
}
