//! What is known of the endpoint and of each cid.
//!
//! The backend's events are turned into facts that stay true, so a wait that begins late misses
//! nothing.

mod backlog;
mod sleep;
mod turns;

use std::boxed::Box;
use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::string::{String, ToString};
use std::task::Waker;
use std::time::{Duration, Instant};

use rdma_mad::Kind;

use self::backlog::Backlog;
use self::turns::BusyTurn;
use super::backend::Backend;
use super::end_actions::EndActions;
use super::error::{Ending, Error};
use super::waiters::{Waiters, Wakeups};
use crate::values::cid::BySlot;
use crate::{CallError, Cid, Event, EventKind, Outcome};

/// How far one connection or look-up has come.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    cid: Cid,
    confirms_by_itself: bool,
    holds_drep: bool,
    pub(super) replied: bool,
    pub(super) established: bool,
    pub(super) outcome: Option<Outcome>,
}

/// What is kept for one slot. A step of a connection needs both parts, so side by side they cost it
/// one miss of the processor's cache and not two.
#[derive(Default)]
struct Place {
    progress: Option<Progress>,
    waiters: Waiters,
}

impl Place {
    /// `None` if the slot is free, or is another cid's.
    fn progress_of(&self, cid: Cid) -> Option<Progress> {
        self.progress.filter(|own| own.cid == cid)
    }
}

/// Why an endpoint stopped without being asked to. Each waiter gets a copy.
#[derive(Clone)]
pub(super) struct Failure {
    kind: io::ErrorKind,
    words: String,
}

impl From<&io::Error> for Failure {
    fn from(error: &io::Error) -> Self {
        Self { kind: error.kind(), words: error.to_string() }
    }
}

#[derive(Clone)]
pub(super) enum Life {
    Open,
    /// Peers have until then to acknowledge their disconnects.
    Closing(Option<Instant>),
    /// The transport has failed, and the worker has yet to tell the waiters.
    Failing(Failure),
    /// This many disconnects were never acknowledged.
    Closed(usize),
    Failed(Failure),
}

pub(super) struct EndpointState {
    pub(super) backend: Box<dyn Backend>,
    pub(super) life: Life,
    places: BySlot<Place>,
    backlogs: BTreeMap<Cid, Backlog>,
    /// When to wake the waiters that were passed over.
    wake_all_at: Option<Instant>,
    /// The waits on the endpoint as a whole.
    waiters: Waiters,
    /// The number of the wait that fell asleep last.
    last_wait: u64,
    pub(super) wakeups: Wakeups,
    pub(super) end_actions: EndActions,
    worker: Waker,
    /// Whether the worker is woken or has had input, and so is sure to take another turn before it sleeps.
    worker_is_coming: bool,
    /// Until then, calls leave their messages to it.
    busy_until: Option<Instant>,
    /// Its last turn, if that was a busy one.
    busy_turn: Option<BusyTurn>,
    /// When it takes its next turn by itself.
    worker_due: Option<Instant>,
}

impl EndpointState {
    pub(super) fn new(backend: Box<dyn Backend>, worker: Waker) -> Self {
        Self {
            backend,
            life: Life::Open,
            places: BySlot::default(),
            backlogs: BTreeMap::new(),
            wake_all_at: None,
            waiters: Waiters::default(),
            last_wait: 0,
            wakeups: Wakeups::default(),
            end_actions: EndActions::default(),
            worker,
            worker_is_coming: false,
            busy_until: None,
            busy_turn: None,
            worker_due: None,
        }
    }

    /// Fails once the endpoint takes no new work.
    pub(super) fn check_open(&self) -> Result<(), Error> {
        match &self.life {
            Life::Open => Ok(()),
            Life::Closing(_) | Life::Closed(_) => Err(Error::Closed),
            Life::Failing(failure) | Life::Failed(failure) => {
                Err(io::Error::new(failure.kind, failure.words.clone()).into())
            }
        }
    }

    pub(super) fn add_listener(&mut self, cid: Cid) {
        self.backlogs.insert(cid, Backlog::default());
    }

    pub(super) fn add_connection(&mut self, cid: Cid, confirms_by_itself: bool) {
        self.places.cover(cid.slot);
        self.places[cid.slot].progress = Some(Progress {
            cid,
            confirms_by_itself,
            holds_drep: false,
            replied: false,
            established: false,
            outcome: None,
        });
    }

    /// `None` once `cid` is destroyed.
    pub(super) fn progress(&self, cid: Cid) -> Option<Progress> {
        let mut progress = self.places.values().get(cid.slot.index())?.progress_of(cid)?;
        // What was still under way when the endpoint stopped has ended with it.
        progress.outcome = progress.outcome.or(match self.life {
            Life::Closed(_) if progress.established => Some(Outcome::Disconnected),
            Life::Closed(_) => Some(Outcome::Cancelled),
            Life::Failed(_) => Some(Outcome::Broken),
            Life::Open | Life::Closing(_) | Life::Failing(_) => None,
        });
        Some(progress)
    }

    /// Fails with the way that `cid` ended, if it has.
    pub(super) fn check_alive(
        &self,
        cid: Cid,
        addresses: &[SocketAddr; 2],
    ) -> Result<Progress, Error> {
        let Some(progress) = self.progress(cid) else { return Err(Error::Closed) };
        match progress.outcome {
            None => Ok(progress),
            Some(outcome) => Err(Error::Ended(self.ending(cid, outcome, *addresses)?.into())),
        }
    }

