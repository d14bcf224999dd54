//! What is known of each cid, and who waits on it.
//!
//! Events are turned into facts that stay true, so a wait that is armed late misses nothing.

use std::boxed::Box;
use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::string::{String, ToString};
use std::task::Waker;
use std::vec::Vec;
use std::{io, time};

use rdma_mad::{Kind, SidrStatus};

use crate::provider::Engine;
use crate::{AnswerParams, Cid, Ending, Error, Event, EventKind, Outcome, RejectParams};

/// The waits on one thing, each under its own number.
pub(super) type Waiters = HashMap<u64, Waker>;

pub(super) struct Entry {
    /// Our address and the peer's. A listener has its own twice.
    pub(super) addresses: [SocketAddr; 2],
    pub(super) confirms_by_itself: bool,
    pub(super) replied: bool,
    pub(super) established: bool,
    pub(super) outcome: Option<Outcome>,
    /// A listener's requests that nobody has taken, oldest first.
    pub(super) requests: BTreeSet<Cid>,
    /// The listener of such a request.
    queued_on: Option<Cid>,
    /// Runs once, before the peer is told that the connection is over.
    pub(super) on_end: Option<Box<dyn FnOnce() + Send>>,
    waiters: Waiters,
}

pub(super) enum Life {
    Open,
    /// Waiting until this time for peers to acknowledge their disconnects.
    Closing(Option<time::Instant>),
    Closed {
        in_time: bool,
    },
    Dead(io::ErrorKind, String),
}

pub(super) struct Hub {
    pub(super) engine: Box<dyn Engine>,
    pub(super) life: Life,
    entries: HashMap<Cid, Entry>,
    /// The waits for the endpoint to close.
    waiters: Waiters,
    /// Wakers are woken, and dropped, only after the lock is released: either can run any code.
    pub(super) woken: Vec<Waker>,
    pub(super) replaced: Option<Waker>,
    /// When the pump will next look by itself.
    pub(super) pump_due: Option<time::Instant>,
    last_wait: u64,
}

impl Hub {
    pub(super) fn new(engine: Box<dyn Engine>) -> Self {
        let (entries, waiters, woken) = Default::default();
        Self {
            engine,
            life: Life::Open,
            entries,
            waiters,
            woken,
            replaced: None,
            pump_due: None,
            last_wait: 0,
        }
    }

    /// Fails once the endpoint takes no new work.
    pub(super) fn check_open(&self) -> Result<(), Error> {
        match &self.life {
            Life::Open => Ok(()),
            Life::Closing(_) | Life::Closed { .. } => Err(Error::Closed),
            Life::Dead(kind, why) => Err(io::Error::new(*kind, why.clone()).into()),
        }
    }

    pub(super) fn is_running(&self) -> bool {
        matches!(self.life, Life::Open | Life::Closing(_))
    }

    pub(super) fn add(&mut self, cid: Cid, addresses: [SocketAddr; 2]) -> &mut Entry {
        self.entries.entry(cid).or_insert(Entry {
            addresses,
            confirms_by_itself: false,
            replied: false,
            established: false,
            outcome: None,
            requests: BTreeSet::new(),
            queued_on: None,
            on_end: None,
            waiters: Waiters::new(),
        })
    }

    pub(super) fn entry(&mut self, cid: Cid) -> Result<&mut Entry, Error> {
        self.entries.get_mut(&cid).ok_or(Error::Closed)
    }

    /// Fails with the way that `cid` ended, if it has.
    pub(super) fn check_alive(&self, cid: Cid) -> Result<(), Error> {
        let entry = self.entries.get(&cid).ok_or(Error::Closed)?;
        let Some(outcome) = entry.outcome else { return Ok(()) };
        let refusal = self.engine.pdata(cid, None).ok().flatten();
        let pdata = refusal.filter(|pdata| matches!(pdata.kind(), Kind::Rej | Kind::SidrRep));
        let cause = match &self.life {
            Life::Dead(_, why) if outcome == Outcome::Broken => Some(why.clone()),
            _ => self.engine.cause(cid),
        };
        let [local, peer] = entry.addresses;
        Err(Error::Ended(Box::new(Ending { outcome, local, peer, pdata, cause })))
    }

    pub(super) fn take_request(&mut self, listener: Cid) -> Result<Option<Cid>, Error> {
        self.check_open()?;
        let Some(cid) = self.entry(listener)?.requests.pop_first() else { return Ok(None) };
        self.entry(cid)?.queued_on = None;
        Ok(Some(cid))
    }

    pub(super) fn disconnect(&mut self, cid: Cid) {
        self.run_on_end(cid);
        // It is refused only in the handshake, and then there is nothing to disconnect.
        let _ = self.engine.disconnect(cid);
    }

    fn run_on_end(&mut self, cid: Cid) {
        if let Some(on_end) = self.entries.get_mut(&cid).and_then(|entry| entry.on_end.take()) {
            on_end();
        }
    }

    pub(super) fn destroy(&mut self, cid: Cid) {
        self.run_on_end(cid);
        self.wake(Some(cid));
        if let Some(entry) = self.entries.remove(&cid) {
            entry.requests.into_iter().for_each(|request| self.destroy(request));
        }
        self.engine.destroy(cid);
    }

