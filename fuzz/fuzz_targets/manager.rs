//! Calls, packets and time in any order. Packets are the managers' own, damaged and misdirected,
//! so that they have real comm IDs. In the end, every table must empty.
#![no_main]

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use arbitrary::Arbitrary;
use rdma_cep::mad::{AprStatus, Kind, Lid, PKey, Path, Route, ServiceId, TimeExponent};
use rdma_cep::*;

#[derive(Debug, Arbitrary)]
enum Action {
    Listen {
        lookups: bool,
    },
    Connect {
        qpn: u8,
        timeout: Option<u8>,
    },
    Resolve,
    Call {
        which: u8,
        call: u8,
        len: u8,
    },
    /// A packet that was sent, counted back from the newest.
    Deliver {
        age: u8,
        damage: Option<(u8, u8)>,
        kind: Option<u8>,
        stranger: bool,
    },
    Poll,
    Wait {
        exponent: u8,
    },
}

fn ip(host: usize) -> IpAddr {
    [192, 0, 2, host as u8].into()
}

fn path(from: usize, to: usize) -> Path {
    let [local, remote] = [from, to].map(|host| Lid::new(host as u16 + 1));
    *Path::default()
        .set_local_lid(local)
        .set_remote_lid(remote)
        .set_local_gid(ip(from).into())
        .set_remote_gid(ip(to).into())
}

struct Host {
    manager: Manager,
    cids: Vec<Cid>,
    ended: BTreeSet<Cid>,
    sent: Vec<[u8; 256]>,
}

impl Host {
    fn poll(&mut self) {
        self.sent.extend(
            std::iter::from_fn(|| self.manager.poll_transmit()).map(|datagram| *datagram.mad()),
        );
        while let Some(Event { cid, kind, .. }) = self.manager.poll_event() {
            assert!(self.manager.get_pdata(cid).is_ok(), "an event followed destroy");
            assert_eq!(self.ended.contains(&cid), kind == EventKind::TimewaitExit, "{kind:?}");
            match kind {
                EventKind::Request | EventKind::Lookup => self.cids.push(cid),
                EventKind::Ended(_) => drop(self.ended.insert(cid)),
                _ => {}
            }
        }
    }

    fn call(
        &mut self,
        now: Instant,
        cid: Cid,
        call: u8,
        pdata: &[u8],
        alternate: &Path,
    ) -> Result<(), CallError> {
        let (manager, qpn) = (&mut self.manager, Qpn::masked(pdata.len() as u32 % 4));
        match call % 12 {
            0 => manager.accept(now, cid, &AcceptParams::new(qpn).pdata(pdata)),
            1 => manager.confirm(now, cid, pdata),
            2 => manager.reject(now, cid, &RejectParams::new().pdata(pdata)),
            3 => manager.delay(now, cid, TimeExponent::masked(pdata.len() as u8), pdata),
            4 => manager.notify_established(now, cid),
            5 => manager.disconnect(now, cid, pdata),
            6 => manager.answer(now, cid, &AnswerParams::resolved(qpn).pdata(pdata)),
            7 => manager.propose_path(now, cid, alternate, pdata),
            8 => manager.answer_path(now, cid, AprStatus::SUCCESS, pdata),
            9 => manager.migrate(now, cid),
            10 => manager
                .qp_attrs(cid, QpStage::ReadyToReceive)
                .and(manager.service_id(cid))
                .map(drop),
            _ => manager.destroy(now, cid),
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: (bool, bool, Vec<(bool, Action)>)| {
    let (tight, infiniband, actions) = input;
    let mut config = Config::default();
    if tight {
        (config.window, config.backlog, config.max_half_open, config.max_timewait) = (1, 2, 3, 1);
        (config.max_queued_events, config.max_queued_datagrams, config.max_connections) = (3, 3, 6);
    }
    let route = |from, to| {
        if infiniband {
            Route::infiniband(&path(from, to), PKey::DEFAULT)
        } else {
            Route::ip(ip(from), ip(to))
        }
    };
    let mut hosts = [1, 2].map(|seed| Host {
        manager: Manager::new(config.clone(), seed),
        cids: vec![],
        ended: BTreeSet::new(),
        sent: vec![],
    });
    let (mut now, service) = (Instant::ORIGIN, ServiceId::tcp(1));

    for (side, action) in actions {
        let (here, there) = (usize::from(side), usize::from(!side));
        let [host, peer] = hosts.get_disjoint_mut([here, there]).unwrap();
        let target = match infiniband {
            true => Target::infiniband(path(here, there), PKey::DEFAULT, service),
            false => Target::roce(route(here, there), service)
                .ip_header(mad::IpCmHeader::new(SocketAddr::new(ip(here), 1), ip(there))),
        };
        match action {
            Action::Listen { lookups } => {
                host.cids.extend(host.manager.listen(&ListenParams::new(service).lookups(lookups)))
            }
            Action::Connect { qpn, timeout } => {
                let params = ConnectParams::new(Qpn::masked(u32::from(qpn) % 4));
                let params = timeout
                    .map_or(params, |seconds| params.timeout(Duration::from_secs(seconds.into())));
                host.cids.extend(host.manager.connect(now, &target, &params));
            }
            Action::Resolve => {
                host.cids.extend(host.manager.resolve(now, &target, &ResolveParams::new()))
            }
            Action::Call { which, call, len } => {
                let Some(&cid) = host.cids.iter().rev().nth(usize::from(which) % 4) else {
                    continue;
                };
                let _ =
                    host.call(now, cid, call, &[1; 255][..len.into()], &path(here + 2, there + 2));
            }
            Action::Deliver { age, damage, kind, stranger } => {
                let Some(mut mad) = peer.sent.iter().rev().nth(usize::from(age) % 8).copied()
                else {
                    continue;
                };
                damage.into_iter().for_each(|(offset, bits)| mad[usize::from(offset)] ^= bits);
                kind.into_iter().for_each(|kind| {
                    mad[17] = Kind::ALL[usize::from(kind) % Kind::ALL.len()] as u8
                });
                host.manager.handle_mad(
                    now,
                    &route(here, if stranger { there + 2 } else { there }),
                    &mad,
                );
            }
            Action::Poll => host.poll(),
            Action::Wait { exponent } => {
                now = now + TimeExponent::masked(exponent).duration();
                host.manager.handle_timeout(now);
            }
        }
    }

    for host in &mut hosts {
        host.poll();
        host.cids.iter().for_each(|&cid| _ = host.manager.destroy(now, cid));
        while let Some(due) = host.manager.poll_timeout() {
            host.manager.handle_timeout(due);
        }
        host.poll();
        assert!(host.manager.is_idle(), "{:?}", host.manager);
    }
});
