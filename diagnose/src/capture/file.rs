//! The records of pcap and pcapng files.
//!
//! `pcap-file` parses a pcap's header. Its readers cannot tell a file that is cut short from a record
//! that claims an absurd size, so the lengths are looked at here first. It refuses a whole pcapng for
//! one option that it does not like, so the few fields that matter of those are read here.

use std::error::Error;
use std::io::{BufRead, ErrorKind, Read};
use std::ops::Range;
use std::time::Duration;

use pcap_file::Endianness;
use pcap_file::pcap::{PcapParser, PcapTsResolution};

use super::item::CaptureError;
use super::reader::Record;
use super::summary::Summary;

/// Far above the 256 KiB that capture tools allow a packet.
const MAX_RECORD: usize = 16 << 20;
const MAX_INTERFACES: usize = 4096;

const SECTION_HEADER: u32 = 0x0a0d_0d0a;
const INTERFACE: u32 = 1;
const OLD_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
const ENHANCED_PACKET: u32 = 6;
/// Journal entries and custom blocks, which Wireshark numbers as frames too.
const OTHER_FRAMES: [u32; 3] = [9, 0x0bad, 0x4000_0bad];

struct Chunks<R> {
    input: R,
    chunk: Vec<u8>,
}

impl<R: BufRead> Chunks<R> {
    /// Reads until the chunk is `len` long. `false` means that the file ended first.
    fn fill(&mut self, len: usize, summary: &mut Summary) -> Result<bool, CaptureError> {
        if len > MAX_RECORD {
            return Err(damaged(summary, format_args!("a record claims to be {len} bytes long")));
        }
        let missing = len.saturating_sub(self.chunk.len());
        match (&mut self.input).take(missing as u64).read_to_end(&mut self.chunk) {
            Ok(_) => summary.cut_short = (1..len).contains(&self.chunk.len()),
            // So gzip reports a stream that is cut short.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => summary.cut_short = true,
            Err(error) => return Err(CaptureError::Read(error)),
        }
        Ok(self.chunk.len() >= len)
    }

    fn next(&mut self, len: usize, summary: &mut Summary) -> Result<bool, CaptureError> {
        self.chunk.clear();
        self.fill(len, summary)
    }

    fn word(&self, offset: usize, order: Endianness) -> u32 {
        let bytes = *self.chunk[offset..].first_chunk().expect("the header was read");
        if order == Endianness::Big { u32::from_be_bytes(bytes) } else { u32::from_le_bytes(bytes) }
    }
}

fn damaged(summary: &Summary, what: impl std::fmt::Display) -> CaptureError {
    let frames = summary.frames;
    CaptureError::Invalid(format!("damaged after frame {frames}: {what}; `pcapfix` may repair it"))
}

/// The innermost cause is the one that names the field.
fn unparsable(summary: &Summary, error: &dyn Error) -> CaptureError {
    let cause = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    damaged(summary, cause.to_string().escape_debug())
}

/// The records of a file, one at a time.
pub(super) struct Records<R> {
    chunks: Chunks<R>,
    is_pcapng: bool,
    order: Endianness,
    /// A pcap file has one.
    interfaces: Vec<Interface>,
    loaded: Place,
}

/// A record, by where its bytes are in the chunk.
#[derive(Default)]
struct Place {
    link_type: u32,
    interface: u32,
    time: Option<Duration>,
    original_len: usize,
    bytes: Range<usize>,
}

fn is_pcap_magic(bytes: &[u8]) -> bool {
    matches!(
        bytes,
        [0xa1, 0xb2, 0xc3, 0xd4]
            | [0xd4, 0xc3, 0xb2, 0xa1]
            | [0xa1, 0xb2, 0x3c, 0x4d]
            | [0x4d, 0x3c, 0xb2, 0xa1]
    )
}

impl<R: BufRead> Records<R> {
    /// It gives `input` back if its first bytes, `magic`, are not a capture's.
    pub(super) fn of(magic: &[u8], input: R) -> Result<Self, R> {
        let is_pcapng = magic == SECTION_HEADER.to_be_bytes();
        if !is_pcapng && !is_pcap_magic(magic) {
            return Err(input);
        }
        let (chunks, order) = (Chunks { input, chunk: Vec::new() }, Endianness::Little);
        Ok(Self { chunks, is_pcapng, order, interfaces: Vec::new(), loaded: Place::default() })
    }

