//! The transport, behind a lock of its own.
//!
//! A transport can stall: a tap writes to a disk, and umad reads sysfs. Only the thread that is
//! using it then waits. The others leave their messages for the worker, and answer their questions
//! from what the transport said last.

use std::boxed::Box;
use std::io;
use std::net::IpAddr;
use std::time::Instant;
use std::vec::Vec;

use rdma_mad::{Datagram, Route};
use umad_io::{Stats, Transport};

use super::sync::{self, Mutex, MutexGuard};
use crate::driver::{self, input::Batch};
use crate::rdma_cm::RouteCache;

/// Room for more datagrams than this is not kept.
const USUAL_BATCH: usize = 4096;

pub(super) struct SharedTransport {
    open: Mutex<Open>,
    cached: Mutex<Cached>,
}

struct Open {
    /// `None` once the endpoint has closed, and for the socket CM.
    transport: Option<Box<dyn Transport>>,
    batch: Vec<Datagram>,
}

#[derive(Default)]
struct Cached {
    routes: RouteCache<IpAddr, Route>,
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

impl SharedTransport {
    pub(super) fn new(transport: Option<Box<dyn Transport>>) -> Self {
        let open = Open { transport, batch: Vec::new() };
        Self { open: Mutex::new(open), cached: Mutex::default() }
    }

    /// Waits for the transport.
    pub(super) fn sender(&self) -> Sender<'_> {
        Sender(sync::lock(&self.open))
    }

    /// `None` if another thread is using the transport.
    pub(super) fn try_sender(&self) -> Option<Sender<'_>> {
        sync::try_lock(&self.open).map(Sender)
    }

    /// Replaces `batch` with the next.
    pub(super) fn receive(&self, batch: &mut Batch) -> io::Result<()> {
        let mut open = sync::lock(&self.open);
        batch.advance(open.transport.as_mut()).map(|()| self.note_stats(&open))
    }

    /// The route to `peer`, if there is a transport. Only a new peer makes this wait for the lock.
    pub(super) fn route(&self, peer: IpAddr) -> io::Result<Option<Route>> {
        let now = Instant::now();
        let known = sync::lock(&self.cached).routes.get(now, peer);
        let mut open = match known {
            Some((route, true)) => return Ok(Some(route)),
            Some((route, false)) => match sync::try_lock(&self.open) {
                Some(open) => open,
                None => return Ok(Some(route)),
            },
            None => sync::lock(&self.open),
        };
        let Some(transport) = &mut open.transport else { return Ok(None) };
        let route = transport.route(peer)?;
        sync::lock(&self.cached).routes.insert(now, peer, route);
        Ok(Some(route))
    }

    /// Fails if the transport rules out listening on `ip`.
    pub(super) fn check_local(&self, ip: IpAddr) -> io::Result<()> {
        if ip.is_unspecified() {
            return Ok(());
        }
        sync::lock(&self.open).transport.iter().try_for_each(|it| driver::check_local(it, ip))
    }

    pub(super) fn stats(&self) -> Stats {
        if let Some(open) = sync::try_lock(&self.open) {
            self.note_stats(&open);
        }
        sync::lock(&self.cached).stats
    }

    fn note_stats(&self, open: &Open) {
        if let Some(transport) = &open.transport {
            sync::lock(&self.cached).stats = transport.stats();
        }
    }

    /// Drops the transport, which frees its port.
    pub(super) fn close(&self) {
        let mut open = sync::lock(&self.open);
        self.note_stats(&open);
        open.transport = None;
    }
}
