//! Requests that name their peer by GID. Such a CEP waits, unsent, until the subnet administrator
//! gives its path. Each time that its request has to be repeated, the path is asked for again.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use core::time::Duration;

use rdma_mad::sa::{PathRecord, Subnet};
use rdma_mad::{Kind, Req, Route};

use super::Manager;
use super::tables::footprint::{Change, Footprint};
use crate::connection::compose;
use crate::connection::history::Direction;
use crate::connection::machine::Timer;
use crate::connection::peer_address::PeerAddress;
use crate::values::cid::Slot;
use crate::{Counter, Instant, PathClient, PathError, Target};

/// How long the subnet administrator has, if the caller gives no timeout.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Waiter {
    Cep(Slot),
    Caller(u64),
}

/// What the rest of the manager asks of the path queries.
pub(super) enum PathWork<'a> {
    /// Ask for the path of this CEP's request.
    Seek(Slot),
    /// This CEP's request has had its answer, or never will.
    End {
        slot: Slot,
        was_path_wrong: bool,
    },
    Timers,
    Mad(&'a Route, &'a [u8]),
}

/// The path queries of a manager that is on InfiniBand.
pub(super) struct Paths {
    client: PathClient<Waiter>,
    found: BTreeMap<u64, Result<PathRecord, PathError>>,
    /// The rest of the manager comes in only through this pointer. So firmware that never calls
    /// `set_subnet` or `find_path` links none of this code, which is some 30 KiB.
    work: fn(&mut Manager, Instant, PathWork<'_>) -> bool,
}

impl Manager {
    fn paths(&mut self) -> &mut Paths {
        self.paths.get_or_insert_with(|| {
            let client = PathClient::new(self.entropy.draw() as u32);
            Box::new(Paths { client, found: BTreeMap::new(), work: Self::do_path_work })
        })
    }

    /// Says how our InfiniBand port stands. Until then it is taken to be down. A `Driver` and an
    /// `Endpoint` do this for you.
    pub fn set_subnet(&mut self, subnet: Subnet) {
        self.paths().client.set_subnet(subnet);
    }

    /// Seeks a path for some use of your own, as [`PathClient::find`] does, in the cache that the
    /// connections share. [`poll_path`](Self::poll_path) gives it with `tag`.
    pub fn find_path(&mut self, now: Instant, tag: u64, wanted: &PathRecord, timeout: Duration) {
        self.cancel_path(tag);
        self.paths().client.find(now, Waiter::Caller(tag), wanted, timeout);
    }

    /// No answer follows for `tag`.
    pub fn cancel_path(&mut self, tag: u64) {
        self.paths().client.cancel(Waiter::Caller(tag));
        self.paths().found.remove(&tag);
    }

    /// The next answer to a [`find_path`](Self::find_path).
    pub fn poll_path(&mut self) -> Option<(u64, Result<PathRecord, PathError>)> {
        self.paths.as_mut()?.found.pop_first()
    }

    /// Says that the path found for `wanted` may be wrong, so that it is asked for again.
    pub fn distrust_path(&mut self, now: Instant, wanted: &PathRecord) {
        self.paths().client.distrust(now, wanted);
    }

    #[inline]
    pub(super) fn paths_due(&self) -> Option<Instant> {
        self.paths.as_ref()?.client.poll_timeout()
    }

    /// Returns whether the work was done: there are path queries, and a MAD was an answer to one.
    pub(super) fn work_on_paths(&mut self, now: Instant, work: PathWork<'_>) -> bool {
        self.paths.as_ref().map(|paths| paths.work).is_some_and(|run| run(self, now, work))
    }

    fn do_path_work(&mut self, now: Instant, work: PathWork<'_>) -> bool {
        match work {
            PathWork::Seek(slot) => self.seek_path(now, slot),
            PathWork::End { slot, was_path_wrong } => {
                self.paths().client.cancel(Waiter::Cep(slot));
                if let Some(search) = self.ceps[slot].cep.search.take().filter(|_| was_path_wrong) {
                    self.distrust_path(now, &search.wanted);
                }
            }
            PathWork::Timers => {
                self.paths().client.handle_timeout(now);
                self.serve_paths(now);
            }
            PathWork::Mad(route, bytes) if self.paths().client.handle_mad(now, route, bytes) => {
                self.serve_paths(now)
            }
            PathWork::Mad(..) => return false,
        }
        true
    }

