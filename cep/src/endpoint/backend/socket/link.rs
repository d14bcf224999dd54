//! One TCP connection, and what its two sides have offered.

use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::string::String;
use std::vec::Vec;

use mio::net::TcpStream;
use rdma_mad::{Kind, Lid, PKey, Path, Psn, QKey, QpType, RetryCount, RnrTimer, TimeExponent};

use super::codec::{self, CodecError, Message, Offer, Op};
use super::machine::{Machine, Phase};
use crate::endpoint::backend::DatagramPeer;
use crate::values::cid::Serial;
use crate::values::pdata::Depths;
use crate::values::qp::Negotiated;
use crate::{AcceptParams, Cid, DisconnectReason, Instant, PrivateData};

// What the protocol does not exchange, and uDAPL therefore fixes.
const PSN: Psn = Psn::masked(1);
const ACK_TIMEOUT: TimeExponent = TimeExponent::masked(20);
const RNR_TIMER: RnrTimer = RnrTimer::masked(12);
const HOP_LIMIT: u8 = 255;
const QKEY: QKey = QKey::new(0x7865_4321);

/// What the front of a link's inbox turned out to be.
#[allow(clippy::large_enum_variant, reason = "it is matched at once, and a box would allocate")]
pub(super) enum Arrival {
    Message(Message),
    Rtu,
    /// The peer disconnects. uDAPL takes any byte after the handshake for that.
    Goodbye,
}

pub(super) struct Link {
    pub(super) serial: Serial,
    pub(super) machine: Machine,
    /// When the machine entered its phase.
    pub(super) since: Instant,
    pub(super) stream: Option<TcpStream>,
    pub(super) listener: Option<Cid>,
    pub(super) local: SocketAddr,
    pub(super) peer: SocketAddr,
    pub(super) ours: Offer,
    pub(super) initiator_depth: u8,
    /// The private data of our REQ, until TCP is connected.
    pub(super) request_pdata: Vec<u8>,
    pub(super) deadline_is_callers: bool,
    pub(super) inbox: Vec<u8>,
    /// The peer's REQ, REP or reject: it sends only one.
    pub(super) theirs: Option<Message>,
    pub(super) cause: Option<String>,
    /// Why it was disconnected, if it was.
    pub(super) disconnect_reason: DisconnectReason,
}

impl Link {
    pub(super) fn new(
        serial: Serial,
        machine: Machine,
        stream: TcpStream,
        [local, peer]: [SocketAddr; 2],
        ours: Offer,
    ) -> Self {
        Self {
            serial,
            machine,
            since: Instant::ORIGIN,
            stream: Some(stream),
            listener: None,
            local,
            peer,
            ours,
            initiator_depth: ours.responder_resources,
            request_pdata: Vec::new(),
            deadline_is_callers: false,
            inbox: Vec::new(),
            theirs: None,
            cause: None,
            disconnect_reason: DisconnectReason::ByUs,
        }
    }

    /// A connection carries under 250 bytes in all, so a write never has to wait for room.
    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.as_mut().ok_or(ErrorKind::NotConnected)?.write_all(bytes)
    }

    /// Reads more into the inbox, and returns how much: 0 at the end of the stream.
    pub(super) fn read(&mut self) -> io::Result<usize> {
        let mut buffer = [0; codec::MAX_LEN];
        let len = self.stream.as_mut().ok_or(ErrorKind::NotConnected)?.read(&mut buffer)?;
        self.inbox.extend_from_slice(&buffer[..len]);
        Ok(len)
    }

    /// Takes the first message from the inbox, if a whole one is there. The bytes do not say what
    /// they are, so that follows from the phase.
    pub(super) fn take_arrival(&mut self) -> Result<Option<Arrival>, CodecError> {
        let (arrival, len) = match self.machine.phase() {
            _ if self.inbox.is_empty() => return Ok(None),
            Phase::Silent | Phase::ReqSent => match Message::parse(&self.inbox)? {
                Some(message) => (Arrival::Message(message), message.wire().len()),
                None => return Ok(None),
            },
            Phase::RepSent if !self.inbox.starts_with(&codec::DISCONNECT[..2]) => {
                match codec::parse_rtu(&self.inbox)? {
                    true => (Arrival::Rtu, codec::RTU.len()),
                    false => return Ok(None),
                }
            }
            _ => (Arrival::Goodbye, self.inbox.len()),
        };
        self.inbox.drain(..len);
        Ok(Some(arrival))
    }

    /// The name under which a step of the handshake is counted and reported.
    pub(super) fn kind_of(&self, op: Op) -> Kind {
        match (op, self.ours.datagram) {
            (Op::Req, false) => Kind::Req,
            (Op::Req, true) => Kind::SidrReq,
            (Op::Rep, false) => Kind::Rep,
            (Op::Rep, true) => Kind::SidrRep,
            (Op::UserReject | Op::LibraryReject, _) => Kind::Rej,
        }
    }

    /// Notes what we offer in our REP.
    pub(super) fn note_accept(&mut self, params: &AcceptParams<'_>) {
        self.ours.qpn = params.qpn;
        self.ours.mtu = self.negotiated().mtu;
        self.ours.responder_resources =
            params.responder_resources.unwrap_or(self.ours.responder_resources);
        self.initiator_depth = params.initiator_depth.unwrap_or(self.initiator_depth);
    }

    pub(super) fn their_offer(&self) -> Option<Offer> {
        self.theirs.filter(|message| matches!(message.op(), Op::Req | Op::Rep))?.offer().ok()
    }

    fn depths(&self) -> Depths {
        let allowed = self.their_offer().map_or(0, |theirs| theirs.responder_resources);
        Depths {
            initiator_depth: self.initiator_depth.min(allowed),
            responder_resources: self.ours.responder_resources,
        }
    }

    pub(super) fn pdata(&self) -> Option<PrivateData> {
        self.theirs.map(|message| {
            PrivateData::new(self.kind_of(message.op()), message.pdata(), self.depths())
        })
    }

    fn path_to(&self, theirs: &Offer) -> Path {
        let global = self.ours.lid == Lid::NONE;
        *Path::default()
            .set_local_lid(self.ours.lid)
            .set_remote_lid(theirs.lid)
            .set_local_gid(self.ours.gid)
            .set_remote_gid(theirs.gid)
            .set_subnet_local(!global)
            .set_hop_limit(if global { HOP_LIMIT } else { 0 })
            .set_ack_timeout(ACK_TIMEOUT)
    }

    /// On the active side before the REP, only what INIT needs is right.
    pub(super) fn negotiated(&self) -> Negotiated {
        let theirs = self.their_offer().unwrap_or(self.ours);
        Negotiated {
            qp_type: QpType::Rc,
            active: self.listener.is_none(),
            pkey: PKey::DEFAULT,
            path: self.path_to(&theirs),
            alternate_path: None,
            // A code that names no size says nothing of the peer's limit.
            mtu: theirs.mtu.bytes().map_or(self.ours.mtu, |_| self.ours.mtu.min(theirs.mtu)),
            remote_qpn: theirs.qpn,
            receive_psn: PSN,
            send_psn: PSN,
            depths: self.depths(),
            min_rnr_timer: RNR_TIMER,
            retry_count: RetryCount::MAX,
            rnr_retry_count: RetryCount::MAX,
        }
    }

    pub(super) fn datagram_peer(&self) -> Option<DatagramPeer> {
        let theirs = self.their_offer().filter(|theirs| theirs.datagram)?;
        Some(DatagramPeer {
            qpn: theirs.qpn,
            qkey: QKEY,
            path: self.path_to(&theirs),
            pdata: self.pdata()?,
        })
    }
}
