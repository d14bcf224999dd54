//! What carries connections for the address-level API: the MAD manager, or the socket CM.

mod error;
mod mads;
mod socket;

use std::boxed::Box;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::string::String;
use std::{fmt, io, time};

use rdma_mad::{Kind, Mad, Path, QKey, Qpn};
use umad_io::Transport;

pub use self::error::{Ending, Error};
pub use self::socket::SocketCm;
use crate::{
    AcceptParams, AnswerParams, CallError, Cid, Config, ConnectParams, Counters, Event,
    PrivateData, QpAttrs, QpStage, RejectParams, ResolveParams,
};

/// What an [`Endpoint`](crate::Endpoint) runs on: any [`Transport`], or a [`SocketCm`].
pub struct Provider(Box<Start>);

type Start = dyn FnOnce(Config) -> io::Result<Box<dyn Engine>> + Send;

impl Provider {
    pub(crate) fn start(self, config: Config) -> io::Result<Box<dyn Engine>> {
        self.0(config)
    }
}

impl<T: Transport + 'static> From<T> for Provider {
    fn from(transport: T) -> Self {
        Self(Box::new(|config| Ok(Box::new(mads::Mads::new(transport, config)?))))
    }
}

impl From<SocketCm> for Provider {
    fn from(socket: SocketCm) -> Self {
        Self(Box::new(move |config| Ok(Box::new(socket::Sockets::new(socket, config)?))))
    }
}

impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Provider").finish_non_exhaustive()
    }
}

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

/// A running provider. Its calls and events mean what the [`Manager`](crate::Manager)'s do, with IP
/// addresses in place of routes and services. None of them blocks.
pub(crate) trait Engine: Send {
    /// Gives the address with its port filled in.
    fn listen(&mut self, address: SocketAddr, lookups: bool) -> Result<(Cid, SocketAddr), Error>;
    /// Gives our own address.
    fn connect(
        &mut self,
        peer: SocketAddr,
        params: &ConnectParams<'_>,
    ) -> Result<(Cid, SocketAddr), Error>;
    fn resolve(
        &mut self,
        peer: SocketAddr,
        params: &ResolveParams<'_>,
    ) -> Result<(Cid, SocketAddr), Error>;
    fn accept(&mut self, cid: Cid, params: &AcceptParams<'_>) -> Result<(), CallError>;
    fn confirm(&mut self, cid: Cid) -> Result<(), CallError>;
    fn reject(&mut self, cid: Cid, params: &RejectParams<'_>) -> Result<(), CallError>;
    fn answer(&mut self, cid: Cid, params: &AnswerParams<'_>) -> Result<(), CallError>;
    fn notify_established(&mut self, cid: Cid) -> Result<(), CallError>;
    fn disconnect(&mut self, cid: Cid) -> Result<(), CallError>;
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
    fn counters(&self) -> Counters;

    /// Readable when [`process`](Self::process) has work.
    fn fd(&self) -> BorrowedFd<'_>;
    fn deadline(&self) -> Option<time::Instant>;
    /// Does a bounded amount of input and timers, and says whether more may be waiting.
    fn process(&mut self) -> io::Result<bool>;
    fn flush(&mut self) -> io::Result<()>;
    fn poll_event(&mut self) -> Option<Event>;
    /// Whether some peer has yet to acknowledge a disconnect.
    fn is_disconnecting(&self) -> bool;
}
