//! Noticing that a peer is gone. The protocol has no message for that, but a CM answers any DREQ
//! with a DREP, even one for a connection that it never had.

use core::time::Duration;

use rdma_mad::{CommId, Drep, Dreq, Mad, Route};

use super::Manager;
use super::effects::Arrival;
use super::tables::watches::Probe;
use crate::connection::peer_address::PeerAddress;
use crate::values::cid::Slot;
use crate::{Counter, DisconnectReason, Instant, State};

const MIN_INTERVAL: Duration = Duration::from_millis(10);

impl Manager {
    fn keepalive_interval(&self) -> Duration {
        self.settings.config.keepalive.unwrap_or_default().max(MIN_INTERVAL)
    }

    /// Watches a peer for as long as it has an established CEP. This one was in the state `before`.
    pub(super) fn follow_for_keepalive(&mut self, now: Instant, slot: Slot, before: State) {
        let entry = &self.ceps[slot];
        match (before == State::Established, entry.cep.machine.state() == State::Established) {
            (false, true) => {
                self.watches.add(entry.peer.slot(), slot, now + self.keepalive_interval())
            }
            (true, false) => self.watches.remove(entry.peer.slot(), slot),
            _ => {}
        }
    }

    /// Serves a peer's timer: probes it, probes it again, or ends one of its connections.
    pub(super) fn serve_watch(&mut self, now: Instant, peer: Slot) {
        let probe = self.watches.probe(peer.index()).unwrap_or_else(|| self.new_probe(peer));
        let config = &self.settings.config;
        if probe.transmissions > config.max_cm_retries.get() {
            return self.end_one_behind(now, peer, &probe.route);
        }
        let timeout = config.probe_timeout(self.keepalive_interval());
        // The answer echoes the TID, which so leads back to the peer. No connection has the ID 0.
        let tid = probe.id.get() ^ peer.index() as u32;
        let dreq = Mad::new(tid.into(), Dreq::default().set_local_comm_id(probe.id));
        // A probe that never left says nothing of the peer.
        let transmissions = probe.transmissions + u8::from(!self.is_outbox_full());
        self.counters.count(Counter::KeepaliveProbes);
        self.send_if_room(&probe.route, &dreq, probe.transmissions > 0);
        self.watches.plan(peer, Some(Probe { transmissions, ..probe }), now + timeout);
    }

    fn new_probe(&mut self, peer: Slot) -> Probe {
        let cep = self.watches.ceps_of(peer).next().expect("only a peer with CEPs has a timer");
        let id = CommId::new((self.entropy.draw() as u32).max(1));
        Probe { route: self.ceps[cep].cep.route, id, transmissions: 0 }
    }

    /// Ends one connection along the silent `route`. The timer stays due, for the next.
    fn end_one_behind(&mut self, now: Instant, peer: Slot, route: &Route) {
        // One from another address or partition of ours, or one that has migrated, gets a probe of its own.
        let is_behind = |&slot: &Slot| {
            let own = &self.ceps[slot].cep.route;
            (own.local_gid, own.pkey) == (route.local_gid, route.pkey)
                && PeerAddress::of(own) == PeerAddress::of(route)
        };
        let Some(slot) = self.watches.ceps_of(peer).find(is_behind) else {
            return self.watches.plan(peer, None, now);
        };
        self.counters.count(Counter::KeepaliveEnded);
        let cep = &mut self.ceps[slot].cep;
        cep.disconnect_reason = Some(DisconnectReason::Keepalive);
        let step = cep.machine.lose_peer();
        self.carry_out(now, slot, State::Established, step, None);
    }

    /// Whether a message that has no CEP answers a probe.
    pub(super) fn take_probe_answer(
        &mut self,
        now: Instant,
        Arrival { route, mad }: Arrival<'_>,
    ) -> bool {
        let Some(id) = mad.get().map(Drep::remote_comm_id) else { return false };
        let index = (mad.tid() as u32 ^ id.get()) as usize;
        let is_answer = self.watches.probe(index).is_some_and(|probe| {
            probe.id == id && PeerAddress::of(&probe.route) == PeerAddress::of(route)
        });
        if is_answer {
            if let Some(peer) = self.peers.find(PeerAddress::of(route)) {
                self.peers.note_heard(peer);
            }
            self.watches.plan(Slot::new(index), None, now + self.keepalive_interval());
        }
        is_answer
    }
}
