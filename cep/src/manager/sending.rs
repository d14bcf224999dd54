//! Queueing messages.
//!
//! A repeat that finds the send queue full is dropped, since another will follow. A first message is
//! never dropped. If the queue is reserved and so cannot grow, the CEP owes the message, and
//! composes it when there is room.

use rdma_mad::{Mad, Rej, Route};

use super::Manager;
use super::effects::Arrival;
use crate::connection::machine::Outgoing;
use crate::values::cid::Slot;
use crate::{Counter, Counters};

impl Manager {
    /// Sends a message for the first time, by the CEP's own route unless it answers one that came
    /// by another.
    pub(super) fn send(&mut self, slot: Slot, message: Outgoing, route: Option<&Route>) {
        if self.outbox.must_wait() {
            return self.outbox.owe(&mut self.ceps[slot].owed, message.kind());
        }
        self.queue(slot, message, route);
    }

    fn queue(&mut self, slot: Slot, message: Outgoing, route: Option<&Route>) {
        let cep = &self.ceps[slot].cep;
        let composed;
        let mad = match cep.written(&self.messages, message) {
            Some(written) => written,
            None => {
                composed =
                    cep.compose(message, cep.answered_by(&self.messages, message), &self.settings);
                &composed
            }
        };
        count_sent(&mut self.counters, mad);
        let back = route.map(|route| cep.route_back(route));
        self.outbox.push(back.as_ref().unwrap_or(&cep.route), mad);
    }

    /// Sends what the timer asks for, or the answer to a repeat that has arrived.
    pub(super) fn send_again(
        &mut self,
        slot: Slot,
        message: Outgoing,
        arrival: Option<Arrival<'_>>,
        is_repeat: bool,
    ) {
        let cep = &self.ceps[slot].cep;
        let answered = arrival.map(|arrival| arrival.mad);
        let written = cep.written(&self.messages, message).filter(|_| is_repeat).copied();
        let mut mad = written.unwrap_or_else(|| cep.compose(message, answered, &self.settings));
        mad.set_tid(answered.unwrap_or(&mad).tid());
        let route = arrival.map_or(cep.route, |arrival| cep.route_back(arrival.route));
        self.send_if_room(&route, &mad, is_repeat);
    }

    /// Sends a message that peers or timers can ask for without end. If there is no room, the next
    /// repeat makes up for the loss.
    pub(super) fn send_if_room(&mut self, route: &Route, mad: &Mad, is_repeat: bool) {
        if self.is_outbox_full() {
            return self.counters.count(Counter::SendQueueFull);
        }
        count_sent(&mut self.counters, mad);
        self.counters.add(Counter::Retry(mad.kind()), is_repeat.into());
        if let Some(datagram) = self.outbox.push(route, mad).filter(|_| is_repeat) {
            *datagram = datagram.repeated();
        }
    }

    /// Moves owed messages into the send queue, for as long as it has room.
    #[inline]
    pub(super) fn queue_owed(&mut self) {
        while let Some(slot) = self.outbox.next_debtor(self.ceps.capacity()) {
            if self.ceps.get(slot).is_some_and(|entry| !entry.owed.is_empty()) {
                self.queue_first_owed(slot);
            } else {
                self.outbox.pass_over();
            }
        }
    }

    #[cold]
    fn queue_first_owed(&mut self, slot: Slot) {
        use Outgoing::*;
        let entry = &mut self.ceps[slot];
        // This is the order in which one CEP can send them. An MRA is never owed: `delay` fails instead.
        let messages =
            [Req, SidrReq, Rep, Rtu, Lap, Apr, entry.cep.machine.rej(), Dreq, Drep, SidrRep];
        let first = messages.into_iter().find(|it| self.outbox.settle(&mut entry.owed, it.kind()));
        self.queue(slot, first.expect("no other kind is owed"), None);
        self.update_tables(slot);
    }

    pub(super) fn is_outbox_full(&self) -> bool {
        self.outbox.len() >= self.settings.config.max_queued_datagrams || self.outbox.must_wait()
    }
}

fn count_sent(counters: &mut Counters, mad: &Mad) {
    counters.count(Counter::Tx(mad.kind()));
    if let Some(rej) = mad.get::<Rej>() {
        counters.count(Counter::rej_tx(rej.reason()));
    }
}