    /// Takes the engine's events, sends what it has queued, and finishes a close that is due.
    pub(super) fn settle(&mut self) {
        if !self.is_running() {
            return;
        }
        while let Some(event) = self.engine.poll_event() {
            self.on_event(event);
        }
        if let Err(error) = self.engine.flush() {
            return self.die(&error);
        }
        if let Life::Closing(deadline) = self.life {
            let in_time = !self.engine.is_disconnecting();
            if in_time || deadline.is_some_and(|deadline| time::Instant::now() >= deadline) {
                self.finish(Life::Closed { in_time }, Outcome::Disconnected);
            }
        }
    }

    fn on_event(&mut self, Event { cid, kind, listener }: Event) {
        if let (EventKind::Request | EventKind::Lookup, Some(listener)) = (kind, listener) {
            return match (self.engine.addresses(cid), self.entries.get_mut(&listener)) {
                (Some(addresses), Some(entry)) => {
                    entry.requests.insert(cid);
                    self.add(cid, addresses).queued_on = Some(listener);
                    self.wake(Some(listener));
                }
                _ => self.engine.destroy(cid),
            };
        }
        let Some(entry) = self.entries.get_mut(&cid) else { return };
        match kind {
            EventKind::Reply => {
                entry.replied = true;
                if entry.confirms_by_itself {
                    // It is refused only if the final event is next in the queue.
                    let _ = self.engine.confirm(cid);
                }
            }
            EventKind::Established => entry.established = true,
            EventKind::Ended(outcome) => {
                entry.outcome = Some(outcome);
                match entry.queued_on.and_then(|listener| self.entries.get_mut(&listener)) {
                    // Withdrawn before anybody saw it.
                    Some(listener) => {
                        listener.requests.remove(&cid);
                        self.destroy(cid);
                    }
                    // This releases the DREP, so that a peer never waits for our application.
                    None => self.disconnect(cid),
                }
            }
            _ => return,
        }
        self.wake(Some(cid));
    }

    /// Stops listening, and ends every connection and look-up in the orderly way.
    pub(super) fn close(&mut self, limit: time::Duration) {
        let deadline = time::Instant::now().checked_add(limit);
        match &mut self.life {
            Life::Open => self.life = Life::Closing(deadline),
            Life::Closing(set) => return *set = [*set, deadline].into_iter().flatten().min(),
            Life::Closed { .. } | Life::Dead(..) => return,
        }
        // Newest first, so that no request which waits for the window leaves only to be withdrawn.
        for cid in self.entries.keys().copied().collect::<BTreeSet<_>>().into_iter().rev() {
            if cid.listener_index().is_some() {
                self.destroy(cid);
            } else if self.engine.reject(cid, &RejectParams::new()).is_err()
                && self.engine.answer(cid, &AnswerParams::unresolved(SidrStatus::REJECTED)).is_err()
            {
                self.disconnect(cid);
            }
        }
    }

    pub(super) fn die(&mut self, error: &io::Error) {
        if self.is_running() {
            tracing::warn!(%error, "the endpoint's transport died");
            self.finish(Life::Dead(error.kind(), error.to_string()), Outcome::Broken);
        }
    }

    /// Tells every waiter. `outcome` is that of the connections which are still up.
    fn finish(&mut self, life: Life, outcome: Outcome) {
        self.life = life;
        for cid in self.entries.keys().copied().collect::<Vec<_>>() {
            self.run_on_end(cid);
            if let Some(entry) = self.entries.get_mut(&cid) {
                let interrupted = outcome == Outcome::Disconnected && !entry.established;
                entry.outcome.get_or_insert(if interrupted { Outcome::Cancelled } else { outcome });
            }
            self.wake(Some(cid));
        }
        self.wake(None);
    }

    /// When the pump has to run, packets or not.
    pub(super) fn deadline(&self) -> Option<time::Instant> {
        let closing = if let Life::Closing(deadline) = self.life { deadline } else { None };
        [self.engine.deadline(), closing].into_iter().flatten().min()
    }

    pub(super) fn next_wait(&mut self) -> u64 {
        self.last_wait += 1;
        self.last_wait
    }

    fn waiters(&mut self, on: Option<Cid>) -> Option<&mut Waiters> {
        match on {
            Some(cid) => self.entries.get_mut(&cid).map(|entry| &mut entry.waiters),
            None => Some(&mut self.waiters),
        }
    }

    /// Sets or clears the waker of wait number `wait`. Call it at most once under each lock.
    pub(super) fn watch(&mut self, on: Option<Cid>, wait: u64, waker: Option<&Waker>) {
        let Some(waiters) = self.waiters(on) else { return };
        self.replaced = match waker {
            Some(waker) if waiters.get(&wait).is_some_and(|old| old.will_wake(waker)) => None,
            Some(waker) => waiters.insert(wait, waker.clone()),
            None => waiters.remove(&wait),
        };
    }

    pub(super) fn wake(&mut self, on: Option<Cid>) {
        let waiters = self.waiters(on).map(std::mem::take).unwrap_or_default();
        self.woken.extend(waiters.into_values());
    }
}
