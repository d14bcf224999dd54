//! The routes that a transport gave lately. Asking costs several system calls.

use core::net::IpAddr;
use core::time::Duration;
use std::time::Instant;

use rdma_mad::Route;
use rustc_hash::FxHashMap;

/// How long a route is used without asking again, since the routing table can change.
const LIFE: Duration = Duration::from_secs(1);
const MAX_ROUTES: usize = 1024;

/// The keys are addresses that the application chose, so the hash needs no secret.
#[derive(Debug, Default)]
pub(crate) struct RouteCache(FxHashMap<IpAddr, (Route, Instant)>);

impl RouteCache {
    /// The last route to `peer`, and whether it is recent enough to use without asking.
    pub(crate) fn get(&self, now: Instant, peer: IpAddr) -> Option<(Route, bool)> {
        self.0.get(&peer).map(|&(route, asked)| (route, now < asked + LIFE))
    }

    pub(crate) fn insert(&mut self, now: Instant, peer: IpAddr, route: Route) {
        if self.0.len() >= MAX_ROUTES {
            self.0.clear();
        }
        self.0.insert(peer, (route, now));
    }
}
