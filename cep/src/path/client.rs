//! Asking the subnet administrator, and sharing its answers.

use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::vec::Vec;
use core::mem;
use core::time::Duration;

use rdma_mad::sa::{PathRecord, SaMad, SaStatus, Subnet};
use rdma_mad::{Datagram, Lid, Route};

use super::Wanted;
use super::cache::Cache;
use crate::Instant;
use crate::PathError;

/// The most queries that are unanswered at once. Others wait their turn. Linux lets 16 sends wait
/// for the subnet administrator, and a query has two: its first copy, and its newest repeat.
const MAX_OUTSTANDING: usize = 8;
const AFTER_SILENCE: Duration = Duration::from_secs(1);
const AFTER_BUSY: Duration = Duration::from_millis(250);

/// All who wait for one path.
#[derive(Debug)]
struct Search<T> {
    waiters: BTreeSet<T>,
    /// Its place in `unasked`, if it is there.
    turn: u64,
}

#[derive(Debug)]
struct Query {
    wanted: Wanted,
    /// The low byte counts the transmissions, since umad refuses a TID that is still in flight.
    tid: u32,
    due: Instant,
    is_unsent: bool,
    was_busy: bool,
}

/// A client of the subnet administrator. It does no I/O and reads no clock.
///
/// A [`Manager`](crate::Manager) has one of its own. Use this one where paths are wanted without
/// connections, as for datagram QPs. `T` is your name for each thing that waits for a path.
///
/// It sends one query for all who want the same path, has at most 16 unanswered, and repeats them
/// after silence or a busy answer. It keeps up to 4,096 paths, each for ten minutes.
///
/// ```
/// use rdma_cep::mad::sa::{PathRecord, SaMad, Subnet};
/// use rdma_cep::mad::{Gid, Lid, Mtu, PKey};
/// use rdma_cep::{Instant, PathClient};
///
/// let (now, mut client) = (Instant::ORIGIN, PathClient::new(1));
/// client.set_subnet(Subnet::active(Lid::new(10), Lid::new(1), Default::default()));
/// let mut path = PathRecord::between(Gid::new([1; 16]), Gid::new([2; 16]), PKey::DEFAULT);
/// client.find(now, "mine", &path, std::time::Duration::from_secs(2));
/// client.handle_timeout(now);
///
/// let query = client.poll_transmit().unwrap();
/// path.set_local_lid(Lid::new(10)).set_remote_lid(Lid::new(20)).set_mtu(Mtu::BYTES_2048);
/// let answer = SaMad::parse(query.mad()).unwrap().answer(Ok(&path));
/// client.handle_mad(now, query.route(), answer.as_bytes());
/// assert_eq!(client.poll_answer(), Some(("mine", Ok(path))));
/// ```
#[derive(Debug)]
pub struct PathClient<T> {
    subnet: Subnet,
    cache: Cache,
    /// Invariant: each waiter is here, in `deadlines` and in its search. Each search has waiters,
    /// and is in one of `new`, `unasked` and `asked`.
    waiters: BTreeMap<T, (Wanted, Instant)>,
    deadlines: BTreeSet<(Instant, T)>,
    searches: BTreeMap<Wanted, Search<T>>,
    /// Searches not yet checked against the cache. `new_since` is when the oldest was added.
    new: BTreeSet<Wanted>,
    new_since: Option<Instant>,
    unasked: BTreeMap<u64, Wanted>,
    asked: Vec<Query>,
    answers: VecDeque<(T, Result<PathRecord, PathError>)>,
    last_turn: u64,
    last_tid: u32,
}

impl<T: Copy + Ord> PathClient<T> {
    /// A client whose port is down, until [`set_subnet`](Self::set_subnet) says otherwise. `seed`
    /// picks its first transaction ID.
    pub fn new(seed: u32) -> Self {
        Self {
            subnet: Subnet::default(),
            cache: Cache::default(),
            waiters: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            searches: BTreeMap::new(),
            new: BTreeSet::new(),
            new_since: None,
            unasked: BTreeMap::new(),
            asked: Vec::new(),
            answers: VecDeque::new(),
            last_turn: 0,
            last_tid: seed << 8,
        }
    }

    /// Says how the port stands. Any change drops every path. Call it before each
    /// [`handle_timeout`](Self::handle_timeout), since another subnet manager can take over at any time.
    pub fn set_subnet(&mut self, subnet: Subnet) {
        if mem::replace(&mut self.subnet, subnet) != subnet {
            self.cache.clear();
        }
    }

    /// Seeks the path with the GIDs, P_Key, service ID and traffic class of `wanted`, in place of any
    /// that `waiter` waited for. The search begins at the next `handle_timeout`, which is due at once.
    pub fn find(&mut self, now: Instant, waiter: T, wanted: &PathRecord, timeout: Duration) {
        self.cancel(waiter);
        let (wanted, deadline) = (Wanted::new(wanted), now + timeout);
        self.waiters.insert(waiter, (wanted, deadline));
        self.deadlines.insert((deadline, waiter));
        let search = self.searches.entry(wanted).or_insert_with(|| {
            self.new.insert(wanted);
            self.new_since.get_or_insert(now);
            Search { waiters: BTreeSet::new(), turn: 0 }
        });
        search.waiters.insert(waiter);
    }

    /// No answer follows for `waiter`.
    pub fn cancel(&mut self, waiter: T) {
        match self.waiters.contains_key(&waiter) {
            true => self.leave(waiter),
            false => self.answers.retain(|(answered, _)| *answered != waiter),
        }
    }

