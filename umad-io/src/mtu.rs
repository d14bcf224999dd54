//! The largest path MTU that our interface carries towards a peer.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rdma_mad::{Gid, Kind, MAD_LEN, Mtu, Route};
use rustix::net::sockopt;

use crate::source;

/// How long an answer is believed.
const FRESH: Duration = Duration::from_secs(1);
/// The most peers that are asked about in that time. A flood from more is taken to fit.
const MAX_PEERS: usize = 4096;

#[derive(Debug)]
pub(crate) struct Mtus {
    /// What the user said, in place of asking.
    fixed: Option<Mtu>,
    known: HashMap<(Gid, Gid, u32), Option<Mtu>>,
    since: Instant,
}

impl Mtus {
    pub(crate) fn new(fixed: Option<Mtu>) -> Self {
        Self { fixed, known: HashMap::new(), since: Instant::now() }
    }

    /// The value of [`Route::max_mtu`].
    pub(crate) fn along(&mut self, route: &Route) -> Option<Mtu> {
        if self.fixed.is_some() {
            return self.fixed.filter(is_a_limit);
        }
        if self.since.elapsed() > FRESH {
            self.known.clear();
            self.since = Instant::now();
        }
        let key = (route.local_gid, route.remote_gid, route.scope_id);
        if self.known.len() >= MAX_PEERS {
            return *self.known.get(&key)?;
        }
        *self.known.entry(key).or_insert_with(|| ask(route).filter(is_a_limit))
    }
}

/// Whether `mad` is a REQ, the one message that names an MTU.
pub(crate) fn is_req(mad: &[u8; MAD_LEN]) -> bool {
    mad[16..18] == (Kind::Req as u16).to_be_bytes()
}

fn is_a_limit(mtu: &Mtu) -> bool {
    *mtu < Mtu::BYTES_4096
}

fn ask(route: &Route) -> Option<Mtu> {
    let peer = route.remote_gid.ip();
    let probe = source::probe(route.local_gid.ip(), peer, route.scope_id).ok()?;
    let ip_mtu = if peer.is_ipv4() { sockopt::ip_mtu(&probe) } else { sockopt::ipv6_mtu(&probe) };
    Some(Mtu::for_ip_mtu(ip_mtu.ok()? as usize))
}
