//! When a QP is lent to its process for the direct path, and taking over from that again.

use std::rc::Rc;

use rdma_cep::Qpn;
use rdma_qp::{Access, Completion, Service, State, Status};

use super::Verbs;
use super::command::Handle;
use super::happening::Happening;
use super::loans::{Borrower, Lent};
use super::queue_pair::QueuePair;
use super::queues::{Tally, Traffic};
use super::work;
use crate::abi::loan::End;
use crate::abi::protocol::ChannelKey;
use crate::abi::ring::Place;

impl QueuePair {
    /// Whether a message of this QP would simply arrive at `peer` now.
    fn reaches(&self, peer: &Self) -> bool {
        let (ours, theirs) = (self.qp.attributes(), peer.qp.attributes());
        let ends = |path: &rdma_cep::mad::Path| [path.local_gid(), path.remote_gid()];
        self.qp.state() == State::ReadyToSend
            && self.qp.service() != Service::Ud
            && self.qp.service() == peer.qp.service()
            && peer.qp.is_answering()
            && (self.peer(), peer.peer()) == (peer.queues.qpn, self.queues.qpn)
            && ends(&ours.path) == ends(&theirs.path.reversed())
            && ours.path_mtu == theirs.path_mtu
            && self.qp.psns()[0] == peer.qp.psns()[1]
            && self.qp.has_no_work()
            && peer.qp.owes_nothing()
    }

    fn write_end(&self, end: &End, cq: Place) {
        end.qpn.put(self.queues.qpn.get().into());
        end.domain.put(self.queues.domain.handle.into());
        end.cq.put(cq.0);
    }
}

impl Lent {
    /// What the borrower has carried.
    pub(super) fn tally(&self) -> Tally {
        Tally { messages: self.loan().messages.get(), bytes: self.loan().bytes.get() }
    }

    /// What that adds to the traffic of the QP, and of its peer.
    pub(super) fn traffic(&self) -> [Traffic; 2] {
        // The program can write these, so they are cut to keep the sums from overflowing.
        let [sends, receives] =
            self.loan().sends_and_receives.each_ref().map(|count| count.get() % (1 << 40));
        [
            Traffic {
                requests: self.tally(),
                sends_and_receives: [sends, 0],
                ..Traffic::default()
            },
            Traffic {
                served: self.tally(),
                sends_and_receives: [0, receives],
                ..Traffic::default()
            },
        ]
    }
}

impl Verbs {
    /// Allows or forbids the direct path. Once it is forbidden, every message goes as packets.
    pub fn allow_direct_path(&mut self, is_allowed: bool) {
        self.lends = is_allowed;
        if !is_allowed {
            self.recall_where(|_| true);
        }
    }

    /// Lends the QPs that have just finished their work. No packet may be under way.
    pub fn lend_idle_qps(&mut self) {
        while let Some(qpn) = self.candidates.pop() {
            if self.lends && !self.common.loans.all.contains_key(&qpn) {
                self.lend(qpn);
            }
        }
    }

    fn lend(&mut self, qpn: Qpn) -> Option<()> {
        let pair = self.qps.get(&qpn).filter(|pair| !pair.is_never_lent)?;
        let peer = self
            .qps
            .get(&pair.peer())
            .filter(|peer| pair.reaches(peer) && pair.owner.user == peer.owner.user)?;
        let (own, theirs) = (&pair.queues, &peer.queues);
        let has_gids = [pair, peer]
            .iter()
            .all(|it| self.devices[it.queues.device].has(it.qp.attributes().path.local_gid()));
        let joins = |key| {
            self.contexts[key].processes.values().any(|it| it.memory.page().is_joined.get() != 0)
        };
        let contexts = [pair.context, peer.context];
        if !has_gids
            || !contexts.iter().all(joins)
            || own.send_cq.has_waiting()
            || theirs.receive_cq.has_waiting()
        {
            return None;
        }
        let lent = Lent {
            peer: theirs.qpn,
            contexts,
            sends: Rc::clone(&own.sends),
            own_cq: Rc::clone(&own.send_cq.memory.borrow()),
            receives: Rc::clone(&theirs.receives.memory.borrow()),
            peer_cq: Rc::clone(&theirs.receive_cq.memory.borrow()),
            is_undone: false,
            is_revoked: false,
        };
        let (terms, attributes) = (&lent.loan().terms, pair.qp.attributes());
        pair.write_end(&terms.own, lent.own_cq.place);
        peer.write_end(&terms.peer, lent.peer_cq.place);
        terms.peer_file.put(self.contexts[&peer.context].rings.file.number());
        terms.receives.put(lent.receives.place.0);
        terms.receives_domain.put(theirs.receives.domain.handle.into());
        let may_read = pair.qp.service() == Service::Rc
            && attributes.max_rd_atomic > 0
            && peer.qp.attributes().max_dest_rd_atomic > 0;
        terms.access.put(
            (if may_read { theirs.access } else { theirs.access - Access::REMOTE_READ })
                .bits()
                .into(),
        );
        terms.signals_all.put(pair.signals_all.into());
        terms.mtu.put(attributes.path_mtu.bytes()? as u64);
        lent.loan().open();
        self.common.loans.all.insert(qpn, lent);
        Some(())
    }

