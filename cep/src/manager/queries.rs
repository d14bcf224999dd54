//! What the application reads back by cid.

use rdma_mad::{Guid, Kind, Mad, Req, Route, ServiceId, SidrReq, Unreachable};

use super::Manager;
use super::tables::ceps::Entry;
use crate::connection::history::Direction;
use crate::connection::machine::Role;
use crate::connection::record::Cep;
use crate::values::{pdata, qp};
use crate::{
    CallError, Cid, Config, Counters, DisconnectReason, FlatQpAttrs, PrivateData, QpAttrs, QpStage,
    State,
};

impl Manager {
    /// The private data of the newest REQ, REP, REJ, DREQ or SIDR message that the peer sent, or
    /// `None` if it has sent none.
    ///
    /// The data is cached before the message's event is queued, and stays until
    /// [`destroy`](Self::destroy). Duplicates, and messages that the state ignores, change nothing.
    #[inline]
    pub fn get_pdata(&self, cid: Cid) -> Result<Option<PrivateData>, CallError> {
        self.newest_pdata(cid, pdata::REPORTED)
    }

    /// The private data of the peer's last message of one kind, however many others came after it.
    #[inline]
    pub fn get_pdata_of(&self, cid: Cid, message: Kind) -> Result<Option<PrivateData>, CallError> {
        self.newest_pdata(cid, &[message])
    }

    #[inline]
    fn newest_pdata(&self, cid: Cid, kinds: &[Kind]) -> Result<Option<PrivateData>, CallError> {
        let Some(cep) = self.cep_or_listener(cid)? else { return Ok(None) };
        let mad = self.messages.newest(&cep.history, Direction::Received, kinds);
        Ok(mad.map(|mad| PrivateData::of(mad, cep.depths)))
    }

    /// The whole of the peer's last message of one kind, for its other fields: the ARI and the
    /// redirect of a REJ, the QPN of a SIDR_REP, the path of a LAP, the ECE options.
    #[inline]
    pub fn received(&self, cid: Cid, message: Kind) -> Result<Option<&Mad>, CallError> {
        let cep = self.cep_or_listener(cid)?;
        Ok(cep.and_then(|cep| self.messages.newest(&cep.history, Direction::Received, &[message])))
    }

    /// Where the CEP is in the protocol.
    #[inline]
    pub fn state(&self, cid: Cid) -> Result<State, CallError> {
        Ok(self.cep_or_listener(cid)?.map_or(State::Listening, |cep| cep.machine.state()))
    }

    /// What [`set_user_data`](Self::set_user_data) has kept, or else 0.
    pub fn user_data(&self, cid: Cid) -> Result<usize, CallError> {
        let of_listener = || Some(self.listeners.get(cid)?.user_data);
        let value = self.ceps.held(cid).map(|entry| entry.user_data).or_else(of_listener);
        value.ok_or(CallError::UnknownCid(cid))
    }

    /// The addresses of a connection's or a look-up's messages.
    pub fn route(&self, cid: Cid) -> Result<Route, CallError> {
        let cep = self.cep_or_listener(cid)?;
        cep.map(|cep| cep.route).ok_or(CallError::Invalid("a listener has no route"))
    }

    /// Why a connection ended with [`Outcome::Disconnected`](crate::Outcome::Disconnected), if it has.
    pub fn disconnect_reason(&self, cid: Cid) -> Result<Option<DisconnectReason>, CallError> {
        let ended = self.cep_or_listener(cid)?.filter(|cep| cep.machine.state() != State::DreqSent);
        Ok(ended.and_then(|cep| cep.disconnect_reason))
    }

    /// What the network last said of packets to the CEP's peer, unless that has been heard from
    /// since. See [`handle_unreachable`](Self::handle_unreachable).
    pub fn unreachable(&self, cid: Cid) -> Result<Option<Unreachable>, CallError> {
        self.cep_or_listener(cid)?;
        Ok(self.ceps.held(cid).and_then(|entry| self.peers.unreachable(entry.peer)))
    }

    /// The service that a listener listens on, or that a request asked for.
    pub fn service_id(&self, cid: Cid) -> Result<ServiceId, CallError> {
        let service = match self.cep_or_listener(cid)? {
            None => self.listeners.get(cid).map(|listener| listener.service),
            Some(cep) => (self.messages.either_way(&cep.history).map(Req::service_id))
                .or_else(|| self.messages.either_way(&cep.history).map(SidrReq::service_id)),
        };
        Ok(service.unwrap_or_default())
    }

    /// The attributes for one step of the connection's QP. The active side has those of INIT at
    /// once, and the rest from the reply on. The passive side has all of them from the request on.
    pub fn qp_attrs(&self, cid: Cid, stage: QpStage) -> Result<QpAttrs, CallError> {
        let state = self.state(cid)?;
        let not_a_connection = qp::no_attrs(state, "only a connection has them");
        let cep = self.cep_or_listener(cid)?.ok_or(not_a_connection)?;
        let negotiated =
            cep.negotiated(&self.messages, &self.settings.config).ok_or(not_a_connection)?;
        negotiated.attrs(stage, state, cep.machine.role() == Role::Passive || cep.has_rep)
    }

    /// The attributes of all three steps at once, as plain numbers.
    pub fn flat_qp_attrs(&self, cid: Cid) -> Result<FlatQpAttrs, CallError> {
        FlatQpAttrs::gather(|stage| self.qp_attrs(cid, stage))
    }

    /// The cid that [`Cid::to_bits`] made this integer of, unless it has been destroyed. An integer
    /// comes again only after 2^36 other cids.
    pub fn cid(&self, bits: u64) -> Option<Cid> {
        let slot = Cid::slot_in(bits)?;
        let held = |entry: &Entry| {
            Some(Cid { serial: entry.serial, slot }).filter(|&cid| self.ceps.held(cid).is_some())
        };
        let cid = self.ceps.get(slot).and_then(held).or_else(|| self.listeners.in_slot(slot))?;
        (cid.to_bits() == bits).then_some(cid)
    }

    /// The CEP of `cid`, or `None` if it names a listener.
    fn cep_or_listener(&self, cid: Cid) -> Result<Option<&Cep>, CallError> {
        match self.ceps.held(cid) {
            Some(entry) => Ok(Some(&entry.cep)),
            None => self.listeners.get(cid).map(|_| None).ok_or(CallError::UnknownCid(cid)),
        }
    }

    /// What has been sent, received and refused so far.
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// The settings that the manager was made with.
    pub fn config(&self) -> &Config {
        &self.settings.config
    }

    /// The GUID that peers know this manager by.
    pub fn ca_guid(&self) -> Guid {
        self.settings.ca_guid
    }

    /// How many DREQs, of destroyed CEPs too, have had no answer and are still being repeated.
    /// Before an exit, keep the manager running until there are none.
    pub fn unanswered_dreqs(&self) -> usize {
        self.ceps.disconnecting() as usize
    }

    /// Whether nothing but listeners is left: no CEP, lingering or not, and nothing to send.
    pub fn is_idle(&self) -> bool {
        #[cfg(debug_assertions)]
        if self.ceps.len() == 0 {
            self.audit();
        }
        self.ceps.len() == 0 && self.outbox.len() == 0
    }

    #[cfg(feature = "std")]
    pub(crate) fn has_outgoing(&self) -> bool {
        self.outbox.len() > 0
    }
}