    fn leave(&mut self, waiter: T) {
        let Some((wanted, deadline)) = self.waiters.remove(&waiter) else { return };
        self.deadlines.remove(&(deadline, waiter));
        let search = self.searches.get_mut(&wanted).expect("each waiter is in a search");
        search.waiters.remove(&waiter);
        if search.waiters.is_empty() {
            self.unasked.remove(&search.turn);
            self.searches.remove(&wanted);
            self.new.remove(&wanted);
            self.asked.retain(|query| query.wanted != wanted);
        }
    }

    /// Says that the path found for `wanted` drew no answer. It is dropped, unless it is less than a
    /// second old.
    pub fn distrust(&mut self, now: Instant, wanted: &PathRecord) {
        self.cache.distrust(now, &Wanted::new(wanted));
    }

    fn finish(&mut self, wanted: Wanted, result: Result<PathRecord, PathError>) {
        while let Some(&waiter) = self.searches.get(&wanted).and_then(|it| it.waiters.first()) {
            self.leave(waiter);
            self.answers.push_back((waiter, result));
        }
    }

    /// Takes a received MAD, and says whether it was the answer to a query.
    pub fn handle_mad(&mut self, now: Instant, route: &Route, bytes: &[u8]) -> bool {
        let is_from_sa = |mad: &&SaMad| mad.is_response() && route.remote_lid == self.subnet.sm_lid;
        let Some(mad) = SaMad::parse(bytes).filter(is_from_sa) else { return false };
        let is_answered = |query: &&mut Query| query.tid >> 8 == mad.tid() as u32 >> 8;
        let Some(query) = self.asked.iter_mut().find(is_answered) else { return false };
        let wanted = query.wanted;
        let result = match mad.status() {
            status if status.is_temporary() => {
                (query.due, query.was_busy) = (query.due.min(now + AFTER_BUSY), true);
                return true;
            }
            SaStatus::SUCCESS => match mad.path_record().filter(|it| serves(it, wanted.record())) {
                Some(&path) => Ok(path),
                None => return false,
            },
            SaStatus::NO_RECORDS | SaStatus::INVALID_GID => Err(PathError::NoPath),
            status => Err(PathError::Refused(status)),
        };
        if let Ok(path) = result {
            self.cache.insert(now, wanted, path);
        }
        self.finish(wanted, result);
        self.ask_next(now);
        true
    }

    /// Begins new searches, repeats queries, and ends the waits whose time is up.
    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some(&wanted) = self.searches.keys().next().filter(|_| !self.subnet.is_active) {
            self.finish(wanted, Err(PathError::PortDown));
        }
        self.new_since = None;
        while let Some(wanted) = self.new.pop_first() {
            if let Some(path) = self.cache.get(now, &wanted) {
                self.finish(wanted, Ok(path));
            } else if let Some(search) = self.searches.get_mut(&wanted) {
                self.last_turn += 1;
                search.turn = self.last_turn;
                self.unasked.insert(search.turn, wanted);
            }
        }
        while let Some(&(_, waiter)) = self.deadlines.first().filter(|(due, _)| *due <= now) {
            let is_busy = self.asked.iter().any(|query| query.was_busy);
            let error = if is_busy { PathError::Busy } else { PathError::NoAnswer };
            self.leave(waiter);
            self.answers.push_back((waiter, Err(error)));
        }
        for query in self.asked.iter_mut().filter(|query| query.due <= now) {
            query.tid = query.tid & !0xff | query.tid.wrapping_add(1) & 0xff;
            (query.due, query.is_unsent) = (now + AFTER_SILENCE, true);
        }
        self.ask_next(now);
    }

    fn ask_next(&mut self, now: Instant) {
        while self.asked.len() < MAX_OUTSTANDING
            && let Some((_, wanted)) = self.unasked.pop_first()
        {
            self.last_tid = self.last_tid.wrapping_add(1 << 8);
            let (tid, due) = (self.last_tid, now + AFTER_SILENCE);
            self.asked.push(Query { wanted, tid, due, is_unsent: true, was_busy: false });
        }
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    #[inline]
    pub fn poll_timeout(&self) -> Option<Instant> {
        let (deadline, _) = self.deadlines.first()?;
        // A cancellation may have made room for one that has waited its turn.
        let has_room = self.asked.len() < MAX_OUTSTANDING && !self.unasked.is_empty();
        let repeats = self.asked.iter().map(|query| query.due);
        let starts = self.new_since.into_iter().chain(has_room.then_some(Instant::ORIGIN));
        repeats.chain(starts).chain([*deadline]).min()
    }

    /// The next query to send.
    pub fn poll_transmit(&mut self) -> Option<Datagram> {
        let query = self.asked.iter_mut().find(|query| query.is_unsent)?;
        query.is_unsent = false;
        let wanted = query.wanted.record();
        let mad = SaMad::path_query(query.tid.into(), wanted);
        let datagram = Datagram::new(self.subnet.route_to_sa(wanted.local_gid()), mad.as_bytes());
        Some(if query.tid as u8 == 0 { datagram } else { datagram.repeated() })
    }

    /// The next waiter whose wait is over. Each has exactly one answer, unless it is cancelled.
    pub fn poll_answer(&mut self) -> Option<(T, Result<PathRecord, PathError>)> {
        self.answers.pop_front()
    }
}

/// Whether `path` is what was asked for, and can be used.
fn serves(path: &PathRecord, wanted: &PathRecord) -> bool {
    let is_unicast = |lid: Lid| (1..0xc000).contains(&lid.get());
    (path.local_gid(), path.remote_gid()) == (wanted.local_gid(), wanted.remote_gid())
        && path.pkey().same_partition(wanted.pkey())
        && is_unicast(path.local_lid())
        && is_unicast(path.remote_lid())
        && path.mtu().bytes().is_some()
}