    fn seek_path(&mut self, now: Instant, slot: Slot) {
        let cep = &self.ceps[slot].cep;
        let Some(search) = &cep.search else { return };
        let (wanted, left) = (search.wanted, cep.times.deadline.duration_since(now));
        let timeout = if cep.times.deadline_is_callers { left } else { left.min(DEFAULT_TIMEOUT) };
        if search.found.is_some() {
            self.distrust_path(now, &wanted);
        }
        self.paths().client.find(now, Waiter::Cep(slot), &wanted, timeout);
    }

    /// Takes the client's queries and answers.
    fn serve_paths(&mut self, now: Instant) {
        while let Some((waiter, result)) = self.paths().client.poll_answer() {
            self.counters.add(Counter::PathFailures, result.is_err().into());
            match waiter {
                Waiter::Caller(tag) => _ = self.paths().found.insert(tag, result),
                Waiter::Cep(slot) => self.on_path(now, slot, result),
            }
        }
        while let Some(query) = self.paths().client.poll_transmit() {
            if self.is_outbox_full() {
                self.counters.count(Counter::SendQueueFull);
            } else {
                self.counters.count(Counter::PathQueries);
                self.outbox
                    .push_bytes(query.route(), query.mad())
                    .into_iter()
                    .for_each(|it| *it = query);
            }
        }
    }

    /// Ends a request that has no path, and so has reached nobody.
    pub(super) fn lose_path(&mut self, now: Instant, slot: Slot, error: PathError) {
        let machine = &mut self.ceps[slot].cep.machine;
        let (before, step) = (machine.state(), machine.lose_path(error));
        self.carry_out(now, slot, before, step, None);
    }

    fn on_path(&mut self, now: Instant, slot: Slot, result: Result<PathRecord, PathError>) {
        let cep = &mut self.ceps[slot].cep;
        let found = cep.search.as_ref().and_then(|search| search.found);
        match result {
            Ok(path) if found == Some(path) => {}
            Ok(path) => self.take_path(now, slot, &path),
            // The path that we have may yet work.
            Err(PathError::NoAnswer | PathError::Busy) if found.is_some() => {}
            Err(error) => self.lose_path(now, slot, error),
        }
    }

    /// Addresses the request anew, and lets it take its turn among those to its peer.
    fn take_path(&mut self, now: Instant, slot: Slot, record: &PathRecord) {
        self.leave_window(now, slot);
        let cep = &mut self.ceps[slot].cep;
        let search = cep.search.as_mut().expect("only a search has a waiter");
        search.found = Some(*record);
        let (target, mtu) = (Target::path(record, search.wanted.service_id()), search.mtu);
        cep.route = target.route;
        cep.note_packet_life(record.packet_life());
        let sent = self.messages.newest(&cep.history, Direction::Sent, &[Kind::Req]).copied();
        if let Some(mut mad) = sent {
            let req = mad.get_mut::<Req>().expect("it was found by its kind");
            compose::address_req(req, &target, mtu, record.packet_life(), &self.settings.config);
            if cep.times.ack_timeout_is_callers {
                req.set_primary_path(*req.primary_path().set_ack_timeout(cep.times.ack_timeout));
            }
            self.messages.forget(&mut cep.history, Direction::Sent, Kind::Req);
            self.messages.keep(&mut cep.history, Direction::Sent, &mad);
        }
        self.change_peer(slot, &target.route);
        self.run_timer(now, slot, Timer::Await, None);
    }

    /// No index by peer has the CEP yet, so only the counts move.
    fn change_peer(&mut self, slot: Slot, route: &Route) {
        let (address, entry) = (PeerAddress::of(route), &mut self.ceps[slot]);
        self.peers.update(entry.peer, Change::between(entry.footprint, Footprint::empty()));
        entry.peer = self.peers.find(address).unwrap_or_else(|| self.peers.add(address));
        self.peers.update(entry.peer, Change::between(Footprint::empty(), entry.footprint));
        self.windows.reserve(entry.peer, slot);
    }
}
