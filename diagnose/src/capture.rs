//! Reading CM messages out of files as users save them.

mod dissect;
mod file;
mod hex;
mod icmp;
mod item;
mod reader;
mod summary;
mod unpack;

use std::io::{self, BufRead, BufReader, Read};
use std::time::Duration;

use self::dissect::Dissector;
pub(crate) use self::dissect::MAD_AT;
use self::file::Records;
pub(crate) use self::item::{Address, Carrier, Content, Data, Icrc, Link, Seen, Undelivered};
pub use self::item::{CaptureError, Item, Sink};
use self::reader::Reader;
pub use self::summary::Summary;

/// Streams a capture or a hex dump to `sink`. The content says which it is, never the name.
/// RoCEv2 is looked for on `udp_port`.
pub fn read(input: impl Read, udp_port: u16, sink: &mut Sink<'_>) -> Result<Summary, CaptureError> {
    let mut capture = Capture::open(input, udp_port)?;
    while capture.next_time().is_some() {
        capture.advance(sink)?;
    }
    Ok(capture.summary)
}

/// A file that is read a frame at a time, so that several can be merged.
pub(crate) struct Capture<'a> {
    rest: Rest<'a>,
    dissector: Dissector,
    pub(crate) summary: Summary,
}

enum Rest<'a> {
    /// One record is loaded.
    Records(Records<Box<dyn BufRead + 'a>>),
    Hex(Box<dyn BufRead + 'a>),
    Nothing,
}

impl<'a> Capture<'a> {
    pub(crate) fn open(input: impl Read + 'a, udp_port: u16) -> Result<Self, CaptureError> {
        let (magic, input) = sniff(input)?;
        let (magic, input) = match unpack::unpack(&magic, input) {
            Ok(unpacked) => sniff(unpacked)?,
            Err(plain) => (magic, plain),
        };
        let mut summary = Summary::default();
        let rest = match Records::of(&magic, input) {
            Ok(mut records) => {
                if records.load(&mut summary)? {
                    Rest::Records(records)
                } else {
                    Rest::Nothing
                }
            }
            Err(input) => Rest::Hex(input),
        };
        Ok(Self { rest, dissector: Dissector { udp_port }, summary })
    }

    /// The time of the next frame, or zero if it has none. It is `None` at the end.
    pub(crate) fn next_time(&self) -> Option<Duration> {
        match &self.rest {
            Rest::Records(records) => Some(records.record().time.unwrap_or_default()),
            Rest::Hex(_) => Some(Duration::ZERO),
            Rest::Nothing => None,
        }
    }

    /// Gives `sink` the next frame, or all of a hex dump.
    pub(crate) fn advance(&mut self, sink: &mut Sink<'_>) -> Result<(), CaptureError> {
        let mut reader = Reader { dissector: &self.dissector, summary: &mut self.summary, sink };
        let has_more = match &mut self.rest {
            Rest::Records(records) => {
                reader.record(&records.record()).and_then(|()| records.load(&mut self.summary))
            }
            Rest::Hex(input) => hex::read(input, &mut reader).and(Ok(false)),
            Rest::Nothing => Ok(false),
        };
        if !matches!(has_more, Ok(true)) {
            self.rest = Rest::Nothing;
        }
        has_more.map(drop)
    }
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
