//! The records of pcap and pcapng files.
//!
//! `pcap-file` parses each record. Its readers cannot tell a file that is cut short from a record
//! that claims an absurd size, so the lengths are looked at here first.

use std::error::Error;
use std::io::{BufRead, ErrorKind, Read};
use std::time::Duration;

use pcap_file::Endianness;
use pcap_file::pcap::{PcapParser, PcapTsResolution};
use pcap_file::pcapng::{Block, PcapNgParser};

use super::item::CaptureError;
use super::reader::{Reader, Record};

/// Far above the 256 KiB that capture tools allow a packet.
const MAX_RECORD: usize = 16 << 20;
const MAX_INTERFACES: usize = 4096;

const SECTION_HEADER: u32 = 0x0a0d_0d0a;
const INTERFACE: u32 = 1;
const PACKET_BLOCKS: [u32; 3] = [2, 3, 6];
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
    let (mut parser, mut order) = (None, Endianness::Little);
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
        match (kind, &mut parser) {
            (SECTION_HEADER, _) => {
                parser = Some(
                    PcapNgParser::new(&chunks.chunk).map_err(|error| unparsable(reader, &error))?.1,
                );
            }
            (INTERFACE, Some(parser))
                if parser.interfaces().len() >= MAX_INTERFACES || len > 1 << 12 =>
            {
                return Err(damaged(reader, "its interfaces are absurdly many or large"));
            }
            (_, Some(parser)) if kind == INTERFACE || PACKET_BLOCKS.contains(&kind) => {
                let (_, block) =
                    parser.next_block(&chunks.chunk).map_err(|error| unparsable(reader, &error))?;
                let (interface, time, original_len, bytes) = match &block {
                    Block::EnhancedPacket(p) => {
                        (p.interface_id, Some(p.timestamp), p.original_len, &p.data)
                    }
                    Block::Packet(p) => {
                        (p.interface_id.into(), Some(p.timestamp), p.original_len, &p.data)
                    }
                    Block::SimplePacket(p) => (0, None, p.original_len, &p.data),
                    _ => continue,
                };
                let interface = parser.interfaces().get(interface as usize);
                let link_type = interface
                    .ok_or_else(|| damaged(reader, "a packet names no known interface"))?
                    .linktype;
                reader.record(&Record {
                    link_type: link_type.into(),
                    time,
                    original_len: original_len as usize,
                    bytes,
                })?;
            }
            _ => reader.summary.frames += u64::from(OTHER_FRAMES.contains(&kind)),
        }
    }
    Ok(())
}
