//! Requests that name their peer by GID. Such a CEP waits, unsent, until the subnet administrator
//! gives its path. Each time that its request has to be repeated, the path is asked for again.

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
use crate::{Counter, Instant, PathError, Target};

/// How long the subnet administrator has, if the caller gives no timeout.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Waiter {
    Cep(Slot),
    Caller(u64),
}

impl Manager {
    /// Says how our InfiniBand port stands. Until then it is taken to be down. A `Driver` and an
    /// `Endpoint` do this for you.
    pub fn set_subnet(&mut self, subnet: Subnet) {
        self.paths.set_subnet(subnet);
    }

    /// Seeks a path for some use of your own, as [`PathClient::find`](crate::PathClient::find) does,
    /// in the cache that the connections share. [`poll_path`](Self::poll_path) gives it with `tag`.
    pub fn find_path(&mut self, now: Instant, tag: u64, wanted: &PathRecord, timeout: Duration) {
        self.cancel_path(tag);
        self.paths.find(now, Waiter::Caller(tag), wanted, timeout);
    }

    /// No answer follows for `tag`.
    pub fn cancel_path(&mut self, tag: u64) {
        self.paths.cancel(Waiter::Caller(tag));
        self.found_paths.remove(&tag);
    }

    /// The next answer to a [`find_path`](Self::find_path).
    pub fn poll_path(&mut self) -> Option<(u64, Result<PathRecord, PathError>)> {
        self.found_paths.pop_first()
    }

    /// Says that the path found for `wanted` drew no answer, so that it is asked for again.
    pub fn doubt_path(&mut self, now: Instant, wanted: &PathRecord) {
        self.paths.doubt(now, wanted);
    }

    #[inline]
    pub(super) fn paths_due(&self) -> Option<Instant> {
        self.paths.poll_timeout()
    }

    /// Asks for the path of a CEP's request, if it goes by GID.
    pub(super) fn seek_path(&mut self, now: Instant, slot: Slot) {
        let cep = &self.ceps[slot].cep;
        let Some(search) = cep.search.as_ref() else { return };
        let left = cep.times.deadline.duration_since(now);
        let timeout = if cep.times.deadline_is_callers { left } else { left.min(PATIENCE) };
        if search.found.is_some() {
            self.paths.doubt(now, &search.wanted);
        }
        self.paths.find(now, Waiter::Cep(slot), &search.wanted, timeout);
    }

    /// The CEP's request has had its answer, or never will.
    pub(super) fn end_search(&mut self, now: Instant, slot: Slot, was_path_wrong: bool) {
        let Some(search) = self.ceps[slot].cep.search.take() else { return };
        self.paths.cancel(Waiter::Cep(slot));
        if was_path_wrong {
            self.paths.doubt(now, &search.wanted);
        }
    }

    /// Takes the client's queries and answers.
    pub(super) fn serve_paths(&mut self, now: Instant) {
        while let Some((waiter, result)) = self.paths.poll_answer() {
            self.counters.add(Counter::PathFailures, result.is_err().into());
            match waiter {
                Waiter::Caller(tag) => _ = self.found_paths.insert(tag, result),
                Waiter::Cep(slot) => self.on_path(now, slot, result),
            }
        }
        while let Some(query) = self.paths.poll_transmit() {
            if self.is_outbox_full() {
                self.counters.count(Counter::SendQueueFull);
            } else {
                self.counters.count(Counter::PathQueries);
                self.outbox.push_bytes(query.route(), query.mad());
            }
        }
    }

    fn on_path(&mut self, now: Instant, slot: Slot, result: Result<PathRecord, PathError>) {
        let cep = &mut self.ceps[slot].cep;
        let found = cep.search.as_ref().and_then(|search| search.found);
        // A path whose MTU does not exist can carry no data.
        match result.and_then(|path| path.mtu().bytes().and(Some(path)).ok_or(PathError::NoPath)) {
            Ok(path) if found == Some(path) => {}
            Ok(path) => self.take_path(now, slot, &path),
            // The path that we have may yet work.
            Err(PathError::NoAnswer | PathError::Busy) if found.is_some() => {}
            Err(error) => {
                let before = cep.machine.state();
                let step = cep.machine.lose_path(error);
                self.carry_out(now, slot, before, step, None);
            }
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
