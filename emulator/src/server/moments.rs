//! Faults that strike at a moment in the life of a connection.

use super::Server;
use crate::faults::transport::Direction;
use crate::faults::{Action, Subject};
use crate::report::LogEntry;
use crate::ucma::abi::response::EventKind;
use crate::ucma::{Entry, Milestone};

impl Server {
    /// Moves the IDs' milestones to the log, and carries out the faults that they and the QPs' packets set off.
    pub(super) fn strike_at_moments(&mut self) {
        for (action, qpn) in std::mem::take(&mut self.cm.host.fabric.strikes) {
            let entry = self.cm.connection_of(qpn).and_then(|key| self.cm.entries(key).next());
            if entry.is_none() && action != Action::RemoveDevice {
                let words = format!("the fault did nothing, since the CM did not connect QP {qpn}");
                self.log.push(LogEntry::Warning(words));
            }
            self.strike(action, entry.as_ref());
        }
        for (milestone, entry) in self.cm.take_milestones() {
            let subject = match milestone {
                Milestone::Listening => Some(Subject::Listening),
                Milestone::Taken(EventKind::Request, _) => Some(Subject::Requested),
                Milestone::Event(EventKind::Established, _) => Some(Subject::Established),
                _ => None,
            };
            for action in
                subject.map(|subject| self.cm.host.faults.strike(subject)).unwrap_or_default()
            {
                self.strike(action, Some(&entry));
            }
            self.log.push(LogEntry::Id(milestone, entry.into()));
        }
    }

    fn strike(&mut self, action: Action, entry: Option<&Entry>) {
        let place = entry.and_then(|entry| entry.id.place);
        match (action, entry.zip(place)) {
            (Action::RemoveDevice, _) => {
                // The software device's addresses go together, and a wildcard is on every adapter.
                let only = place.map(|place| place.adapter.key).filter(|_| self.verbs.is_none());
                self.verbs.iter_mut().for_each(|verbs| verbs.remove());
                let adapters: Vec<_> = self
                    .cm
                    .host
                    .served
                    .keys()
                    .copied()
                    .filter(|key| only.is_none_or(|only| only == *key))
                    .collect();
                adapters.into_iter().for_each(|adapter| self.drop_adapter(adapter));
            }
            (Action::ChangeAddress, Some((_, place))) => {
                self.cm.note_failover(place.interface, None)
            }
            (Action::Disconnect, Some((entry, place))) => {
                let endings = self.cm.endings(entry.key);
                if let (Some((to_us, to_peer)), Some(port)) =
                    (endings, self.cm.host.served.get_mut(&place.adapter.key))
                {
                    port.driver.transport_mut().forge(Direction::In, place.route, &to_us);
                    to_peer.iter().for_each(|mad| {
                        port.driver.transport_mut().forge(Direction::Out, place.route, mad)
                    });
                }
            }
            _ => {}
        }
    }
}