    /// The record that was last loaded.
    pub(super) fn record(&self) -> Record<'_> {
        let Place { link_type, interface, time, original_len, ref bytes } = self.loaded;
        Record {
            link_type,
            interface,
            time,
            original_len,
            bytes: &self.chunks.chunk[bytes.clone()],
        }
    }

    /// Loads the next record. `false` means that there is none.
    pub(super) fn load(&mut self, summary: &mut Summary) -> Result<bool, CaptureError> {
        let place =
            if self.is_pcapng { self.next_block(summary) } else { self.next_of_pcap(summary) }?;
        Ok(place.map(|place| self.loaded = place).is_some())
    }

    fn next_of_pcap(&mut self, summary: &mut Summary) -> Result<Option<Place>, CaptureError> {
        let Self { chunks, order, interfaces, .. } = self;
        while chunks.next(16, summary)? {
            // Where `cat` has joined two files, a file's header stands in place of a record's.
            let has_version = matches!(chunks.chunk[4..8], [2, 0, 4, 0] | [0, 2, 0, 4]);
            let interface =
                interfaces.first().filter(|_| !(has_version && is_pcap_magic(&chunks.chunk[..4])));
            if let Some(&Interface { link_type, ticks_per_second, .. }) = interface {
                let [seconds, ticks, len, original_len] =
                    [0, 4, 8, 12].map(|at| chunks.word(at, *order));
                let fraction = u64::from(ticks) * (1_000_000_000 / ticks_per_second as u64);
                let time =
                    Some(Duration::from_secs(seconds.into()) + Duration::from_nanos(fraction));
                let (bytes, original_len) =
                    (16..(len as usize).saturating_add(16), original_len as usize);
                let is_whole = chunks.fill(bytes.end, summary)?;
                return Ok(is_whole.then_some(Place {
                    link_type,
                    interface: 0,
                    time,
                    original_len,
                    bytes,
                }));
            }
            if !chunks.fill(24, summary)? {
                break;
            }
            let (_, parser) =
                PcapParser::new(&chunks.chunk).map_err(|error| unparsable(summary, &error))?;
            let header = parser.header();
            let is_coarse = header.ts_resolution == PcapTsResolution::MicroSecond;
            let ticks_per_second = if is_coarse { 1_000_000 } else { 1_000_000_000 };
            // The high bits may give the length of a trailing FCS.
            let link_type = u32::from(header.datalink) & 0xffff;
            (*order, *interfaces) = (
                header.endianness,
                vec![Interface { link_type, ticks_per_second, offset_seconds: 0 }],
            );
        }
        Ok(None)
    }

    fn next_block(&mut self, summary: &mut Summary) -> Result<Option<Place>, CaptureError> {
        let Self { chunks, order, interfaces, .. } = self;
        while chunks.next(12, summary)? {
            let kind = chunks.word(0, *order);
            if kind == SECTION_HEADER {
                *order = if chunks.chunk[8] == 0x1a { Endianness::Big } else { Endianness::Little };
            }
            let len = chunks.word(4, *order) as usize;
            if len < 12 {
                return Err(damaged(
                    summary,
                    format_args!("a block claims to be {len} bytes long"),
                ));
            }
            if !chunks.fill(len, summary)? {
                break;
            }
            let block = Block { bytes: &chunks.chunk[..len - 4], order: *order };
            match kind {
                SECTION_HEADER => interfaces.clear(),
                INTERFACE if interfaces.len() < MAX_INTERFACES => {
                    interfaces.push(
                        block
                            .interface()
                            .ok_or_else(|| damaged(summary, "an interface is cut short"))?,
                    );
                }
                INTERFACE => return Err(damaged(summary, "it has over 4,096 interfaces")),
                OLD_PACKET | SIMPLE_PACKET | ENHANCED_PACKET => {
                    let why = "a packet is longer than its block, or names no known interface";
                    return block
                        .packet(kind, interfaces)
                        .map(Some)
                        .ok_or_else(|| damaged(summary, why));
                }
                _ => summary.frames += u64::from(OTHER_FRAMES.contains(&kind)),
            }
        }
        Ok(None)
    }
}

struct Interface {
    link_type: u32,
    ticks_per_second: u128,
    offset_seconds: i64,
}

/// A pcapng block, less the length at its end.
struct Block<'a> {
    bytes: &'a [u8],
    order: Endianness,
}

impl Block<'_> {
    fn number(&self, offset: usize, len: usize) -> Option<u64> {
        let (bytes, shift) =
            (self.bytes.get(offset..offset + len)?.iter(), |sum: u64, byte: &u8| {
                sum << 8 | u64::from(*byte)
            });
        Some(if self.order == Endianness::Big {
            bytes.fold(0, shift)
        } else {
            bytes.rfold(0, shift)
        })
    }

    fn interface(&self) -> Option<Interface> {
        let link_type = self.number(8, 2)? as u32;
        let (mut interface, mut at) =
            (Interface { link_type, ticks_per_second: 1_000_000, offset_seconds: 0 }, 16);
        while let Some((code @ 1.., len)) = self.number(at, 2).zip(self.number(at + 2, 2)) {
            match (code, self.number(at + 4, len.min(8) as usize)?) {
                // The resolution is a negative power of ten, or with its top bit of two.
                (9, power @ ..0x80) => {
                    interface.ticks_per_second = 10u128.saturating_pow(power as u32)
                }
                (9, power) => interface.ticks_per_second = 1 << (power & 0x7f),
                (14, seconds) => interface.offset_seconds = seconds as i64,
                _ => {}
            }
            at += 4 + (len as usize).next_multiple_of(4);
        }
        Some(interface)
    }

    fn packet(&self, kind: u32, interfaces: &[Interface]) -> Option<Place> {
        if kind == SIMPLE_PACKET {
            let (original_len, rest) = (self.number(8, 4)? as usize, self.bytes.get(12..)?);
            let (link_type, bytes) =
                (interfaces.first()?.link_type, 12..12 + original_len.min(rest.len()));
            return Some(Place { link_type, interface: 0, time: None, original_len, bytes });
        }
        let interface = self.number(8, if kind == OLD_PACKET { 2 } else { 4 })? as u32;
        let &Interface { link_type, ticks_per_second, offset_seconds } =
            interfaces.get(interface as usize)?;
        let ticks = u128::from(self.number(12, 4)? << 32 | self.number(16, 4)?);
        let seconds = ((ticks / ticks_per_second) as u64).saturating_add_signed(offset_seconds);
        let nanoseconds = ticks % ticks_per_second * 1_000_000_000 / ticks_per_second;
        let bytes = 28..28usize.checked_add(self.number(20, 4)? as usize)?;
        self.bytes.get(bytes.clone())?;
        Some(Place {
            link_type,
            interface,
            time: Some(Duration::new(seconds, nanoseconds as u32)),
            original_len: self.number(24, 4)? as usize,
            bytes,
        })
    }
}
