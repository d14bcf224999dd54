//! A connection, and the two handles that come before it.

use std::boxed::Box;
use std::net::SocketAddr;

use super::error::{Error, Refused};
use super::ownership::OwnedCid;
use super::state::EndpointState;
use super::wait::{Subject, Wait};
use crate::{
    AcceptParams, CallError, Cid, DisconnectReason, FlatQpAttrs, Outcome, PrivateData, QpAttrs,
    QpStage, RejectParams,
};

/// The queries that every handle with a peer has.
macro_rules! peer_queries {
    ($message:literal) => {
        /// Its name in the endpoint's queries and logs.
        pub fn cid(&self) -> Cid {
            self.0.cid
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
        /// In a forked child it is empty, unless it was asked for before the fork.
        pub fn pdata(&self) -> &PrivateData {
            self.0.peers_pdata()
        }
    };
}
pub(super) use peer_queries;

macro_rules! qp_methods {
    () => {
        /// The attributes for one step of our QP.
        pub fn qp_attrs(&self, stage: QpStage) -> Result<QpAttrs, Error> {
            self.0.core().query(|backend| backend.qp_attrs(self.cid(), stage))
        }

        /// The attributes of all three steps at once, as plain numbers.
        pub fn flat_qp_attrs(&self) -> Result<FlatQpAttrs, Error> {
            FlatQpAttrs::gather(|stage| self.qp_attrs(stage))
        }

        /// Runs `action` when the connection ends, or now if it has ended. Stop your QP in it: a
        /// peer that disconnects gets its DREP only afterwards. Set it before you accept or
        /// confirm, and the peer cannot come first. It replaces any earlier action.
        ///
        /// It runs on the thread that ends the connection, or on a helper thread if the peer does.
        pub fn on_end(&self, action: impl FnOnce() + Send + 'static) {
            self.0.core().on_end(self.cid(), action);
        }

        /// From now on, a peer that disconnects gets its DREP only when we disconnect too, or drop
        /// the connection. It is for a QP that is stopped by a task, in place of `on_end`.
        pub fn hold_drep(&self) -> Result<(), Error> {
            self.0.core().own()?.with(|state| state.hold_drep(self.cid()));
            Ok(())
        }
    };
}

/// Rejects, unless the peer has gone and there is nothing left to reject.
fn reject(owned: &OwnedCid, params: &RejectParams<'_>) -> Result<(), Error> {
    match owned.call(|backend, cid| backend.reject(cid, params)) {
        Err(Error::Ended(_)) => Ok(()),
        result => result,
    }
}

/// A peer's request to connect. Dropping it rejects it.
#[derive(Debug)]
pub struct Request(pub(super) OwnedCid);

impl Request {
    peer_queries!("request");
    qp_methods!();

    /// Sends an MRA, which tells the peer at once that the answer will take long.
    pub fn delay(&self) -> Result<(), Error> {
        self.0.call(|backend, cid| backend.delay(cid))
    }

    /// Accepts. The peer may send as soon as it has the reply, so bring the QP to RTS first.
    /// The wait completes when the peer confirms, or disconnects before its confirmation arrives.
    ///
    /// If `params` do not fit, the wait fails, and dropping it rejects the request.
    pub fn accept(self, params: &AcceptParams<'_>) -> Wait<Connection> {
        self.try_accept(params)
            .unwrap_or_else(|refused| refused.handle.into_wait(Some(refused.error.into())))
    }

    /// The same, but if `params` do not fit, the request is handed back unanswered.
    pub fn try_accept(
        self,
        params: &AcceptParams<'_>,
    ) -> Result<Wait<Connection>, Box<Refused<Self>>> {
        match self.0.call(|backend, cid| backend.accept(cid, params)) {
            Err(Error::Call(error @ (CallError::TooLong(_) | CallError::Invalid(_)))) => {
                Err(Refused { handle: self, error }.into())
            }
            accepted => Ok(self.into_wait(accepted.err())),
        }
    }

    fn into_wait(mut self, failure: Option<Error>) -> Wait<Connection> {
        // The copy has the depths that the peer asked for, and the connection's has those agreed.
        self.0.pdata.take();
        Wait::owning(self.0, Connection::when_established).unless(failure)
    }

    /// Rejects. If `params` do not fit, it fails and changes nothing.
    pub fn reject(&self, params: &RejectParams<'_>) -> Result<(), Error> {
        reject(&self.0, params)
    }
}

/// A peer's acceptance of our request. Dropping it rejects it.
#[derive(Debug)]
pub struct Reply(OwnedCid);

impl Reply {
    peer_queries!("reply");
    qp_methods!();

    /// Sends an MRA, which tells the peer at once that the answer will take long.
    pub fn delay(&self) -> Result<(), Error> {
        self.0.call(|backend, cid| backend.delay(cid))
    }

    pub(super) fn when_received(
        state: &mut EndpointState,
        subject: Subject<'_>,
    ) -> Result<Option<Self>, Error> {
        let progress = subject.owned.as_ref().ok_or(Error::Closed)?.check_alive(state)?;
        Ok(subject.owned.take_if(|_| progress.replied).map(Self))
    }

    /// Confirms, once the QP is in RTS. It fails if the peer has given up meanwhile.
    pub fn confirm(self) -> Result<Connection, Error> {
        self.0.call(|backend, cid| backend.confirm(cid))?;
        Ok(Connection(self.0))
    }

    /// Rejects. If `params` do not fit, it fails and changes nothing.
    pub fn reject(&self, params: &RejectParams<'_>) -> Result<(), Error> {
        reject(&self.0, params)
    }
}

/// A connection that came up. Dropping it disconnects it.
///
/// Nobody has to wait on it: the endpoint answers the peer's disconnect by itself.
#[derive(Debug)]
pub struct Connection(OwnedCid);

impl Connection {
    peer_queries!("request or reply");
    qp_methods!();

    pub(super) fn when_established(
        state: &mut EndpointState,
        subject: Subject<'_>,
    ) -> Result<Option<Self>, Error> {
        let owned = subject.owned.as_ref().ok_or(Error::Closed)?;
        // A DREQ that overtakes the RTU proves that the peer's side was up.
        let came_up = state.progress(owned.cid).is_some_and(|progress| {
            progress.established || progress.outcome == Some(Outcome::Disconnected)
        });
        if !came_up {
            owned.check_alive(state)?;
        }
        Ok(subject.owned.take_if(|_| came_up).map(Self))
    }

    /// Begins to disconnect, and waits as [`disconnected`](Self::disconnected) does. It may be
    /// repeated and may race with the peer's. Dropping the wait does not stop it.
    pub fn disconnect(&self) -> Wait<Outcome> {
        self.0.core().ending_command(Some(self.cid()), |state| state.disconnect(self.cid()));
        self.disconnected()
    }

    /// Waits for the connection to end, whichever side ends it. If it has, that is at once.
    pub fn disconnected(&self) -> Wait<Outcome> {
        Wait::on(&self.0.endpoint, Some(self.cid()), |state, subject| {
            let progress = subject.cid.and_then(|cid| state.progress(cid));
            // There is none once the connection is dropped.
            Ok(progress.map_or(Some(Outcome::Disconnected), |progress| progress.outcome))
        })
    }

    /// Why it ended, once it has ended with [`Outcome::Disconnected`].
    pub fn disconnect_reason(&self) -> Option<DisconnectReason> {
        self.0.core().own().ok()?.with(|state| {
            let has_ended = state.progress(self.cid())?.outcome == Some(Outcome::Disconnected);
            // The backend has none if the endpoint stopped while our DREQ was unanswered.
            let reason = state.backend.disconnect_reason(self.cid());
            has_ended.then_some(reason.unwrap_or(DisconnectReason::NoAnswer))
        })
    }
}
