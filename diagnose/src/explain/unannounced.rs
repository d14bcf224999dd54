//! QPs whose handshake is not in the capture: they were connected earlier, or with no CM.
//!
//! A packet names only the QP that it goes to. The two QPs of a pair are found by their PSNs, when
//! one answers a request of the other.

use std::collections::{HashMap, HashSet};

use rdma_cep::mad::Qpn;

use super::clocks::Way;
use super::side::Side;
use super::traffic::{self, Moment, Traffic};
use crate::capture::{Address, Data};

/// They take about 30 MB. Further QPs are not followed.
const MAX_PAIRS: usize = 20_000;
/// A response is held against so many of the newest QPs that have had none.
const MAX_CANDIDATES: usize = 1024;

/// Two QPs. The active side is the one that was first seen to send.
pub(super) struct Pair {
    pub(super) ends: Way,
    /// The QP of the active side, if it is known, and of the passive side.
    pub(super) qpns: (Option<Qpn>, Qpn),
    pub(super) first: Moment,
    pub(super) traffic: Traffic,
}

#[derive(Default)]
pub(super) struct Unannounced {
    /// One that has been joined to another leaves its place empty.
    pairs: Vec<Option<Box<Pair>>>,
    /// By where a packet comes from and goes to. The side is its sender.
    by_qp: HashMap<(Way, Qpn), (usize, Side)>,
    /// The pairs whose passive side has not been seen to answer.
    unanswered: HashMap<Way, Vec<usize>>,
    ways: HashSet<Way>,
}

impl Unannounced {
    pub(super) fn take(&mut self, at: Moment, way @ [from, to]: Way, data: &Data<'_>) {
        let mut found = self.by_qp.get(&(way, data.qpn)).copied();
        if self.ways.len() < MAX_PAIRS && found.is_none() {
            self.ways.insert(way);
        }
        let is_alone = |&(index, _): &(usize, Side)| {
            self.pairs[index].as_ref().is_some_and(|it| it.qpns.0.is_none())
        };
        if traffic::is_response(data) && found.as_ref().is_none_or(is_alone) {
            found = self.pair_up([to, from], data, found.map(|(own, _)| own)).or(found);
        } else if found.is_none() && self.pairs.len() < MAX_PAIRS {
            let pair =
                Pair { ends: way, qpns: (None, data.qpn), first: at, traffic: Traffic::default() };
            self.unanswered.entry(way).or_default().push(self.pairs.len());
            found = Some(
                *self.by_qp.entry((way, data.qpn)).or_insert((self.pairs.len(), Side::Active)),
            );
            self.pairs.push(Some(pair.into()));
        }
        if let Some((pair, from)) = self.found(found) {
            pair.traffic.take(at, data, from, None, false);
        }
    }

    pub(super) fn note_twin(&mut self, way: Way, qpn: Qpn) {
        if let Some((pair, from)) = self.found(self.by_qp.get(&(way, qpn)).copied()) {
            pair.traffic.seen_twice[from] += 1;
        }
    }

    fn found(&mut self, place: Option<(usize, Side)>) -> Option<(&mut Pair, Side)> {
        place.and_then(|(index, from)| Some((self.pairs[index].as_deref_mut()?, from)))
    }

    /// Finds the pair whose request `response` answers. `own` has the requests that its sender has made so far.
    fn pair_up(
        &mut self,
        asked: [Address; 2],
        response: &Data<'_>,
        own: Option<usize>,
    ) -> Option<(usize, Side)> {
        let waiting = self.unanswered.get_mut(&asked)?;
        let awaits = |&index: &usize| {
            let pair = self.pairs[index].as_ref().filter(|_| Some(index) != own);
            pair.is_some_and(|it| {
                it.qpns.0.is_none() && it.traffic.awaits(Side::Active, response.psn)
            })
        };
        let skipped = waiting.len().saturating_sub(MAX_CANDIDATES);
        let index = waiting.remove(skipped + waiting[skipped..].iter().position(awaits)?);
        let other = own.and_then(|own| self.pairs[own].take());
        let pair = self.pairs[index].as_mut()?;
        pair.qpns.0 = Some(response.qpn);
        other.into_iter().for_each(|other| pair.traffic.join(other.traffic));
        self.by_qp.insert(([asked[1], asked[0]], response.qpn), (index, Side::Passive));
        Some((index, Side::Passive))
    }

    /// Each pair, with whether the capture has any packet in the other direction.
    pub(super) fn into_pairs(self) -> impl Iterator<Item = (Pair, bool)> {
        self.pairs.into_iter().flatten().map(move |pair| {
            let sees_answers = self.ways.contains(&[pair.ends[1], pair.ends[0]]);
            (*pair, sees_answers)
        })
    }
}
