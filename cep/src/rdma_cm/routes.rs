//! The routes that were looked up lately. Asking the system costs several calls.

use core::hash::Hash;
use core::time::Duration;
use std::time::Instant;

use rustc_hash::FxHashMap;

/// How long a route is used without asking again, since the routing table can change.
const LIFE: Duration = Duration::from_secs(1);
const MAX_ROUTES: usize = 1024;

/// Up to 1,024 routes of type `R`, each under the addresses `K` that were asked about.
#[derive(Debug)]
pub struct RouteCache<K, R>(FxHashMap<K, (R, Instant)>);

impl<K, R> Default for RouteCache<K, R> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<K: Eq + Hash, R: Copy> RouteCache<K, R> {
    /// The last route for `key`, and whether it is under a second old.
    pub fn get(&self, now: Instant, key: K) -> Option<(R, bool)> {
        self.0.get(&key).map(|&(route, asked)| (route, now < asked + LIFE))
    }

    /// Keeps a route that was looked up `now`.
    pub fn insert(&mut self, now: Instant, key: K, route: R) {
        if self.0.len() >= MAX_ROUTES {
            self.0.clear();
        }
        self.0.insert(key, (route, now));
    }
}