    /// The context of the peer that a QP is lent for, whose files its process may therefore map.
    pub fn peer_context(&self, channel: ChannelKey, qp: Handle) -> Option<ChannelKey> {
        let qpn = self.contexts.get(&channel)?.qps.get(qp as usize)?;
        Some(self.common.loans.all.get(qpn)?.contexts[1])
    }

    /// Returns once no copy that began before now can touch a context.
    pub(super) fn await_copies(&mut self, channel: ChannelKey) {
        self.recall_where(|lent| {
            lent.contexts.contains(&channel) && lent.loan().borrower().is_some()
        });
    }

    pub(super) fn recall_where(&mut self, is_wanted: impl Fn(&Lent) -> bool) {
        let wanted = self.common.loans.all.iter().filter(|(_, lent)| is_wanted(lent));
        for qpn in wanted.map(|(qpn, _)| *qpn).collect::<Vec<_>>() {
            self.recall(qpn);
        }
    }

    /// Recalls the loan of a QP, and the one through which its peer reaches it.
    pub(super) fn recall_both_ways(&mut self, qpn: Qpn) {
        self.recall(qpn);
        let peer = self.qps[&qpn].peer();
        if self.common.loans.all.get(&peer).is_some_and(|lent| lent.peer == qpn) {
            self.recall(peer);
        }
    }

    /// Takes the counts of the loans that were closed to get at an index.
    pub(super) fn settle_evictions(&mut self) {
        while let Some(qpn) = self.common.loans.evicted.pop() {
            self.recall(qpn);
        }
    }

    /// Raises the events that a QP's direct path has set off. The peer's comes first, since the next
    /// message mostly waits for it, and whoever is woken may take the server's core.
    pub(super) fn raise_owed_events(&self, qpn: Qpn) {
        let peer = self.common.loans.all.get(&qpn).map(|lent| lent.peer);
        if let Some(peer) = peer.and_then(|peer| self.qps.get(&peer)) {
            peer.queues.receive_cq.raise_owed_event();
        }
        if let Some(pair) = self.qps.get(&qpn) {
            pair.queues.send_cq.raise_owed_event();
        }
    }

    /// Closes a QP's loan, and brings both QPs up to date. A borrower that is away keeps the QP's own
    /// send queue, and rings the doorbell when it goes on.
    pub(super) fn recall(&mut self, qpn: Qpn) {
        let Some(borrower) = self.common.loans.close(qpn) else { return };
        self.raise_owed_events(qpn);
        if borrower == Borrower::Away {
            return;
        }
        let lent = self.common.loans.all.remove(&qpn).expect("it has just been closed");
        let (loan, [own, theirs]) = (lent.loan(), lent.traffic());
        let next_psn = self.qps.get(&qpn).map(|pair| pair.qp.psns()[0]);
        // A peer that has been reset since does not share the sequence any more.
        if let Some(peer) = self
            .qps
            .get_mut(&lent.peer)
            .filter(|it| it.peer() == qpn && Some(it.qp.psns()[1]) == next_psn)
        {
            peer.qp.skip_received(loan.packets.get(), theirs.served.messages);
            peer.queues.traffic.add(&theirs);
        }
        let Some(pair) = self.qps.get_mut(&qpn) else { return };
        pair.qp.skip_sent(loan.packets.get());
        pair.queues.traffic.add(&own);
        if let errno @ 1.. = loan.forbidden.get() as i32 {
            pair.is_never_lent = true;
            self.common.happenings.push(Happening::DirectPathForbidden { qpn, errno });
        }
        if borrower == Borrower::Dead {
            // Nobody can say whether its last message has arrived.
            pair.queues.must_fail = true;
        } else if let Some(slot) = lent.sends.work().peek(0).filter(|_| loan.owes_completion()) {
            let device = &self.devices[pair.queues.device].description;
            let request = work::request(slot, device, &pair.queues.domain, pair.signals_all);
            let len = request.data.len() as u32;
            pair.queues.sends_taken += 1;
            pair.queues.finish(
                Completion {
                    len,
                    ..Completion::new(request.id, request.operation.kind(), Status::Success)
                },
                &mut self.common,
            );
        }
        if pair.queues.must_fail || pair.queues.sends.work().count() > 0 {
            self.wake(self.last_time, qpn);
        }
    }
}
