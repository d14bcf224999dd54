//! Turning the managers' events into those of the IDs.

use rdma_cep::mad::{Kind, Mad, QKey, RejectReason, SidrRep};
use rdma_cep::{DisconnectReason, Outcome, PathError};
use rustix::io::Errno;

use super::abi::IdKey;
use super::abi::response::EventKind;
use super::events::Queued;
use super::host::{Adapter, Host};
use super::id::Stage;
use super::{Cm, Life, Milestone};

impl<H: Host> Cm<'_, H> {
    /// Takes the managers' events and paths, and acts on what is due.
    pub fn react(&mut self) {
        for index in 0..self.adapters.len() {
            self.react_to(self.adapters[index]);
        }
        // This comes last, since a manager would refuse a listener's unpolled requests with another reason.
        let now = self.host.now();
        self.end_graces(now);
        self.resume_resolutions(Some(now));
    }

    fn react_to(&mut self, adapter: Adapter) {
        while let Some((key, path)) = self.host.manager(adapter.key).1.poll_path() {
            let path = path.map_err(|error| match error {
                PathError::NoAnswer | PathError::Busy => Errno::TIMEDOUT,
                PathError::PortDown => Errno::AGAIN,
                _ => Errno::INVAL,
            });
            self.settle_path(key as IdKey, path);
        }
        while let Some(event) = self.host.manager(adapter.key).1.poll_event() {
            use rdma_cep::EventKind::*;
            match (event.kind, self.by_cid.get(&(adapter.key, event.cid)).copied()) {
                (Request, _) if !self.pass_to_listener(adapter, event.cid, Kind::Req) => {
                    self.hold_request(adapter, event.cid)
                }
                (Lookup, _) => _ = self.pass_to_listener(adapter, event.cid, Kind::SidrReq),
                (Reply, Some(key)) => self.post(key, EventKind::Response, 0),
                (Established, Some(key)) => self.on_established(key),
                (Ended(outcome), Some(key)) => self.on_end(key, outcome),
                (TimewaitExit, Some(key)) if self.why_disconnected(key).is_some() => {
                    self.post(key, EventKind::TimewaitExit, 0);
                }
                _ => {}
            }
        }
    }

    /// Queues an event. A request that is not accepted yet has no `uid`, and as in Linux gets none.
    pub(super) fn post(&mut self, key: IdKey, kind: EventKind, status: i32) {
        let id = &self.device.ids[&key];
        if id.uid != 0 {
            self.device.events.push(id.channel, Queued::of(key, kind, status));
        }
        self.publish(key, &[]);
        use EventKind::*;
        if matches!(kind, Established | Rejected | Unreachable | Disconnected) {
            self.note_milestone(Milestone::Event(kind, status), key);
        }
    }

    fn on_established(&mut self, key: IdKey) {
        match self.id(key).stage {
            // It sent the RTU itself, and librdmacm makes up the event.
            Stage::Connecting => {
                self.note_milestone(Milestone::Event(EventKind::Established, 0), key)
            }
            _ => self.post(key, EventKind::Established, 0),
        }
    }

    fn why_disconnected(&mut self, key: IdKey) -> Option<DisconnectReason> {
        let (_, manager, cid) = self.cep(key).ok()?;
        manager.disconnect_reason(cid).ok()?
    }

    fn on_end(&mut self, key: IdKey, outcome: Outcome) {
        if outcome != Outcome::Resolved {
            self.note_life(Life::Ended(key));
        }
        let timed_out = -Errno::TIMEDOUT.raw_os_error();
        let (kind, status) = match outcome {
            Outcome::Rejected | Outcome::Refused(_) => {
                let reason = outcome.reject_reason();
                // A LID that has passed to another host draws one of these.
                if matches!(
                    reason,
                    Some(RejectReason::INVALID_SERVICE_ID | RejectReason::INVALID_GID)
                ) {
                    self.distrust_path(key);
                }
                (EventKind::Rejected, reason.map_or(0, |it| it.get().into()))
            }
            Outcome::Unreachable | Outcome::TimedOut => {
                self.distrust_path(key);
                (EventKind::Unreachable, timed_out)
            }
            Outcome::Disconnected => match self.why_disconnected(key) {
                Some(DisconnectReason::NoAnswer) => (EventKind::Disconnected, timed_out),
                _ => (EventKind::Disconnected, 0),
            },
            Outcome::Unresolved(status) => (EventKind::Unreachable, status.get().into()),
            Outcome::Resolved if self.id(key).stage == Stage::Connecting => {
                let answer = self
                    .cep(key)
                    .ok()
                    .and_then(|(_, manager, cid)| manager.received(cid, Kind::SidrRep).ok()?);
                let qkey = answer.and_then(Mad::get).map(SidrRep::qkey);
                // A QP that was made before the answer has its key already.
                let id = self.id(key);
                if qkey == Some(QKey::new(0)) || id.qkey.is_some_and(|own| Some(own) != qkey) {
                    (EventKind::AddressError, -Errno::INVAL.raw_os_error())
                } else {
                    id.qkey = qkey;
                    (EventKind::Established, 0)
                }
            }
            // The program's own reject or answer.
            _ => return,
        };
        self.post(key, kind, status);
    }

    fn distrust_path(&mut self, key: IdKey) {
        let id = self.id(key);
        let path =
            id.wanted_path().filter(|_| id.place.is_some_and(|place| !place.adapter.is_roce));
        if let (Some(path), Ok((now, manager, _))) = (path, self.cep(key)) {
            manager.distrust_path(now, &path);
        }
    }
}
