//! Threads for the writes that cannot be done at once.
//!
//! A write to a silent RoCE peer blocks for a second, and holds a lock that reads of the same
//! descriptor need. A write fails while another with its TID is in flight. Both kinds wait here,
//! in one queue for each peer, served by threads that have descriptors of their own.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use rdma_mad::{Gid, Lid, Route, Unreachable};

use super::Port;
use super::agent::{Agent, Duty, Record, WriteError};
use crate::transport::Undelivered;

const MAX_THREADS: usize = 32;
const MAX_QUEUED: usize = 1 << 15;
const MAX_QUEUED_FOR_ONE: usize = 1 << 12;

type Peer = (Gid, Lid);

#[derive(Debug, Default)]
struct Queues {
    /// A peer has an entry for as long as it is in `ready` or a thread is serving it.
    by_peer: HashMap<Peer, VecDeque<Record>>,
    /// The route of each peer's first MAD.
    ready: VecDeque<Route>,
    queued: usize,
    lost: u64,
    undelivered: Undelivered,
    closed: bool,
}

#[derive(Debug)]
struct Shared {
    port: Port,
    queues: Mutex<Queues>,
    work: Condvar,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queues> {
        self.queues.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Debug)]
pub(super) struct Lanes {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
}

impl Lanes {
    pub(super) fn new(port: Port) -> Self {
        let shared = Shared { port, queues: Mutex::default(), work: Condvar::new() };
        Self { shared: Arc::new(shared), threads: Vec::new() }
    }

    /// Whether MADs for this peer are waiting, which a new one must not overtake.
    pub(super) fn is_busy(&self, route: &Route) -> bool {
        self.shared.lock().by_peer.contains_key(&(route.remote_gid, route.remote_lid))
    }

    pub(super) fn lost(&self) -> u64 {
        self.shared.lock().lost
    }

    /// Counts a MAD that was refused before it came here.
    pub(super) fn note_loss(&self, route: &Route, why: Unreachable) {
        let mut queues = self.shared.lock();
        queues.lost += 1;
        queues.undelivered.push(*route, why);
    }

    pub(super) fn poll_unreachable(&self) -> Option<(Route, Unreachable)> {
        self.shared.lock().undelivered.pop()
    }

    /// A peer that is `alive` goes before those that may each take a second.
    pub(super) fn push(&mut self, route: &Route, record: Record, alive: bool) {
        let peer = (route.remote_gid, route.remote_lid);
        let mut queues = self.shared.lock();
        let waiting = queues.by_peer.get(&peer).map(VecDeque::len);
        if queues.queued >= MAX_QUEUED || waiting >= Some(MAX_QUEUED_FOR_ONE) {
            queues.lost += 1;
            return;
        }
        queues.queued += 1;
        queues.by_peer.entry(peer).or_default().push_back(record);
        if waiting.is_none() {
            if alive {
                queues.ready.push_front(*route)
            } else {
                queues.ready.push_back(*route)
            }
            self.shared.work.notify_one();
        }
        if self.threads.len() < queues.by_peer.len().min(MAX_THREADS) {
            let shared = Arc::clone(&self.shared);
            // If no thread can be had, the next push tries again.
            self.threads.extend(thread::Builder::new().spawn(move || serve(&shared)));
        }
    }
}

impl Drop for Lanes {
    fn drop(&mut self) {
        self.shared.lock().closed = true;
        self.shared.work.notify_all();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn serve(shared: &Shared) {
    let mut agent = None;
    let mut queues = shared.lock();
    loop {
        let Some(route) = queues.ready.pop_front() else {
            if queues.closed {
                return;
            }
            queues = shared.work.wait(queues).unwrap_or_else(PoisonError::into_inner);
            continue;
        };
        let (peer, mut sent) = ((route.remote_gid, route.remote_lid), true);
        while sent && let Some(record) = queues.by_peer.get_mut(&peer).and_then(VecDeque::pop_front)
        {
            queues.queued -= 1;
            drop(queues);
            let written =
                write_surely(&mut agent, || Agent::open(&shared.port, Duty::Send).ok(), record);
            queues = shared.lock();
            sent = written.is_ok();
            if let Err(Some(why)) = written {
                queues.undelivered.push(route, why);
            }
        }
        // After a failure, the peer's other MADs would each cost as much, and fail too.
        let abandoned = queues.by_peer.remove(&peer).map_or(0, |rest| rest.len());
        queues.queued -= abandoned;
        queues.lost += abandoned as u64 + u64::from(!sent);
        if queues.closed && !sent {
            return;
        }
    }
}

/// The kernel gives one error for a bad address and for a TID that is in flight on the same
/// descriptor. Nothing is in flight on a new one, so there the error can only mean the address.
fn write_surely(
    agent: &mut Option<Agent>,
    open: impl FnOnce() -> Option<Agent>,
    record: Record,
) -> Result<(), Option<Unreachable>> {
    let written = match agent.as_ref().map(|agent| agent.write(record)) {
        None | Some(Err(WriteError::Invalid)) => agent.insert(open().ok_or(None)?).write(record),
        Some(written) => written,
    };
    written.map_err(|error| match error {
        WriteError::Invalid => Some(Unreachable::BadAddress),
        WriteError::Refused => Some(Unreachable::NoNeighbour),
        WriteError::Gone => None,
    })
}

#[cfg(test)]
mod tests {
    use rustix::event::epoll;
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn einval_is_a_bad_address_only_if_a_new_descriptor_gives_it_too() {
        // Any write to an epoll descriptor gives EINVAL.
        let refusing = || Some(Agent::on(epoll::create(epoll::CreateFlags::CLOEXEC).unwrap()));
        let taking = || Some(Agent::on(tempfile::tempfile().unwrap().into()));
        let record = Record::new_zeroed();
        assert_eq!(write_surely(&mut refusing(), taking, record), Ok(()));
        assert_eq!(
            write_surely(&mut refusing(), refusing, record),
            Err(Some(Unreachable::BadAddress))
        );
    }
}
