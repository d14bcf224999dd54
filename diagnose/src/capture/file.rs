//! The records of pcap and pcapng files.
//!
//! `pcap-file` parses a pcap's records. Its readers cannot tell a file that is cut short from a record
//! that claims an absurd size, so the lengths are looked at here first. It refuses a whole pcapng for
//! one option that it does not like, so the few fields that matter of those are read here.

use std::error::Error;
use std::io::{BufRead, ErrorKind, Read};
use std::time::Duration;

use pcap_file::Endianness;
use pcap_file::pcap::{PcapParser, PcapTsResolution};

use super::item::CaptureError;
use super::reader::{Reader, Record};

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
    fn fill(&mut self, len: usize, reader: &mut Reader<'_>) -> Result<bool, CaptureError> {
        if len > MAX_RECORD {
            return Err(damaged(reader, format_args!("a record claims to be {len} bytes long")));
        }
        let missing = len.saturating_sub(self.chunk.len());
        match (&mut self.input).take(missing as u64).read_to_end(&mut self.chunk) {
            Ok(_) => reader.summary.cut_short = (1..len).contains(&self.chunk.len()),
            // So gzip reports a stream that is cut short.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                reader.summary.cut_short = true
            }
            Err(error) => return Err(CaptureError::Read(error)),
        }
        Ok(self.chunk.len() >= len)
    }

    fn next(&mut self, len: usize, reader: &mut Reader<'_>) -> Result<bool, CaptureError> {
        self.chunk.clear();
        self.fill(len, reader)
    }

    fn word(&self, offset: usize, order: Endianness) -> u32 {
        let bytes = *self.chunk[offset..].first_chunk().expect("the header was read");
        if order == Endianness::Big { u32::from_be_bytes(bytes) } else { u32::from_le_bytes(bytes) }
    }
}

fn damaged(reader: &Reader<'_>, what: impl std::fmt::Display) -> CaptureError {
    let frames = reader.summary.frames;
    CaptureError::Invalid(format!("damaged after frame {frames}: {what}; `pcapfix` may repair it"))
}

/// The innermost cause is the one that names the field.
fn unparsable(reader: &Reader<'_>, error: &dyn Error) -> CaptureError {
    let cause = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    damaged(reader, cause.to_string().escape_debug())
}

pub(super) fn read_pcap(input: impl BufRead, reader: &mut Reader<'_>) -> Result<(), CaptureError> {
    let mut chunks = Chunks { input, chunk: Vec::new() };
    if !chunks.next(24, reader)? {
        return Ok(());
    }
    let (_, parser) = PcapParser::new(&chunks.chunk).map_err(|error| unparsable(reader, &error))?;
    let header = parser.header();
    // The high bits may give the length of a trailing FCS.
    let link_type = u32::from(header.datalink) & 0xffff;
    let tick = if header.ts_resolution == PcapTsResolution::MicroSecond { 1000 } else { 1 };
    while chunks.next(16, reader)?
        && chunks.fill((chunks.word(8, header.endianness) as usize).saturating_add(16), reader)?
    {
        let (_, packet) =
            parser.next_raw_packet(&chunks.chunk).map_err(|error| unparsable(reader, &error))?;
        let time = Duration::from_secs(packet.ts_sec.into())
            + Duration::from_nanos(u64::from(packet.ts_frac) * tick);
        reader.record(&Record {
            link_type,
            interface: 0,
            time: Some(time),
            original_len: packet.orig_len as usize,
            bytes: &packet.data,
        })?;
    }
    Ok(())
}

pub(super) fn read_pcapng(
    input: impl BufRead,
    reader: &mut Reader<'_>,
) -> Result<(), CaptureError> {
    let mut chunks = Chunks { input, chunk: Vec::new() };
    let (mut interfaces, mut order) = (Vec::new(), Endianness::Little);
    while chunks.next(12, reader)? {
        let kind = chunks.word(0, order);
        if kind == SECTION_HEADER {
            order = if chunks.chunk[8] == 0x1a { Endianness::Big } else { Endianness::Little };
        }
        let len = chunks.word(4, order) as usize;
        if len < 12 {
            return Err(damaged(reader, format_args!("a block claims to be {len} bytes long")));
        }
        if !chunks.fill(len, reader)? {
            break;
        }
        let block = Block { bytes: &chunks.chunk[..len - 4], order };
        match kind {
            SECTION_HEADER => interfaces.clear(),
            INTERFACE if interfaces.len() < MAX_INTERFACES => {
                interfaces.push(
                    block
                        .interface()
                        .ok_or_else(|| damaged(reader, "an interface is cut short"))?,
                );
            }
            INTERFACE => return Err(damaged(reader, "it has over 4,096 interfaces")),
            OLD_PACKET | SIMPLE_PACKET | ENHANCED_PACKET => {
                let why = "a packet is longer than its block, or names no known interface";
                reader.record(
                    &block.packet(kind, &interfaces).ok_or_else(|| damaged(reader, why))?,
                )?;
            }
            _ => reader.summary.frames += u64::from(OTHER_FRAMES.contains(&kind)),
        }
    }
    Ok(())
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

impl<'a> Block<'a> {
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

    fn packet(&self, kind: u32, interfaces: &[Interface]) -> Option<Record<'a>> {
        if kind == SIMPLE_PACKET {
            let (original_len, rest) = (self.number(8, 4)? as usize, self.bytes.get(12..)?);
            let (link_type, bytes) =
                (interfaces.first()?.link_type, &rest[..original_len.min(rest.len())]);
            return Some(Record { link_type, interface: 0, time: None, original_len, bytes });
        }
        let interface = self.number(8, if kind == OLD_PACKET { 2 } else { 4 })? as u32;
        let &Interface { link_type, ticks_per_second, offset_seconds } =
            interfaces.get(interface as usize)?;
        let ticks = u128::from(self.number(12, 4)? << 32 | self.number(16, 4)?);
        let seconds = ((ticks / ticks_per_second) as u64).saturating_add_signed(offset_seconds);
        let nanoseconds = ticks % ticks_per_second * 1_000_000_000 / ticks_per_second;
        Some(Record {
            link_type,
            interface,
            time: Some(Duration::new(seconds, nanoseconds as u32)),
            original_len: self.number(24, 4)? as usize,
            bytes: self.bytes.get(28..)?.get(..self.number(20, 4)? as usize)?,
        })
    }
}
