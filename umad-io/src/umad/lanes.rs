//! Threads for the writes that cannot be done at once.
//!
//! A write to a silent RoCE peer blocks for a second, and holds a lock that reads of the same
//! descriptor need. A write fails while another with its TID is in flight. Both kinds wait here,
//! in one queue for each peer, served by threads that have descriptors of their own.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rdma_mad::{Gid, Lid, Route};

use super::Port;
use super::agent::{Agent, Duty, Record, WriteError};

const MAX_THREADS: usize = 32;
const MAX_QUEUED: usize = 1 << 15;
const MAX_QUEUED_FOR_ONE: usize = 1 << 12;
/// The waits for a TID to come free double from 50 µs, and add up to about 0.2 s.
const TID_ATTEMPTS: u32 = 12;

type Peer = (Gid, Lid);

#[derive(Debug, Default)]
struct Queues {
    /// A peer has an entry for as long as it is in `ready` or a thread is serving it.
    by_peer: HashMap<Peer, VecDeque<Record>>,
    ready: VecDeque<Peer>,
    queued: usize,
    lost: u64,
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
                queues.ready.push_front(peer)
            } else {
                queues.ready.push_back(peer)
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
        let Some(peer) = queues.ready.pop_front() else {
            if queues.closed {
                return;
            }
            queues = shared.work.wait(queues).unwrap_or_else(PoisonError::into_inner);
            continue;
        };
        let mut sent = true;
        while sent && let Some(record) = queues.by_peer.get_mut(&peer).and_then(VecDeque::pop_front)
        {
            queues.queued -= 1;
            drop(queues);
            agent = agent.or_else(|| Agent::open(&shared.port, Duty::Send).ok());
            sent = agent.as_ref().is_some_and(|agent| write_patiently(agent, record));
            queues = shared.lock();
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

fn write_patiently(agent: &Agent, record: Record) -> bool {
    for attempt in 0..TID_ATTEMPTS {
        match agent.write(record) {
            Err(WriteError::TidInUse) => thread::sleep(Duration::from_micros(50 << attempt)),
            result => return result.is_ok(),
        }
    }
    false
}
