//! The messages of uDAPL's socket CM, version 9. No I/O.

use core::net::SocketAddr;

use rdma_mad::{Gid, Lid, Mtu, Qpn};
use zerocopy::network_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const VERSION: u16 = 9;
const HEADER_LEN: usize = size_of::<Header>();
pub(crate) const MAX_PDATA: usize = 68;
pub(crate) const MAX_LEN: usize = HEADER_LEN + MAX_PDATA;
/// The version and the op code of an RTU, which has no more to it.
pub(crate) const RTU: [u8; 4] = [0, VERSION as u8, 0, 5];
/// What the side that disconnects writes. The other side takes any byte, or the end, for it.
pub(crate) const DISCONNECT: [u8; 4] = [0, 0, 0xde, 0xad];

const QP_TYPE_RC: u8 = 2;
const QP_TYPE_UD: u8 = 4;
const AF_INET: u16 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Op {
    Req = 1,
    Rep,
    UserReject,
    LibraryReject,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum CodecError {
    #[error("the peer speaks version {0} of the socket CM, and only 9 is supported")]
    Version(u16),
    #[error("the peer announced {0} bytes of private data, and the limit is 68")]
    Length(u16),
    #[error("the peer sent op code {0}, which has no place here")]
    Op(u16),
    #[error("the peer's QP has type {0}, and only RC (2) and UD (4) are supported")]
    QpType(u8),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    version: U16,
    op: U16,
    ucm_addressing: [u8; 12],
    pdata_len: U16,
    ucm_ids: [u8; 10],
    responder_resources: u8,
    ucm_counters: [u8; 3],
    mtu: u8,
    reserved: [u8; 5],
    lid: Lid,
    qpn: U32,
    gid: Gid,
    port_and_service_level: [u8; 3],
    qp_type: u8,
    /// In the sender's byte order, as its `sockaddr_in` has it.
    family: [u8; 2],
    tcp_port: U16,
    ipv4: [u8; 4],
    other_addresses: [u8; 76],
}

const _: () = assert!(HEADER_LEN == 148);

/// What a side says of its QP.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Offer {
    pub(crate) qpn: Qpn,
    pub(crate) lid: Lid,
    pub(crate) gid: Gid,
    pub(crate) mtu: Mtu,
    pub(crate) responder_resources: u8,
    pub(crate) datagram: bool,
}

/// A REQ, a REP or a reject.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Message {
    header: Header,
    pdata: [u8; MAX_PDATA],
}

impl Message {
    /// A message with no private data. `sender` is the address of the socket that will carry it.
    pub(crate) fn new(op: Op, offer: &Offer, sender: SocketAddr) -> Self {
        let mut header = Header {
            version: VERSION.into(),
            op: U16::new(op as u16),
            responder_resources: offer.responder_resources,
            mtu: offer.mtu.get(),
            lid: offer.lid,
            qpn: offer.qpn.get().into(),
            gid: offer.gid,
            qp_type: if offer.datagram { QP_TYPE_UD } else { QP_TYPE_RC },
            ..Header::new_zeroed()
        };
        if let SocketAddr::V4(sender) = sender {
            header.family = AF_INET.to_ne_bytes();
            (header.tcp_port, header.ipv4) = (sender.port().into(), sender.ip().octets());
        }
        Self { header, pdata: [0; MAX_PDATA] }
    }

    /// The reject of this request. It echoes the header, whose QP type a uDAPL client looks at.
    pub(crate) fn rejection(mut self, op: Op) -> Self {
        self.header.op.set(op as u16);
        self.with_pdata(&[])
    }

    /// Takes as much of `pdata` as fits; the caller has checked that all of it does.
    pub(crate) fn with_pdata(mut self, pdata: &[u8]) -> Self {
        let len = pdata.len().min(MAX_PDATA);
        self.pdata = [0; MAX_PDATA];
        self.pdata[..len].copy_from_slice(&pdata[..len]);
        self.header.pdata_len.set(len as u16);
        self
    }

    /// The message that `bytes` begin with, or `None` if it is not all there yet.
    /// Each field is refused as soon as it has come.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Option<Self>, CodecError> {
        if op_of(bytes)?
            .is_some_and(|op| !(Op::Req as u16..=Op::LibraryReject as u16).contains(&op))
        {
            return Err(CodecError::Op(u16::from_be_bytes([bytes[2], bytes[3]])));
        }
        let Ok((header, rest)) = Header::read_from_prefix(bytes) else { return Ok(None) };
        let len = header.pdata_len.get();
        if usize::from(len) > MAX_PDATA {
            return Err(CodecError::Length(len));
        }
        let message = Self { header, pdata: [0; MAX_PDATA] };
        Ok(rest.get(..len.into()).map(|pdata| message.with_pdata(pdata)))
    }

    /// The bytes to write, in one piece: uDAPL never reassembles.
    pub(crate) fn wire(&self) -> &[u8] {
        &self.as_bytes()[..HEADER_LEN + self.pdata().len()]
    }

    pub(crate) fn op(&self) -> Op {
        match self.header.op.get() {
            1 => Op::Req,
            2 => Op::Rep,
            3 => Op::UserReject,
            _ => Op::LibraryReject,
        }
    }

    pub(crate) fn pdata(&self) -> &[u8] {
        &self.pdata[..self.header.pdata_len.get().into()]
    }

    pub(crate) fn offer(&self) -> Result<Offer, CodecError> {
        let header = &self.header;
        Ok(Offer {
            qpn: Qpn::masked(header.qpn.get()),
            lid: header.lid,
            gid: header.gid,
            mtu: Mtu::masked(header.mtu),
            responder_resources: header.responder_resources,
            datagram: match header.qp_type {
                QP_TYPE_RC => false,
                QP_TYPE_UD => true,
                other => return Err(CodecError::QpType(other)),
            },
        })
    }
}

/// Whether `bytes` begin with a whole RTU.
pub(crate) fn parse_rtu(bytes: &[u8]) -> Result<bool, CodecError> {
    match op_of(bytes)? {
        Some(op) if !bytes.starts_with(&RTU) => Err(CodecError::Op(op)),
        op => Ok(op.is_some()),
    }
}

fn op_of(bytes: &[u8]) -> Result<Option<u16>, CodecError> {
    let mut words = bytes.as_chunks().0.iter().map(|&word| u16::from_be_bytes(word));
    match words.next() {
        Some(VERSION) | None => Ok(words.next()),
        Some(other) => Err(CodecError::Version(other)),
    }
}

/// Panics unless `bytes` parse only once a whole message is there, and then to their own bytes.
#[cfg(feature = "fuzzing")]
pub fn fuzz(bytes: &[u8]) {
    let _ = parse_rtu(bytes);
    let Ok(Some(message)) = Message::parse(bytes) else { return };
    let wire = message.wire();
    assert!(bytes.starts_with(wire) && wire.ends_with(message.pdata()));
    assert!((0..wire.len()).all(|len| Message::parse(&wire[..len]) == Ok(None)));

    let rejection = message.rejection(Op::UserReject).with_pdata(bytes);
    assert_eq!(Message::parse(rejection.wire()), Ok(Some(rejection)));
    if let Ok(offer) = message.offer() {
        assert_eq!(
            Message::new(message.op(), &offer, ([127, 0, 0, 1], 1).into()).offer(),
            Ok(offer)
        );
    }
}
