//! Applications on a simulated network, and the invariants that they watch.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};

use rdma_cep::mad::{AprStatus, Kind, Path, ServiceId, TimeExponent};
use rdma_cep::sim::{Faults, Host, Network};
use rdma_cep::*;

const PORT: u16 = 7471;

macro_rules! calls {
    ($($name:ident)*) => {
        #[derive(Debug, Clone, Copy)]
        pub(crate) enum Call { $($name,)* }

        impl Call {
            pub(crate) const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

calls!(Accept Confirm Reject Delay Notify Disconnect ProposePath AnswerPath Migrate Destroy);

/// A CEP that the application holds. Its QPN is unique in the world.
struct Held {
    qpn: Qpn,
    finals: usize,
}

/// What one side's QP was given: the PSNs to send and expect, and the reads to make and serve.
type Settled = (Option<mad::Psn>, Option<mad::Psn>, Option<u8>, Option<u8>);

pub(crate) struct World {
    pub(crate) network: Network,
    pub(crate) hosts: Vec<Host>,
    held: BTreeMap<(Host, Cid), Held>,
    /// By our QPN and the peer's.
    settled: HashMap<(Qpn, Qpn), Settled>,
    last_qpn: u32,
    pub(crate) agreed: usize,
}

fn ip(index: usize) -> IpAddr {
    [192, 0, 2, index as u8 + 1].into()
}

/// Full-length private data that names its sender and its message.
fn words(qpn: Qpn, kind: Kind) -> Vec<u8> {
    let len = if kind == Kind::Req { 56 } else { kind.pdata_len() };
    (qpn.get() | (kind as u32) << 24).to_be_bytes().into_iter().cycle().take(len).collect()
}

impl World {
    pub(crate) fn new(seed: u64, hosts: usize, config: &Config, faults: Faults) -> Self {
        let mut network = Network::new(seed);
        network.set_faults(faults);
        let hosts: Vec<_> =
            (0..hosts).map(|index| network.add_host(ip(index), config.clone())).collect();
        let (held, settled) = Default::default();
        let mut world = Self { network, hosts, held, settled, last_qpn: 1, agreed: 0 };
        world.hosts.clone().into_iter().for_each(|host| world.listen(host));
        world
    }

    fn listen(&mut self, host: Host) {
        self.network.manager_mut(host).listen(&ListenParams::new(ServiceId::tcp(PORT))).unwrap();
    }

    pub(crate) fn restart(&mut self, host: Host) {
        self.network.restart(host);
        self.held.retain(|(owner, _), _| *owner != host);
        self.listen(host);
    }

    fn next_qpn(&mut self) -> Qpn {
        self.last_qpn += 1;
        Qpn::masked(self.last_qpn)
    }

    pub(crate) fn connect(&mut self, from: usize, to: usize, timeout: Option<std::time::Duration>) {
        let (qpn, host, now) = (self.next_qpn(), self.hosts[from], self.network.now());
        let (pdata, depth) = (words(qpn, Kind::Req), qpn.get() as u8);
        let params = ConnectParams::new(qpn)
            .pdata(&pdata)
            .initiator_depth(depth % 23)
            .responder_resources(depth % 7);
        let target = Target::ip(SocketAddr::new(ip(from), 1), SocketAddr::new(ip(to), PORT));
        match self.network.manager_mut(host).connect(
            now,
            &target,
            &timeout.map_or(params, |time| params.timeout(time)),
        ) {
            Ok(cid) => drop(self.held.insert((host, cid), Held { qpn, finals: 0 })),
            Err(error) => assert!(matches!(error, CallError::Busy(_))),
        }
    }

    /// The CEP that `choice` picks, if any is held.
    pub(crate) fn pick(&self, choice: usize) -> Option<(Host, Cid)> {
        self.held.keys().nth(choice % self.held.len().max(1)).copied()
    }

    pub(crate) fn call(&mut self, (host, cid): (Host, Cid), call: Call) {
        let (now, qpn) = (self.network.now(), self.held[&(host, cid)].qpn);
        let manager = self.network.manager_mut(host);
        let route = manager.route(cid).unwrap();
        let path = *Path::default().set_local_gid(route.local_gid).set_remote_gid(route.remote_gid);
        let goodbye =
            if manager.state(cid) == Ok(State::DreqReceived) { Kind::Drep } else { Kind::Dreq };
        let result = match call {
            Call::Accept => {
                manager.accept(now, cid, &AcceptParams::new(qpn).pdata(&words(qpn, Kind::Rep)))
            }
            Call::Confirm => manager.confirm(now, cid, &words(qpn, Kind::Rtu)),
            Call::Reject => {
                manager.reject(now, cid, &RejectParams::new().pdata(&words(qpn, Kind::Rej)))
            }
            Call::Delay => {
                manager.delay(now, cid, TimeExponent::masked(21), &words(qpn, Kind::Mra))
            }
            Call::Notify => manager.notify_established(now, cid),
            Call::Disconnect => manager.disconnect(now, cid, &words(qpn, goodbye)),
            Call::ProposePath => manager.propose_path(now, cid, &path, &words(qpn, Kind::Lap)),
            Call::AnswerPath => {
                manager.answer_path(now, cid, AprStatus::SUCCESS, &words(qpn, Kind::Apr))
            }
            Call::Migrate => manager.migrate(now, cid),
            Call::Destroy => {
                self.held.remove(&(host, cid));
                manager.destroy(now, cid)
            }
        };
        assert!(
            matches!(result, Ok(()) | Err(CallError::WrongState { .. } | CallError::Busy(_))),
            "{result:?}"
        );
    }

    /// Checks an event against the invariants.
    pub(crate) fn observe(&mut self, host: Host, Event { cid, kind, .. }: Event) {
        if let EventKind::Request = kind {
            let qpn = self.next_qpn();
            assert!(self.held.insert((host, cid), Held { qpn, finals: 0 }).is_none());
        }
        let held = self.held.get_mut(&(host, cid)).expect("an event followed destroy");
        assert_eq!(
            held.finals,
            usize::from(kind == EventKind::TimewaitExit),
            "{kind:?} is out of order"
        );
        held.finals += usize::from(matches!(kind, EventKind::Ended(_)));

        let manager = self.network.manager_mut(host);
        let rtr = manager.qp_attrs(cid, QpStage::ReadyToReceive).ok();
        let peer = rtr.and_then(|rtr| rtr.dest_qp_num);
        for pdata in Kind::ALL.iter().filter_map(|&kind| manager.get_pdata_of(cid, kind).unwrap()) {
            // The manager's own messages are empty, and an MRA or a REJ may be from a twin that
            // a repeated REQ made.
            let (kind, data) = (pdata.kind(), pdata.data());
            let by_manager = matches!(kind, Kind::Mra | Kind::Rej | Kind::Dreq | Kind::Drep)
                && data.iter().all(|&byte| byte == 0);
            let named = Qpn::masked(u32::from_be_bytes(*data.first_chunk().unwrap()));
            let sender = peer.filter(|_| kind != Kind::Mra).unwrap_or(named);
            assert!(
                by_manager || data == words(sender, kind),
                "{pdata:?} is not what {sender} sent"
            );
        }
        if let (EventKind::Established, Some(rtr), Some(peer)) = (kind, rtr, peer) {
            let rts = manager.qp_attrs(cid, QpStage::ReadyToSend).unwrap();
            let ours = (rts.sq_psn, rtr.rq_psn, rts.max_rd_atomic, rtr.max_dest_rd_atomic);
            match self.settled.remove(&(peer, held.qpn)) {
                Some(theirs) => {
                    assert_eq!(ours, (theirs.1, theirs.0, theirs.3, theirs.2));
                    self.agreed += 1;
                }
                None => drop(self.settled.insert((held.qpn, peer), ours)),
            }
        }
    }

    /// Ends every CEP, lets the network fall quiet, and checks that nothing is left.
    pub(crate) fn finish(&mut self) {
        loop {
            for (key, held) in
                self.held.iter().map(|(key, held)| (*key, held.finals)).collect::<Vec<_>>()
            {
                let calls: &[Call] =
                    if held == 0 { &[Call::Reject, Call::Disconnect] } else { &[Call::Destroy] };
                calls.iter().for_each(|&call| self.call(key, call));
            }
            match self.network.next_event() {
                Some((host, event)) => self.observe(host, event),
                None => break,
            }
        }
        assert!(self.held.is_empty(), "a CEP never had its final event");
        for &host in &self.hosts {
            let manager = self.network.manager_mut(host);
            let counters = manager.counters();
            assert!(manager.is_idle(), "{manager:?}");
            for &kind in Kind::ALL {
                assert!(counters[Counter::Tx(kind)] >= counters[Counter::Retry(kind)]);
                assert!(counters[Counter::Rx(kind)] >= counters[Counter::Dup(kind)]);
            }
            assert_eq!(
                counters[Counter::Tx(Kind::Rej)],
                counters[Counter::RejTxConsumer] + counters[Counter::RejTxOther]
            );
            assert_eq!(
                counters[Counter::Rx(Kind::Rej)],
                counters[Counter::RejRxConsumer] + counters[Counter::RejRxOther]
            );
        }
    }

    pub(crate) fn total(&mut self, counter: Counter) -> u64 {
        self.hosts.iter().map(|&host| self.network.manager_mut(host).counters()[counter]).sum()
    }
}
