//! Checking every table against the CEPs, in debug builds.

use super::Manager;
use super::tables::footprint::Footprint;
use crate::State;

impl Manager {
    /// An audit reads everything, so after each step of a large simulation it would take too long.
    #[cfg(feature = "sim")]
    pub(crate) fn audit_if_small(&self) {
        if self.ceps.capacity() <= 64 {
            self.audit();
        }
    }

    /// Panics unless each table's invariant holds.
    pub(super) fn audit(&self) {
        let entries = || self.ceps.iter().map(|(_, entry)| entry);
        self.ceps.audit();
        self.messages.audit(entries().map(|entry| &entry.cep.history));
        self.peers.audit(entries().map(|entry| (entry.peer, entry.footprint)));
        self.listeners.audit(|listener| {
            let taken = entries().filter(|entry| entry.listener == Some(listener));
            taken
                .filter(|entry| {
                    matches!(entry.cep.machine.state(), State::ReqReceived | State::SidrReqReceived)
                })
                .count()
        });
        self.events.audit(&self.ceps);

        let awaiting = self.ceps.iter().filter(|(_, entry)| entry.cep.machine.awaited().is_some());
        self.windows.audit(awaiting.map(|(slot, entry)| (slot, entry.peer)));
        let lingering =
            self.ceps.iter().filter(|(_, it)| it.footprint.contains(Footprint::LINGERING));
        self.windows.audit_lingering(lingering.map(|(slot, _)| slot));
        self.outbox.audit(entries().map(|entry| entry.owed));
        let mut running = 0;
        for (slot, entry) in self.ceps.iter() {
            let machine = entry.cep.machine;
            let lingers = machine.is_over() && machine.takes_messages();
            let needs_timer = machine.awaited().is_some() || lingers;
            assert_eq!(self.timers.get(slot).is_some(), needs_timer, "{machine:?}");
            assert!(
                !machine.is_destroyed()
                    || lingers
                    || machine.state() == State::DreqSent
                    || !entry.owed.is_empty()
            );
            running += usize::from(needs_timer);
        }
        self.timers.audit(running);

        let watched = self.ceps.iter().filter(|(_, entry)| {
            self.settings.config.keepalive.is_some()
                && entry.cep.machine.state() == State::Established
        });
        self.watches.audit(watched.map(|(slot, entry)| (entry.peer.slot(), slot)));
    }
}
