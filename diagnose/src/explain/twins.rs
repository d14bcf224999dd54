//! Matching the two sightings of a packet that was captured at both ends.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::clocks::{JITTER, Nanos, Way};

/// Once the clocks are put right, a packet takes less than this from one end to the other.
const LONGEST_WAY: Nanos = 500_000_000;
/// The most packets that await their other sighting. They take about 50 MB.
const MAX_WAITING: usize = 300_000;

/// A packet's identity, its time and its frame.
type Key = (u64, Nanos, u64);

pub(super) struct Twins {
    /// If one file has both ends: how far apart the sightings are, for each way. Else each end has its files.
    pub(super) distances: Option<HashMap<Way, Nanos>>,
    /// Each with its file.
    waiting: BTreeMap<Key, usize>,
    oldest_first: VecDeque<Key>,
}

impl Twins {
    pub(super) fn new(distances: Option<HashMap<Way, Nanos>>) -> Self {
        Self { distances, waiting: BTreeMap::new(), oldest_first: VecDeque::new() }
    }

    /// The frame of the packet's other sighting, if that has come.
    pub(super) fn other_of(
        &mut self,
        key @ (packet, time, _): Key,
        way: Way,
        file: usize,
    ) -> Option<u64> {
        let (distance, slack) = match &self.distances {
            Some(distances) => (*distances.get(&way)?, JITTER),
            None => (0, LONGEST_WAY),
        };
        let near = |at: Nanos| {
            let around =
                self.waiting.range((packet, at - slack, 0)..=(packet, at + slack, u64::MAX));
            around.rev().take(64).map(move |(key, its_file)| ((key.1 - at).abs(), *key, *its_file))
        };
        let other = near(time - distance)
            .chain(near(time + distance))
            .filter(|&(.., its_file)| self.distances.is_some() || its_file != file)
            .min();
        if let Some((_, other, _)) = other {
            self.waiting.remove(&other);
            return Some(other.2);
        }
        self.waiting.insert(key, file);
        self.oldest_first.push_back(key);
        if self.oldest_first.len() > MAX_WAITING {
            self.oldest_first.pop_front().map(|oldest| self.waiting.remove(&oldest));
        }
        None
    }

    /// In a merged file: how late the packets of this way are that only their sender's end has seen.
    /// The end whose clock is ahead is the one whose packets seem to take less time.
    pub(super) fn lateness(&self, [from, to]: Way) -> Nanos {
        let distance = |way| self.distances.as_ref()?.get(&way).copied();
        distance([from, to]).filter(|own| Some(*own) < distance([to, from])).unwrap_or(0)
    }
}
