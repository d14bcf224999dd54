//! A connection, and the two handles that come before it.

use std::net::SocketAddr;

use rdma_mad::Kind;

use super::Wait;
use super::hub::Hub;
use super::shared::Handle;
use super::wait::Subject;
use crate::{AcceptParams, Cid, Error, Outcome, PrivateData, QpAttrs, QpStage, RejectParams};

/// The queries that every handle with a peer has.
macro_rules! peer_queries {
    ($message:literal) => {
        /// Its name in the endpoint's queries and logs.
        pub fn cid(&self) -> Cid {
            self.0.owner.cid
        }

        /// Our address.
        pub fn local_addr(&self) -> SocketAddr {
            self.0.addresses[0]
        }

        /// The peer's address.
        pub fn peer_addr(&self) -> SocketAddr {
            self.0.addresses[1]
        }

        #[doc = concat!("The private data of the peer's ", $message, ".")]
        pub fn pdata(&self) -> &PrivateData {
            &self.0.pdata
        }
    };
}
pub(super) use peer_queries;

macro_rules! qp_query {
    () => {
        /// The attributes for one step of our QP.
        pub fn qp_attrs(&self, stage: QpStage) -> Result<QpAttrs, Error> {
            Ok(self.0.shared().with(|hub| hub.engine.qp_attrs(self.cid(), stage))?)
        }
    };
}

/// Rejects, unless the peer has gone and there is nothing left to reject.
fn reject(handle: &Handle, params: &RejectParams<'_>) -> Result<(), Error> {
    let cid = handle.owner.cid;
    handle.shared().command(|hub| match hub.check_alive(cid) {
        Ok(()) => Ok(hub.engine.reject(cid, params)?),
        Err(_) => Ok(()),
    })
}

/// A peer's request to connect. Dropping it rejects it.
#[derive(Debug)]
pub struct Request(pub(super) Handle);

impl Request {
    peer_queries!("request");
    qp_query!();

    /// Accepts. The peer may send as soon as it has the reply, so bring the QP to RTS first.
    /// The wait completes when the peer confirms, or disconnects before its confirmation arrives.
    pub fn accept(self, params: &AcceptParams<'_>) -> Wait<Connection> {
        let cid = self.cid();
        let refused = self.0.shared().command(|hub| {
            hub.check_alive(cid).and_then(|()| Ok(hub.engine.accept(cid, params)?)).err()
        });
        Wait::owning(self.0.owner, Connection::when_established).unless(refused)
    }

    /// Rejects. If `params` do not fit, it fails and rejects without them.
    pub fn reject(self, params: &RejectParams<'_>) -> Result<(), Error> {
        reject(&self.0, params)
    }
}

/// A peer's acceptance of our request. Dropping it rejects it.
#[derive(Debug)]
pub struct Reply(Handle);

impl Reply {
    peer_queries!("reply");
    qp_query!();

    pub(super) fn when_received(
        hub: &mut Hub,
        subject: &mut Subject,
    ) -> Result<Option<Self>, Error> {
        let cid = subject.cid.ok_or(Error::Closed)?;
        hub.check_alive(cid)?;
        let replied = hub.entry(cid)?.replied;
        replied.then(|| Handle::new(hub, &mut subject.owner, Kind::Rep).map(Self)).transpose()
    }

    /// Confirms, once the QP is in RTS. It fails if the peer has given up meanwhile.
    pub fn confirm(self) -> Result<Connection, Error> {
        let cid = self.cid();
        self.0
            .shared()
            .command(|hub| hub.check_alive(cid).and_then(|()| Ok(hub.engine.confirm(cid)?)))?;
        Ok(Connection(self.0))
    }

    /// Rejects. If `params` do not fit, it fails and rejects without them.
    pub fn reject(self, params: &RejectParams<'_>) -> Result<(), Error> {
        reject(&self.0, params)
    }
}

/// A connection that came up. Dropping it disconnects it.
///
/// Nobody has to wait on it: the endpoint answers the peer's disconnect by itself.
#[derive(Debug)]
pub struct Connection(Handle);

impl Connection {
    peer_queries!("request or reply");
    qp_query!();

    pub(super) fn when_established(
        hub: &mut Hub,
        subject: &mut Subject,
    ) -> Result<Option<Self>, Error> {
        let cid = subject.cid.ok_or(Error::Closed)?;
        let entry = hub.entry(cid)?;
        if !entry.established && entry.outcome != Some(Outcome::Disconnected) {
            return hub.check_alive(cid).map(|()| None);
        }
        let message = if entry.replied { Kind::Rep } else { Kind::Req };
        Handle::new(hub, &mut subject.owner, message).map(|handle| Some(Self(handle)))
    }

    /// Begins to disconnect, and waits as [`disconnected`](Self::disconnected) does. It may be
    /// repeated and may race with the peer's. Dropping the wait does not stop it.
    pub fn disconnect(&self) -> Wait<Outcome> {
        self.0.shared().command(|hub| hub.disconnect(self.cid()));
        self.disconnected()
    }

    /// Waits for the connection to end, whichever side ends it. If it has, that is at once.
    pub fn disconnected(&self) -> Wait<Outcome> {
        Wait::on(&self.0.owner.lease, Some(self.cid()), |hub, subject| {
            let entry = subject.cid.and_then(|cid| hub.entry(cid).ok());
            // No entry means that the connection was dropped.
            Ok(entry.map_or(Some(Outcome::Disconnected), |entry| entry.outcome))
        })
    }

    /// Runs `action` when the connection ends, before the peer is told, or now if it has ended.
    #[cfg(feature = "verbs")]
    pub(crate) fn on_end(&self, action: impl FnOnce() + Send + 'static) {
        self.0.shared().with(|hub| match hub.entry(self.cid()) {
            Ok(entry) if entry.outcome.is_none() => {
                entry.on_end = Some(std::boxed::Box::new(action))
            }
            _ => action(),
        });
    }
}
