//! The transport, behind a lock of its own.
//!
//! A transport can stall: a tap writes to a disk, and umad reads sysfs. Only the thread that is
//! using it then waits. The others leave their messages for the worker, and answer their questions
//! from what the transport said last.

use std::boxed::Box;
use std::net::IpAddr;
use std::time::{Duration, Instant};
use std::vec::Vec;
use std::{io, iter};

use rdma_mad::{Datagram, Route};
use rustc_hash::FxHashMap;
use umad_io::{Stats, Transport};

use super::backend::Input;
use super::sync::{self, Mutex, MutexGuard};

/// How long a route is believed without asking, since the routing table can change.
const ROUTE_LIFE: Duration = Duration::from_secs(1);
const MAX_ROUTES: usize = 1024;
/// Room for more datagrams than this is not kept.
const USUAL_BATCH: usize = 4096;

pub(super) struct Wire {
    /// The socket CM has none.
    pub(super) has_mads: bool,
    open: Mutex<Open>,
    last_said: Mutex<LastSaid>,
}

struct Open {
    /// `None` once the endpoint has closed, and for the socket CM.
    transport: Option<Box<dyn Transport>>,
    batch: Vec<Datagram>,
}

#[derive(Default)]
struct LastSaid {
    routes: FxHashMap<IpAddr, (Route, Instant)>,
    stats: Stats,
}

/// The right to send the next batch. Whoever has it takes the backend's messages, so they leave in
/// the order in which they were queued.
pub(super) struct Sender<'a>(MutexGuard<'a, Open>);

impl Sender<'_> {
    pub(super) fn load(&mut self, batch: &[Datagram]) {
        self.0.batch.clear();
        self.0.batch.shrink_to(batch.len().max(USUAL_BATCH));
        self.0.batch.extend_from_slice(batch);
    }

    pub(super) fn send(mut self) -> io::Result<()> {
        match &mut *self.0 {
            Open { transport: Some(transport), batch } if !batch.is_empty() => {
                transport.send(batch)
            }
            _ => Ok(()),
        }
    }
}

impl Wire {
    pub(super) fn new(transport: Option<Box<dyn Transport>>) -> Self {
        let (has_mads, open) = (transport.is_some(), Open { transport, batch: Vec::new() });
        Self { has_mads, open: Mutex::new(open), last_said: Mutex::default() }
    }

    /// Waits for the transport.
    pub(super) fn sender(&self) -> Sender<'_> {
        Sender(sync::lock(&self.open))
    }

    /// `None` if another thread is using the transport.
    pub(super) fn try_sender(&self) -> Option<Sender<'_>> {
        sync::try_lock(&self.open).map(Sender)
    }

    /// Replaces `input` with one batch.
    pub(super) fn receive(&self, input: &mut Input) -> io::Result<()> {
        let mut open = sync::lock(&self.open);
        input.mads.clear();
        input.undelivered.clear();
        (input.began, input.packets) = (Instant::now(), 0);
        let Some(transport) = &mut open.transport else { return Ok(()) };
        input.subnet = transport.subnet();
        input.packets =
            transport.receive(&mut |route, mad| input.mads.push(Datagram::new(*route, mad)))?;
        input.undelivered.extend(iter::from_fn(|| transport.poll_unreachable()));
        self.note_stats(&open);
        Ok(())
    }

    /// The route to `peer`, if there is a transport. It waits for that only if the peer is new.
    pub(super) fn route(&self, peer: IpAddr) -> io::Result<Option<Route>> {
        let known = sync::lock(&self.last_said).routes.get(&peer).copied();
        let mut open = match known {
            Some((route, asked)) if asked.elapsed() < ROUTE_LIFE => return Ok(Some(route)),
            Some((route, _)) => match sync::try_lock(&self.open) {
                Some(open) => open,
                None => return Ok(Some(route)),
            },
            None => sync::lock(&self.open),
        };
        let Some(transport) = &mut open.transport else { return Ok(None) };
        let route = transport.route(peer)?;
        let routes = &mut sync::lock(&self.last_said).routes;
        if routes.len() >= MAX_ROUTES {
            routes.clear();
        }
        routes.insert(peer, (route, Instant::now()));
        Ok(Some(route))
    }

    /// Whether the transport rules out listening on `ip`.
    pub(super) fn lacks(&self, ip: IpAddr) -> bool {
        let lacks = |transport: &dyn Transport| !transport.serves(ip.to_canonical());
        !ip.to_canonical().is_unspecified()
            && sync::lock(&self.open).transport.as_deref().is_some_and(lacks)
    }

    pub(super) fn stats(&self) -> Stats {
        if let Some(open) = sync::try_lock(&self.open) {
            self.note_stats(&open);
        }
        sync::lock(&self.last_said).stats
    }

    fn note_stats(&self, open: &Open) {
        if let Some(transport) = &open.transport {
            sync::lock(&self.last_said).stats = transport.stats();
        }
    }

    /// Drops the transport, which frees its port.
    pub(super) fn close(&self) {
        let mut open = sync::lock(&self.open);
        self.note_stats(&open);
        open.transport = None;
    }
}
