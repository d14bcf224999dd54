//! What the incoming links of each address and each listener hold, so that limits can be shared.

use std::collections::{BTreeSet, HashMap};
use std::hash::Hash;
use std::net::IpAddr;
use std::time::Duration;

use super::link::Link;
use super::machine::Phase;
use crate::values::cid::Slot;
use crate::{Cid, Instant};

/// How long a link may wait for the peer before it is overdue. A REQ follows the TCP handshake at
/// once, or after one retransmission. An RTU follows once the peer's QP is up.
const GRACE: [(Phase, Duration); 2] =
    [(Phase::Silent, Duration::from_millis(250)), (Phase::RepSent, Duration::from_secs(1))];

/// A count of incoming links.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Tally {
    pub(super) links: usize,
    /// Those that are neither established nor closed.
    pub(super) half_open: usize,
    /// Requests that the application has yet to answer.
    pub(super) unanswered: usize,
}

impl Tally {
    /// `apply` adds or subtracts.
    fn change(&mut self, phase: Phase, apply: fn(usize, usize) -> usize) {
        let is_half_open = matches!(phase, Phase::Silent | Phase::ReqReceived | Phase::RepSent);
        self.links = apply(self.links, 1);
        self.half_open = apply(self.half_open, is_half_open.into());
        self.unanswered = apply(self.unanswered, (phase == Phase::ReqReceived).into());
    }
}

/// Invariant: each tally is the sum of its links, and only those that have links are kept.
#[derive(Default)]
pub(super) struct Usage {
    total: Tally,
    by_address: HashMap<IpAddr, Tally>,
    by_listener: HashMap<Cid, Tally>,
    /// The links that wait for a REQ or an RTU, by phase and then oldest first.
    waiting: BTreeSet<(Phase, Instant, Slot)>,
}

impl Usage {
    pub(super) fn total(&self) -> Tally {
        self.total
    }

    pub(super) fn of_address(&self, ip: IpAddr) -> Tally {
        self.by_address.get(&ip).copied().unwrap_or_default()
    }

    pub(super) fn of_listener(&self, cid: Cid) -> Tally {
        self.by_listener.get(&cid).copied().unwrap_or_default()
    }

    /// Counts a link that has entered `phase`.
    pub(super) fn add(&mut self, slot: Slot, link: &Link, phase: Phase) {
        self.change(link, phase, |count, amount| count + amount);
        if GRACE.iter().any(|&(waiting, _)| waiting == phase) {
            self.waiting.insert((phase, link.since, slot));
        }
    }

    /// Takes back an [`add`](Self::add).
    pub(super) fn remove(&mut self, slot: Slot, link: &Link, phase: Phase) {
        self.change(link, phase, |count, amount| count - amount);
        self.waiting.remove(&(phase, link.since, slot));
    }

    fn change(&mut self, link: &Link, phase: Phase, apply: fn(usize, usize) -> usize) {
        fn change_in<K: Copy + Eq + Hash>(
            tallies: &mut HashMap<K, Tally>,
            key: K,
            change: impl Fn(&mut Tally),
        ) {
            let tally = tallies.entry(key).or_default();
            change(tally);
            if tally.links == 0 {
                tallies.remove(&key);
            }
        }
        let Some(listener) = link.listener else { return };
        let change = |tally: &mut Tally| tally.change(phase, apply);
        change(&mut self.total);
        change_in(&mut self.by_address, link.peer.ip(), change);
        change_in(&mut self.by_listener, listener, change);
    }

    /// The link that has best deserved to give up its descriptor: the oldest that is overdue with
    /// its REQ, or else with its RTU.
    pub(super) fn most_overdue(&self, now: Instant) -> Option<Slot> {
        GRACE.into_iter().find_map(|(phase, grace)| {
            let &(own, since, slot) =
                self.waiting.range((phase, Instant::ORIGIN, Slot::new(0))..).next()?;
            (own == phase && since + grace <= now).then_some(slot)
        })
    }
}