    #[cold]
    fn ending(
        &self,
        cid: Cid,
        outcome: Outcome,
        [local, peer]: [SocketAddr; 2],
    ) -> Result<Ending, CallError> {
        let newest = self.backend.pdata(cid, None).ok().flatten();
        let pdata = newest.filter(|pdata| matches!(pdata.kind(), Kind::Rej | Kind::SidrRep));
        let cause = match (&self.life, outcome) {
            (Life::Failed(failure), Outcome::Broken) => Some(failure.words.clone()),
            (_, Outcome::Unreachable | Outcome::TimedOut) => self
                .backend
                .unreachable(cid)?
                .map(|why| why.to_string())
                .or(self.backend.cause(cid)),
            _ => self.backend.cause(cid),
        };
        Ok(Ending { outcome, local, peer, pdata, cause })
    }

    /// The listener's oldest request, and its addresses.
    pub(super) fn take_request(
        &mut self,
        listener: Cid,
    ) -> Result<Option<(Cid, [SocketAddr; 2])>, Error> {
        self.check_open()?;
        let oldest = self.backlogs.get_mut(&listener).ok_or(Error::Closed)?.pop_oldest();
        let expectation = "a request is kept for as long as its cid";
        Ok(oldest.map(|cid| (cid, self.backend.addresses(cid).expect(expectation))))
    }

    pub(super) fn disconnect(&mut self, cid: Cid) {
        // It is refused only in the handshake, and then there is nothing to disconnect.
        let _ = self.backend.disconnect(cid);
    }

    pub(super) fn hold_drep(&mut self, cid: Cid) {
        if self.progress(cid).is_some() {
            self.note(cid, |progress| progress.holds_drep = true);
        }
    }

    pub(super) fn destroy(&mut self, cid: Cid) {
        self.wake(Some(cid));
        if self.progress(cid).is_some() {
            self.places[cid.slot] = Place::default();
        }
        self.backend.destroy(cid);
        if let Some(mut backlog) = self.backlogs.remove(&cid) {
            while let Some(request) = backlog.pop_oldest() {
                self.destroy(request);
            }
        }
    }

    /// Turns the backend's events into facts, and wakes whoever waits for them.
    pub(super) fn take_events(&mut self) {
        while let Some(event) = &self.backend.poll_event() {
            // Once the endpoint stops, that alone says how the rest ended.
            if matches!(self.life, Life::Open | Life::Closing(_)) {
                self.on_event(event);
            }
        }
    }

    fn on_event(&mut self, &Event { cid, kind, listener }: &Event) {
        let backlog = listener.and_then(|listener| self.backlogs.get_mut(&listener));
        match (kind, backlog) {
            (EventKind::Request | EventKind::Lookup, Some(backlog)) => {
                backlog.insert(cid);
                self.add_connection(cid, false);
                self.wake_acceptor(listener);
            }
            (EventKind::Reply, _) => {
                let progress = self.note(cid, |progress| progress.replied = true);
                if progress.confirms_by_itself {
                    // It is refused only if the final event is next in the queue.
                    let _ = self.backend.confirm(cid);
                }
            }
            (EventKind::Established, _) => {
                _ = self.note(cid, |progress| progress.established = true)
            }
            (EventKind::Ended(outcome), backlog) => {
                if backlog.is_some_and(|backlog| backlog.remove(cid)) {
                    // It was withdrawn before anybody saw it.
                    self.destroy(cid);
                } else if !self.end_actions.defers(cid, outcome) {
                    self.end(cid, outcome);
                }
            }
            _ => {}
        }
    }

    /// Records a fact of a cid that is held, and wakes its waiters.
    fn note(&mut self, cid: Cid, fact: impl FnOnce(&mut Progress)) -> Progress {
        let place = &mut self.places[cid.slot];
        self.wakeups.wake_all(&mut place.waiters);
        let progress = place.progress.as_mut().expect("no event follows destroy");
        fact(progress);
        *progress
    }

    /// Announces the end of a connection whose end action, if it had one, has run.
    pub(super) fn end(&mut self, cid: Cid, outcome: Outcome) {
        if self.progress(cid).is_some_and(|progress| progress.outcome.is_none()) {
            let progress = self.note(cid, |progress| progress.outcome = Some(outcome));
            if !progress.holds_drep {
                // This releases the DREP, so that a peer does not wait for our application.
                self.disconnect(cid);
            }
        }
    }

    /// Stops listening, and has the worker end everything else within `limit`.
    pub(super) fn close(&mut self, limit: Duration) {
        let deadline = Instant::now().checked_add(limit);
        match self.life {
            Life::Open => {}
            Life::Closing(set) if deadline.is_some_and(|new| set.is_none_or(|set| new < set)) => {}
            _ => return,
        }
        self.life = Life::Closing(deadline);
        self.stop_listening();
        self.backend.begin_shutdown(limit);
        self.backend.continue_shutdown();
        self.wake_worker();
    }

    /// The requests that nobody has taken stay, to be rejected with all the others.
    pub(super) fn stop_listening(&mut self) {
        for (&listener, backlog) in &mut self.backlogs {
            self.backend.destroy(listener);
            self.wakeups.wake_all(&mut backlog.waiters);
        }
    }

    pub(super) fn fail(&mut self, error: &io::Error) {
        if matches!(self.life, Life::Open | Life::Closing(_)) {
            tracing::warn!(%error, "the endpoint has stopped");
            self.life = Life::Failing(error.into());
            self.wake_worker();
        }
    }
}
