//! The protocol behind an endpoint: the MAD manager, or the socket CM.

pub(super) mod mad;
pub(super) mod socket;

use std::net::SocketAddr;
use std::string::String;
use std::{io, time};

use rdma_mad::{Datagram, Kind, Mad, Path, QKey, Qpn, Route, ServiceId, Unreachable};

use super::error::Error;
use crate::driver::input::Batch;
use crate::{
    AcceptParams, AnswerParams, CallError, Cid, ConnectParams, Counters, DisconnectReason, Event,
    PrivateData, QpAttrs, QpStage, RejectParams, ResolveParams, Target,
};

/// A peer's datagram QP, as a look-up found it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct DatagramPeer {
    /// The QP to send to.
    pub qpn: Qpn,
    /// Its key.
    pub qkey: QKey,
    /// The path for an address handle.
    pub path: Path,
    /// What the peer said with it.
    pub pdata: PrivateData,
}

/// What a connect or a look-up is for.
#[derive(Clone, Copy)]
pub(super) enum Destination<'a> {
    /// A peer, and the transport's route to it if there is a transport.
    Address(SocketAddr, Option<Route>),
    /// The application brought its own.
    Target(&'a Target),
}

/// What the socket CM says to a service ID or a [`Target`].
const ONLY_ADDRESSES: CallError =
    CallError::Invalid("the socket CM has no service IDs or paths: give an address and a port");

/// A new cid, with our address and the peer's.
pub(super) type Started = (Cid, [SocketAddr; 2]);

/// What a turn came to.
#[derive(Default)]
pub(super) struct Processed {
    /// Whether more input may be waiting.
    pub(super) has_more: bool,
    /// Whether the backend gave back the memory that a storm had left unused.
    pub(super) has_shrunk: bool,
}

/// A backend's calls and events mean what the [`Manager`](crate::Manager)'s do, with IP addresses in place
/// of routes and services. It runs under the endpoint's lock, so none of them may block.
pub(super) trait Backend: Send {
    /// Gives the time for the calls that follow, so that they can share one reading of the clock.
    fn begin_command(&mut self, _now: time::Instant) {}

    /// Gives the address with its port filled in.
    fn listen(&mut self, address: SocketAddr, lookups: bool) -> Result<(Cid, SocketAddr), Error>;
    fn listen_on(&mut self, _service: ServiceId) -> Result<Cid, CallError> {
        Err(ONLY_ADDRESSES)
    }
    /// Gives our address and the peer's.
    fn connect(
        &mut self,
        to: Destination<'_>,
        params: &ConnectParams<'_>,
    ) -> Result<Started, Error>;
    fn resolve(
        &mut self,
        to: Destination<'_>,
        params: &ResolveParams<'_>,
    ) -> Result<Started, Error>;
    fn accept(&mut self, cid: Cid, params: &AcceptParams<'_>) -> Result<(), CallError>;
    fn confirm(&mut self, cid: Cid) -> Result<(), CallError>;
    fn reject(&mut self, cid: Cid, params: &RejectParams<'_>) -> Result<(), CallError>;
    /// It does nothing where peers never repeat themselves.
    fn delay(&mut self, _cid: Cid) -> Result<(), CallError> {
        Ok(())
    }
    fn answer(&mut self, cid: Cid, params: &AnswerParams<'_>) -> Result<(), CallError>;
    fn notify_established(&mut self, cid: Cid) -> Result<(), CallError>;
    fn disconnect(&mut self, cid: Cid) -> Result<(), CallError>;
    /// It does nothing to a cid that is gone already.
    fn destroy(&mut self, cid: Cid);

    /// The data of one kind of message, or with `None` the newest that `get_pdata` reports.
    fn pdata(&self, cid: Cid, message: Option<Kind>) -> Result<Option<PrivateData>, CallError>;
    fn received(&self, cid: Cid, message: Kind) -> Result<Option<Mad>, CallError>;
    fn qp_attrs(&self, cid: Cid, stage: QpStage) -> Result<QpAttrs, CallError>;
    /// Our address and the peer's, for a request that came in.
    fn addresses(&self, cid: Cid) -> Option<[SocketAddr; 2]>;
    fn datagram_peer(&self, cid: Cid) -> Option<DatagramPeer>;
    /// What went wrong, where the outcome alone does not say.
    fn cause(&self, cid: Cid) -> Option<String>;
    fn disconnect_reason(&self, cid: Cid) -> Option<DisconnectReason>;
    fn unreachable(&self, cid: Cid) -> Result<Option<Unreachable>, CallError>;
    fn counters(&self) -> Counters;

    /// Serves the timers, and a batch whose reading `began` then.
    fn process(&mut self, began: time::Instant, batch: &Batch) -> io::Result<Processed>;
    /// When [`process`](Self::process) has timers to serve.
    fn deadline(&self) -> Option<time::Instant>;
    fn poll_event(&mut self) -> Option<Event>;
    /// Whether there are MADs for the transport.
    fn has_outgoing(&self) -> bool;
    /// Whether they are so many that more might soon be refused.
    fn is_outgoing_crowded(&self) -> bool {
        false
    }
    fn take_outgoing(&mut self) -> &[Datagram];

    /// Prepares to end everything, so that every peer has been told within `limit`. Called again,
    /// it starts over with the new limit.
    fn begin_shutdown(&mut self, limit: time::Duration);
    /// Ends a bounded number of connections and look-ups, and says whether any are left.
    fn continue_shutdown(&mut self) -> bool;
    /// How many disconnects still wait for their peer to acknowledge them.
    fn unanswered_disconnects(&self) -> usize;
    /// Counts those as never answered.
    fn abandon_disconnects(&mut self);
}
