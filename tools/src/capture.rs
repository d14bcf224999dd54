//! Reading CM messages out of files as users save them.

mod dissect;
mod file;
mod hex;

use std::io::{self, BufRead, BufReader, Read};
use std::net::IpAddr;
use std::time::Duration;
use std::{fmt, ops};

use flate2::bufread::MultiGzDecoder;
use rdma_cep::mad::roce::Frame;
use rdma_cep::mad::{Lid, Mad, Qpn};

use self::dissect::{Dissector, Found};

/// The sizes of a frame that holds one MAD, under any of the link layers.
const CM_FRAME_SIZES: ops::RangeInclusive<usize> = 290..=420;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Address {
    /// An IP address or a GID.
    Ip(IpAddr),
    Lid(Lid),
    /// The MAD came without a packet.
    Unknown,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Lid(lid) => write!(f, "LID {lid}"),
            Self::Unknown => f.write_str("unknown"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Carrier {
    RoceV2,
    RoceV1,
    InfiniBand,
    None,
}

impl Carrier {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::RoceV2 => "RoCEv2",
            Self::RoceV1 => "RoCEv1",
            Self::InfiniBand => "InfiniBand",
            Self::None => "none",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Icrc {
    Good,
    Bad {
        expected: u32,
    },
    /// The headers that it covers are not there.
    Unchecked,
}

/// A CM message, and the packet that it came in.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Seen<'a> {
    pub(crate) mad: &'a Mad,
    pub(crate) frame: Option<&'a Frame>,
    pub(crate) carrier: Carrier,
    pub(crate) icrc: Icrc,
}

#[derive(Debug)]
pub(crate) enum Content<'a> {
    Message(Seen<'a>),
    /// It was meant for a CM, which would drop it for this reason.
    Broken(String),
    /// A packet of a connected QP, for this QP.
    Data(Qpn),
}

#[derive(Debug)]
pub(crate) struct Item<'a> {
    /// From 1, as Wireshark counts.
    pub(crate) number: u64,
    /// Since the Unix epoch. Hex has none.
    pub(crate) time: Option<Duration>,
    pub(crate) source: Address,
    pub(crate) destination: Address,
    pub(crate) content: Content<'a>,
}

#[derive(Debug, Default)]
pub(crate) struct Summary {
    pub(crate) frames: u64,
    /// Broken ones included.
    pub(crate) messages: u64,
    pub(crate) cut_short: bool,
    /// The frames that may have been CM messages before the snap length cut them.
    pub(crate) snapped: u64,
    pub(crate) snap_len: Option<usize>,
    pub(crate) unknown_link_type: Option<u32>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum CaptureError {
    #[error("cannot be read")]
    Read(#[source] io::Error),
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Sink(io::Error),
}

/// One frame of a file.
struct Record<'a> {
    link_type: u32,
    time: Option<Duration>,
    original_len: usize,
    bytes: &'a [u8],
}

/// Counts frames, and passes on those that matter.
struct Reader<'a> {
    dissector: Dissector,
    summary: Summary,
    sink: &'a mut dyn FnMut(Item<'_>) -> io::Result<()>,
}

impl Reader<'_> {
    fn record(&mut self, record: &Record<'_>) -> Result<(), CaptureError> {
        self.summary.frames += 1;
        match self.dissector.frame(record.link_type, record.bytes) {
            Err(dissect::UnknownLinkType) => {
                self.summary.unknown_link_type = Some(record.link_type)
            }
            Ok(Some(found))
                if record.bytes.len() >= record.original_len
                    || !matches!(found.content, Content::Broken(_)) =>
            {
                return self.found(record.time, found);
            }
            Ok(_)
                if record.bytes.len() < record.original_len
                    && CM_FRAME_SIZES.contains(&record.original_len) =>
            {
                self.summary.snapped += 1;
                self.summary.snap_len = Some(record.bytes.len());
            }
            Ok(_) => {}
        }
        Ok(())
    }

    fn found(&mut self, time: Option<Duration>, found: Found<'_>) -> Result<(), CaptureError> {
        self.summary.messages += u64::from(!matches!(found.content, Content::Data(_)));
        let Found { ends: [source, destination], content } = found;
        (self.sink)(Item { number: self.summary.frames, time, source, destination, content })
            .map_err(CaptureError::Sink)
    }
}

/// Streams a capture or a hex dump to `sink`. The content says which it is, never the name.
pub(crate) fn read(
    input: impl Read,
    udp_port: u16,
    sink: &mut dyn FnMut(Item<'_>) -> io::Result<()>,
) -> Result<Summary, CaptureError> {
    let mut reader =
        Reader { dissector: Dissector { udp_port }, summary: Summary::default(), sink };
    let (mut magic, mut input) = sniff(input)?;
    if magic.starts_with(&[0x1f, 0x8b]) {
        (magic, input) = sniff(MultiGzDecoder::new(input))?;
    }
    match magic.as_slice() {
        [0xa1, 0xb2, 0xc3, 0xd4]
        | [0xd4, 0xc3, 0xb2, 0xa1]
        | [0xa1, 0xb2, 0x3c, 0x4d]
        | [0x4d, 0x3c, 0xb2, 0xa1] => {
            file::read_pcap(input, &mut reader)?;
        }
        [0x0a, 0x0d, 0x0d, 0x0a] => file::read_pcapng(input, &mut reader)?,
        _ => hex::read(input, &mut reader)?,
    }
    Ok(reader.summary)
}

/// The first four bytes, and a reader that still has them.
fn sniff<'a>(mut input: impl Read + 'a) -> Result<(Vec<u8>, Box<dyn BufRead + 'a>), CaptureError> {
    let mut magic = Vec::new();
    (&mut input).take(4).read_to_end(&mut magic).map_err(CaptureError::Read)?;
    Ok((
        magic.clone(),
        Box::new(BufReader::with_capacity(1 << 18, io::Cursor::new(magic).chain(input))),
    ))
}
