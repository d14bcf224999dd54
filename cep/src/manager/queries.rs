//! What the application reads back by cid.

use rdma_mad::{Guid, Kind, Mad, Route, ServiceId};

use super::Manager;
use super::table::Direction;
use crate::machine::Role;
use crate::{CallError, Cid, Config, Counters, PrivateData, QpAttrs, QpStage, State, pdata, qp};

impl Manager {
    /// The private data of the newest REQ, REP, REJ, DREQ or SIDR message that the peer sent, or
    /// `None` if it has sent none.
    ///
    /// The data is cached before the message's event is queued, and stays until
    /// [`destroy`](Self::destroy). Duplicates, and messages that the state ignores, change nothing.
    #[inline]
    pub fn get_pdata(&self, cid: Cid) -> Result<Option<PrivateData>, CallError> {
        self.pdata_where(cid, pdata::is_reported)
    }

    /// The private data of the peer's last message of one kind, however many others came after it.
    #[inline]
    pub fn get_pdata_of(&self, cid: Cid, message: Kind) -> Result<Option<PrivateData>, CallError> {
        self.pdata_where(cid, |kind| kind == message)
    }

    #[inline(always)]
    fn pdata_where(
        &self,
        cid: Cid,
        wanted: impl Fn(Kind) -> bool,
    ) -> Result<Option<PrivateData>, CallError> {
        let Some(mad) = self.received_where(cid, wanted)? else { return Ok(None) };
        Ok(Some(PrivateData::of(mad, self.depths(self.at(cid.slot)))))
    }

    /// The whole of the peer's last message of one kind, for its other fields: the ARI and the
    /// redirect of a REJ, the QPN of a SIDR_REP, the path of a LAP, the ECE options.
    #[inline]
    pub fn received(&self, cid: Cid, message: Kind) -> Result<Option<&Mad>, CallError> {
        self.received_where(cid, |kind| kind == message)
    }

    #[inline]
    fn received_where(
        &self,
        cid: Cid,
        wanted: impl Fn(Kind) -> bool,
    ) -> Result<Option<&Mad>, CallError> {
        match self.endpoint(cid) {
            Ok(endpoint) => Ok(self.store.newest(endpoint.history, |direction, kind| {
                direction == Direction::Received && wanted(kind)
            })),
            Err(unknown) => self.listeners.get(cid).map(|_| None).ok_or(unknown),
        }
    }

    /// Where the endpoint is in the protocol.
    #[inline]
    pub fn state(&self, cid: Cid) -> Result<State, CallError> {
        self.endpoint(cid)
            .map(|endpoint| endpoint.machine.state())
            .or_else(|unknown| self.listeners.get(cid).map(|_| State::Listening).ok_or(unknown))
    }

    /// The addresses of a connection's or a look-up's messages.
    pub fn route(&self, cid: Cid) -> Result<Route, CallError> {
        self.state(cid)?;
        self.endpoint(cid)
            .map(|endpoint| endpoint.route)
            .or(Err(CallError::Invalid("a listener has no route")))
    }

    /// The service that a listener listens on, or that a request asked for.
    pub fn service_id(&self, cid: Cid) -> Result<ServiceId, CallError> {
        if let Some(listener) = self.listeners.get(cid) {
            return Ok(listener.service);
        }
        let is_request = |_, kind| matches!(kind, Kind::Req | Kind::SidrReq);
        let request = self.store.newest(self.endpoint(cid)?.history, is_request);
        Ok(request.and_then(Mad::requested_service).unwrap_or_default())
    }

    /// The attributes for one step of the connection's QP. The active side has those of INIT at
    /// once, and the rest from the reply on. The passive side has all of them from the request on.
    pub fn qp_attrs(&self, cid: Cid, stage: QpStage) -> Result<QpAttrs, CallError> {
        let state = self.state(cid)?;
        let not_a_connection = qp::no_attrs(state, "only a connection has them");
        let endpoint = self.endpoint(cid).or(Err(not_a_connection))?;
        let peer_is_known =
            endpoint.machine.role() == Role::Passive || self.rep(endpoint).is_some();
        self.negotiated(endpoint).ok_or(not_a_connection)?.attrs(stage, state, peer_is_known)
    }

    /// What has been sent, received and refused so far.
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// The settings that the manager was made with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The GUID that peers know this manager by.
    pub fn ca_guid(&self) -> Guid {
        self.ca_guid
    }

    /// Whether nothing but listeners is left: no endpoint, lingering or not, and nothing to send.
    pub fn is_idle(&self) -> bool {
        let indexes = [&self.by_local_id, &self.by_remote_id, &self.by_remote_qp];
        self.endpoints.is_empty()
            && self.store.is_empty()
            && self.peers.is_empty()
            && indexes.iter().all(|index| index.is_empty())
            && self.timers.first().is_none()
            && self.datagrams.is_empty()
            && [self.half_open, self.lingering, self.disconnecting] == [0; 3]
    }

    /// Whether some endpoint, destroyed or not, is still repeating a DREQ.
    #[cfg(feature = "std")]
    pub(crate) fn is_disconnecting(&self) -> bool {
        self.disconnecting > 0
    }
}
