//! What the application reads back by cid.

use rdma_mad::{Guid, Kind, Mad, Route, ServiceId};

use super::Manager;
use super::table::{Direction, Which};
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
        self.pdata_where(cid, Which::any_of(Direction::Received, pdata::REPORTED))
    }

    /// The private data of the peer's last message of one kind, however many others came after it.
    #[inline]
    pub fn get_pdata_of(&self, cid: Cid, message: Kind) -> Result<Option<PrivateData>, CallError> {
        self.pdata_where(cid, Which::one(Direction::Received, message))
    }

    #[inline(always)]
    fn pdata_where(&self, cid: Cid, wanted: Which) -> Result<Option<PrivateData>, CallError> {
        let Some(mad) = self.received_where(cid, wanted)? else { return Ok(None) };
        Ok(Some(PrivateData::of(mad, self.at(cid.slot).depths)))
    }

    /// The whole of the peer's last message of one kind, for its other fields: the ARI and the
    /// redirect of a REJ, the QPN of a SIDR_REP, the path of a LAP, the ECE options.
    #[inline]
    pub fn received(&self, cid: Cid, message: Kind) -> Result<Option<&Mad>, CallError> {
        self.received_where(cid, Which::one(Direction::Received, message))
    }

    #[inline(always)]
    fn received_where(&self, cid: Cid, wanted: Which) -> Result<Option<&Mad>, CallError> {
        match self.cep(cid) {
            Ok(cep) => Ok(self.store.newest(cep.history, wanted)),
            Err(unknown) => self.listeners.get(cid).map(|_| None).ok_or(unknown),
        }
    }

    /// Where the CEP is in the protocol.
    #[inline]
    pub fn state(&self, cid: Cid) -> Result<State, CallError> {
        self.cep(cid)
            .map(|cep| cep.machine.state())
            .or_else(|unknown| self.listeners.get(cid).map(|_| State::Listening).ok_or(unknown))
    }

    /// The addresses of a connection's or a look-up's messages.
    pub fn route(&self, cid: Cid) -> Result<Route, CallError> {
        self.state(cid)?;
        self.cep(cid).map(|cep| cep.route).or(Err(CallError::Invalid("a listener has no route")))
    }

    /// The service that a listener listens on, or that a request asked for.
    pub fn service_id(&self, cid: Cid) -> Result<ServiceId, CallError> {
        if let Some(listener) = self.listeners.get(cid) {
            return Ok(listener.service);
        }
        let request = self
            .store
            .newest(self.cep(cid)?.history, Which::either_way(&[Kind::Req, Kind::SidrReq]));
        Ok(request.and_then(Mad::requested_service).unwrap_or_default())
    }

    /// The attributes for one step of the connection's QP. The active side has those of INIT at
    /// once, and the rest from the reply on. The passive side has all of them from the request on.
    pub fn qp_attrs(&self, cid: Cid, stage: QpStage) -> Result<QpAttrs, CallError> {
        let state = self.state(cid)?;
        let not_a_connection = qp::no_attrs(state, "only a connection has them");
        let cep = self.cep(cid).or(Err(not_a_connection))?;
        let peer_is_known = cep.machine.role() == Role::Passive || self.rep(cep).is_some();
        self.negotiated(cep).ok_or(not_a_connection)?.attrs(stage, state, peer_is_known)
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

    /// Whether nothing but listeners is left: no CEP, lingering or not, and nothing to send.
    pub fn is_idle(&self) -> bool {
        self.ceps.is_empty()
            && self.store.is_empty()
            && self.peers.is_empty()
            && self.by_local_id.is_empty()
            && self.by_remote_id.is_empty()
            && self.by_remote_qp.is_empty()
            && self.timers.first().is_none()
            && self.datagrams.len() == 0
            && [self.half_open, self.lingering, self.disconnecting] == [0; 3]
    }

    /// Whether some CEP, destroyed or not, is still repeating a DREQ.
    #[cfg(feature = "std")]
    pub(crate) fn is_disconnecting(&self) -> bool {
        self.disconnecting > 0
    }
}
