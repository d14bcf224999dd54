//! The lock round the hub, and who keeps it alive.

use std::boxed::Box;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, io};

use rdma_mad::Kind;

use super::Notifier;
use super::hub::Hub;
use crate::provider::Engine;
use crate::{Cid, Error, PrivateData};

/// How long the last handle's drop waits for peers to acknowledge their disconnects.
const LINGER: Duration = Duration::from_millis(250);

/// What the handles and the pump share.
pub(super) struct Shared {
    hub: Mutex<Hub>,
    /// Makes the pump look again.
    pub(super) kick: Notifier,
}

impl Shared {
    pub(super) fn new(engine: Box<dyn Engine>) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self { hub: Mutex::new(Hub::new(engine)), kick: Notifier::new()? }))
    }

    /// Runs `work` under the lock, then wakes whoever it concerns.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Hub) -> T) -> T {
        let mut hub = self.hub.lock().unwrap_or_else(PoisonError::into_inner);
        let result = work(&mut hub);
        let (woken, _replaced) = (std::mem::take(&mut hub.woken), hub.replaced.take());
        drop(hub);
        woken.into_iter().for_each(Waker::wake);
        result
    }

    /// Runs a command, sends its messages at once, and tells the pump of any earlier deadline.
    pub(super) fn command<T>(&self, work: impl FnOnce(&mut Hub) -> T) -> T {
        self.with(|hub| {
            let result = work(hub);
            hub.settle();
            let sooner = hub.deadline().filter(|due| hub.pump_due.is_none_or(|known| *due < known));
            if sooner.is_some() || !hub.is_running() {
                hub.pump_due = sooner;
                self.kick.notify();
            }
            result
        })
    }
}

/// The application's hold on an endpoint. When the last one goes, the endpoint closes.
pub(super) struct Lease {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Lease {
    pub(super) fn new(shared: Arc<Shared>, thread: Option<JoinHandle<()>>) -> Arc<Self> {
        Arc::new(Self { shared, thread })
    }

    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.shared.command(|hub| hub.close(LINGER));
        // Joining frees the port before the drop returns. A waker can drop us on that very thread.
        if let Some(pump) =
            self.thread.take().filter(|pump| pump.thread().id() != thread::current().id())
        {
            let _ = pump.join();
        }
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// Owns a cid, and destroys it when dropped. Never drop one under the lock.
#[derive(Debug)]
pub(super) struct Owner {
    pub(super) lease: Arc<Lease>,
    pub(super) cid: Cid,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.lease.shared().command(|hub| hub.destroy(self.cid));
    }
}

/// An [`Owner`] whose peer has spoken, with what never changes from then on.
#[derive(Debug)]
pub(super) struct Handle {
    pub(super) owner: Owner,
    pub(super) addresses: [SocketAddr; 2],
    pub(super) pdata: PrivateData,
}

impl Handle {
    /// Takes `owner`, but only if it succeeds.
    pub(super) fn new(
        hub: &mut Hub,
        owner: &mut Option<Owner>,
        message: Kind,
    ) -> Result<Self, Error> {
        let cid = owner.as_ref().ok_or(Error::Closed)?.cid;
        let addresses = hub.entry(cid)?.addresses;
        let pdata = hub.engine.pdata(cid, Some(message))?.ok_or(Error::Closed)?;
        Ok(Self { owner: owner.take().ok_or(Error::Closed)?, addresses, pdata })
    }

    pub(super) fn shared(&self) -> &Shared {
        self.owner.lease.shared()
    }
}
