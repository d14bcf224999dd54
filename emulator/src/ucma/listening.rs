//! The managers' listeners. Each adapter has a pair for every port on which some ID listens.
//!
//! A port keeps them for a while after its last ID. perftest stops listening and listens again while
//! its peer is already connecting. Our calls take longer than the kernel's, so it would lose that
//! race here. A request to such a port is therefore held for a moment before it is refused.

use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;
use std::time::Duration;

use rdma_cep::mad::{Kind, RejectReason};
use rdma_cep::{Cid, Instant, ListenParams, State};

use super::abi::IdKey;
use super::abi::address::{Address, service_id};
use super::host::{Adapter, AdapterKey, Host};
use super::id::Stage;
use super::ports::Port;
use super::{Cm, Device, Milestone};
use crate::refusal::{Result, refusal};

/// For how long after its last listener a port holds requests, and how long it holds each.
const PORT_GRACE: Duration = Duration::from_secs(10);
const REQUEST_GRACE: Duration = Duration::from_millis(500);
const MAX_IDLE_PORTS: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Listeners {
    /// For each adapter, the listener for REQs and the one for SIDR_REQs.
    of_port: BTreeMap<Port, Vec<(AdapterKey, [Cid; 2])>>,
    /// The ports on which no ID listens any more, and until when each is kept.
    idle: BTreeMap<Port, Instant>,
    /// Oldest first. The listeners' backlogs bound them.
    held: VecDeque<(Adapter, Cid, Instant)>,
}

fn listen_on(
    host: &mut impl Host,
    adapter: AdapterKey,
    (space, port): Port,
) -> (AdapterKey, [Cid; 2]) {
    let manager = host.manager(adapter).1;
    let mut listen =
        |lookups| manager.listen(&ListenParams::new(service_id(space, port)).lookups(lookups));
    (
        adapter,
        [false, true].map(|lookups| listen(lookups).expect("a port has one pair of listeners")),
    )
}

impl<H: Host> Cm<'_, H> {
    pub(super) fn listen(&mut self, key: IdKey) -> Result<()> {
        if self.id(key).stage != Stage::Bound {
            self.bind(key, Address::Ip((Ipv4Addr::UNSPECIFIED, 0).into()))?;
        }
        let port = self.id(key).port.ok_or_else(|| refusal!(INVAL, "the ID has no port"))?;
        if self.id(key).reuses_address {
            self.check_sharing(key, port, false)?;
        }
        let on_each =
            || self.device.adapters.iter().map(|it| listen_on(self.host, it.key, port)).collect();
        self.device.listeners.of_port.entry(port).or_insert_with(on_each);
        self.listeners.idle.remove(&port);
        let id = self.id(key);
        (id.stage, id.reuses_address) = (Stage::Listening, false);
        self.note_milestone(Milestone::Listening, key);
        for (adapter, cid, due) in std::mem::take(&mut self.listeners.held) {
            let is_withdrawn =
                self.host.manager(adapter.key).1.state(cid) != Ok(State::ReqReceived);
            if is_withdrawn || !self.pass_to_listener(adapter, cid, Kind::Req) {
                self.listeners.held.push_back((adapter, cid, due));
            }
        }
        Ok(())
    }

    /// An ID that listened on `port` has left it.
    pub(super) fn stop_listening(&mut self, port: Port) {
        if !self.ports.holders(port).any(|other| self.ids[&other].stage == Stage::Listening) {
            let has_room = self.listeners.idle.len() < MAX_IDLE_PORTS;
            let grace = if has_room { PORT_GRACE } else { Duration::ZERO };
            self.device.listeners.idle.insert(port, self.host.now() + grace);
        }
    }

    pub(super) fn listen_on_new_adapter(&mut self, adapter: AdapterKey) {
        for (&port, listeners) in &mut self.device.listeners.of_port {
            listeners.push(listen_on(self.host, adapter, port));
        }
    }

    pub(super) fn forget_listeners_of(&mut self, adapter: AdapterKey) {
        for listeners in self.listeners.of_port.values_mut() {
            listeners.retain(|it| it.0 != adapter);
        }
        self.listeners.held.retain(|it| it.0.key != adapter);
    }

    pub(super) fn hold_request(&mut self, adapter: Adapter, cid: Cid) {
        self.device.listeners.held.push_back((adapter, cid, self.host.now() + REQUEST_GRACE));
    }

    pub(super) fn end_graces(&mut self, now: Instant) {
        while let Some(&(adapter, cid, _)) =
            self.listeners.held.front().filter(|(.., due)| *due <= now)
        {
            self.listeners.held.pop_front();
            self.refuse(adapter.key, cid, Kind::Req, RejectReason::INVALID_SERVICE_ID);
        }
        let Listeners { idle, of_port, .. } = &mut self.device.listeners;
        idle.retain(|port, &mut due| {
            for (adapter, cids) in
                (due <= now).then(|| of_port.remove(port)).flatten().unwrap_or_default()
            {
                let (now, manager) = self.host.manager(adapter);
                for cid in cids {
                    manager.destroy(now, cid).expect("a port holds its listeners");
                }
            }
            now < due
        });
    }
}

impl Device {
    /// When [`react`](Cm::react) has a request to refuse, or a resolution to give up.
    pub fn deadline(&self) -> Option<Instant> {
        let held = self.listeners.held.front().map(|&(.., due)| due);
        held.into_iter().chain(self.resolving.first().map(|&(due, _)| due)).min()
    }
}
