//! What dropping a handle does: it destroys its cid, and the last one closes the endpoint.

use std::boxed::Box;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::{fmt, mem};

use rdma_mad::Kind;

use super::backend::Backend;
use super::core::Core;
use super::error::Error;
use super::state::{EndpointState, Progress};
use crate::{CLOSE_LIMIT, CallError, Cid, PrivateData};

/// Every handle has a share in this. When the last one goes, the endpoint closes.
pub(super) struct KeepOpen {
    pub(super) core: Arc<Core>,
    /// The worker's thread, unless it is a task.
    pub(super) thread: Option<JoinHandle<()>>,
}

impl Drop for KeepOpen {
    fn drop(&mut self) {
        if self.core.is_forked() {
            // Dropping the transport or the thread's handle could act on the parent's.
            return mem::forget((Arc::clone(&self.core), self.thread.take()));
        }
        self.core.command(|state| state.close(CLOSE_LIMIT));
        // Joining frees the port before the drop returns. A waker can drop us on that very thread.
        if let Some(worker) =
            self.thread.take().filter(|worker| worker.thread().id() != thread::current().id())
        {
            let _ = worker.join();
        }
    }
}

impl fmt::Debug for KeepOpen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// Owns a cid, as an `OwnedFd` does a descriptor. Never drop one under the state's lock.
#[derive(Debug)]
pub(super) struct OwnedCid {
    pub(super) endpoint: Arc<KeepOpen>,
    pub(super) cid: Cid,
    /// Ours and the peer's. A listener has its own twice.
    pub(super) addresses: [SocketAddr; 2],
    /// A copy of the private data of the peer's request or reply, made only if it is asked for.
    pub(super) pdata: OnceLock<Box<PrivateData>>,
}

impl OwnedCid {
    pub(super) fn new(endpoint: &Arc<KeepOpen>, cid: Cid, addresses: [SocketAddr; 2]) -> Self {
        Self { endpoint: Arc::clone(endpoint), cid, addresses, pdata: OnceLock::new() }
    }

    pub(super) fn core(&self) -> &Arc<Core> {
        &self.endpoint.core
    }

    pub(super) fn check_alive(&self, state: &EndpointState) -> Result<Progress, Error> {
        state.check_alive(self.cid, &self.addresses)
    }

    /// Makes a call on the backend, unless the connection has ended.
    pub(super) fn call(
        &self,
        call: impl FnOnce(&mut dyn Backend, Cid) -> Result<(), CallError>,
    ) -> Result<(), Error> {
        self.core().own()?.command(|state| {
            self.check_alive(state)?;
            Ok(call(&mut *state.backend, self.cid)?)
        })
    }

    /// The private data of the peer's request or reply, which must have come.
    pub(super) fn peers_pdata(&self) -> &PrivateData {
        self.pdata.get_or_init(|| {
            let of =
                |kind| self.core().query(|backend| backend.pdata(self.cid, Some(kind))).ok()?;
            let pdata = [Kind::Req, Kind::Rep, Kind::SidrReq].into_iter().find_map(of);
            // The data is cached for as long as the cid is held, so only a forked child finds none.
            Box::new(pdata.unwrap_or(PrivateData::new(Kind::Req, &[], Default::default())))
        })
    }
}

impl Drop for OwnedCid {
    fn drop(&mut self) {
        self.core().ending_command(Some(self.cid), |state| state.destroy(self.cid));
    }
}
