//! The paths that the subnet administrator has given.

use alloc::collections::BTreeMap;
use core::time::Duration;

use rdma_mad::sa::PathRecord;

use super::Wanted;
use crate::Instant;

const MAX_PATHS: usize = 4096;
/// A path that still works may no longer be the one that the subnet's policy wants.
const LIFE: Duration = Duration::from_secs(600);
/// Do not evict a path younger than this. Otherwise each request that times out would send its own query.
const MIN_AGE_TO_EVICT: Duration = Duration::from_secs(1);

/// Invariant: it has at most `MAX_PATHS`.
#[derive(Debug, Default)]
pub(super) struct Cache(BTreeMap<Wanted, (PathRecord, Instant)>);

impl Cache {
    pub(super) fn get(&self, now: Instant, wanted: &Wanted) -> Option<PathRecord> {
        let (path, learned) = self.0.get(wanted)?;
        (now.duration_since(*learned) < LIFE).then_some(*path)
    }

    pub(super) fn insert(&mut self, now: Instant, wanted: Wanted, path: PathRecord) {
        if self.0.len() >= MAX_PATHS {
            self.clear();
        }
        self.0.insert(wanted, (path, now));
    }

    pub(super) fn distrust(&mut self, now: Instant, wanted: &Wanted) {
        if self.0.get(wanted).is_some_and(|(_, learned)| *learned + MIN_AGE_TO_EVICT <= now) {
            self.0.remove(wanted);
        }
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }
}
