//! MADs and frames that were typed or pasted as hex. Text of any length is read a batch of lines at a time.

mod dump;
mod plain;
mod prefix;

use std::io::{BufRead, BufReader, Read};
use std::ops::Range;

use encoding_rs_io::DecodeReaderBytesBuilder;
use rdma_cep::mad::roce::FRAME_LEN;
use rdma_cep::mad::{MAD_LEN, Mad};

use super::dissect::{self, Dissector, Found};
use super::item::{Address, CaptureError, Carrier, Content, Icrc, Seen};
use super::reader::Reader;

/// A batch ends at the first frame's end after this much text, or at the latest after twice as much.
const BATCH: usize = 4 << 20;
const MAX_LINE: usize = 8 << 20;
const MAX_UNREAD_NAMED: usize = 10;
const UMAD_HEADER_LEN: usize = 64;
/// The sizes of a message alone, in a umad record, and under the usual headers.
const MESSAGE_SIZES: [usize; 11] = [256, 280, 308, 320, 322, 324, 326, 328, 342, 346, 348];
/// No frame of one message is longer.
const LONGEST_MESSAGE: usize = 500;

pub(super) fn read(input: impl Read, reader: &mut Reader<'_, '_>) -> Result<(), CaptureError> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    let mut input =
        BufReader::new(decoder.encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(input));
    let (mut batch, mut lines_before, mut last_len) = (String::new(), 0, 0);
    loop {
        let mut line = String::new();
        let len =
            (&mut input).take(MAX_LINE as u64).read_line(&mut line).map_err(CaptureError::Read)?;
        if line.contains('\0') || len == MAX_LINE {
            let why = "not a pcap or pcapng file, nor hex text with lines under 8 MiB: convert a capture with `editcap -F pcap`, or raw bytes with `xxd`";
            return Err(CaptureError::Invalid(why.into()));
        }
        // A frame's last line is the shortest, unless each frame has one line.
        let begins_frame = len > last_len || len > 2 * MAD_LEN;
        if len == 0 || batch.len() > 2 * BATCH || (batch.len() > BATCH && begins_frame) {
            // A dump that was pasted from a web page or an email has no-break spaces.
            // One from a terminal may have colour codes.
            let text = anstream::adapter::strip_str(&std::mem::take(&mut batch))
                .to_string()
                .replace("\r\n", "\n")
                .replace('\r', "\n")
                .replace('\u{a0}', " ");
            let text: String = text.split_inclusive('\n').map(prefix::strip).collect();
            read_batch(&text, lines_before, reader)?;
            lines_before += text.lines().count();
        }
        if len == 0 {
            break;
        }
        (batch, last_len) = (batch + &line, len);
    }
    let summary = &reader.summary;
    match summary.unread.first() {
        _ if summary.messages + summary.data_packets + summary.datagrams > 0 => Ok(()),
        Some(why) => Err(CaptureError::Invalid(why.clone())),
        None if summary.frames > 0 => Ok(()),
        None => {
            Err(CaptureError::Invalid("empty: give a pcap or pcapng file, or a MAD in hex".into()))
        }
    }
}

fn read_batch(
    text: &str,
    lines_before: usize,
    reader: &mut Reader<'_, '_>,
) -> Result<(), CaptureError> {
    if let Some(frames) = dump::frames(text, lines_before) {
        for rows in frames {
            let bytes = dump::assemble(&rows).map_err(CaptureError::Invalid)?;
            // One dump may be of several messages, end to end.
            let ends =
                end_to_end(&bytes, reader.dissector).filter(|_| bytes.len() > LONGEST_MESSAGE);
            for piece in pieces(&ends.unwrap_or(vec![bytes.len()])) {
                take(&bytes[piece], rows[0].number, reader)?;
            }
        }
        return Ok(());
    }
    let (bytes, line_ends) = plain::lines(text, lines_before)
        .map_err(|why| CaptureError::Invalid(advice_for(text).map_or(why, String::from)))?;
    for piece in pieces(&frame_ends(&bytes, &line_ends, reader.dissector)) {
        let line = lines_before + line_ends.partition_point(|&end| end <= piece.start) + 1;
        take(&bytes[piece], line, reader)?;
    }
    Ok(())
}

/// How to get the bytes, if `text` is what a tool says of some packets.
fn advice_for(text: &str) -> Option<&'static str> {
    let has = |marks: &[&str]| marks.iter().any(|mark| text.contains(mark));
    if has(&["bytes on wire", "CM: ", "RRoCE", "\"_source\""]) {
        Some(
            "this is Wireshark's text, which lacks the packets' bytes: give the capture itself, add -x to tshark, or tick \"Bytes\" when you export from Wireshark",
        )
    } else if has(&["UDP, length "]) {
        Some(
            "this is tcpdump's text, which lacks the packets' bytes: add -xx, or write a capture with -w",
        )
    } else {
        has(&["\"local_comm_id\""]).then_some(
            "this is the JSON of `decode`: turn it into a capture with `cepctl encode --pcap`",
        )
    }
}

/// The ranges between `ends` that are not empty.
fn pieces(ends: &[usize]) -> impl Iterator<Item = Range<usize>> {
    let starts = std::iter::once(&0).chain(ends);
    starts.zip(ends).map(|(&start, &end)| start..end).filter(|piece| !piece.is_empty())
}

/// Takes one frame, which began on `line`, or notes that it could not.
fn take(frame: &[u8], line: usize, reader: &mut Reader<'_, '_>) -> Result<(), CaptureError> {
    reader.summary.frames += 1;
    let (found, len) = (interpret(frame, reader.dissector), frame.len());
    let why = match (found.as_ref().map(|found| &found.content), Mad::parse(frame)) {
        (Some(Content::Message(_)), _) if len > LONGEST_MESSAGE => Some(format!(
            "only the first message of its {len} bytes was read: put a blank line after each"
        )),
        (Some(_), _) => None,
        (None, Err(error)) if len == MAD_LEN => Some(format!("not a CM MAD: {error}")),
        _ if is_other_traffic(frame) => None,
        _ => Some(format!(
            "its {len} bytes of hex are neither a MAD (256 bytes) nor a whole frame with a CM message"
        )),
    };
    reader.summary.unread_count += u64::from(why.is_some());
    if reader.summary.unread.len() < MAX_UNREAD_NAMED {
        reader.summary.unread.extend(why.map(|why| format!("line {line}: {why}")));
    }
    found.map_or(Ok(()), |found| reader.found(None, None, found))
}

/// Whether it is a whole IP packet, or has a common EtherType under Ethernet or a cooked header.
fn is_other_traffic(frame: &[u8]) -> bool {
    let has_type = |at: usize| {
        matches!(frame.get(at..at + 2), Some([8, 0 | 6] | [0x86, 0xdd] | [0x81, 0] | [0x88, 0xcc]))
    };
    [12, 14, 0].into_iter().any(has_type) || etherparse::IpSlice::from_slice(frame).is_ok()
}

/// Hex says nothing of its link layer, so each is tried.
fn interpret<'a>(bytes: &'a [u8], dissector: &Dissector) -> Option<Found<'a>> {
    let nobody = [Address::Unknown; 2];
    let bare = |mad: &'a [u8]| {
        let seen = Seen {
            mad: Mad::parse(mad).ok()?,
            frame: None,
            carrier: Carrier::None,
            icrc: Icrc::Unchecked,
        };
        Some(Found::new(nobody, Content::Message(seen)))
    };
    let link_types = [
        dissect::ETHERNET,
        dissect::RAW_IP,
        dissect::LINUX_COOKED,
        dissect::LINUX_COOKED_2,
        dissect::INFINIBAND,
    ];
    let framed =
        link_types.into_iter().filter_map(|link_type| dissector.frame(link_type, bytes).ok()?);
    let payload = dissect::transport(bytes, 0, nobody, Carrier::None, |_| Icrc::Unchecked)
        .filter(|_| [FRAME_LEN, FRAME_LEN - 4].contains(&bytes.len()));
    let readings = bare(bytes)
        .into_iter()
        .chain(payload)
        .chain(framed)
        .chain(bytes.get(UMAD_HEADER_LEN..).and_then(bare));
    // Much could pass for data, unless it has an IP and a UDP header to vouch for it.
    let is_doubtful = |found: &Found<'_>| match found.content {
        Content::Data(data) => data.traffic_class.is_none(),
        Content::Datagram | Content::Congestion(_) => !is_other_traffic(bytes),
        _ => false,
    };
    readings.into_iter().find(|found| !is_doubtful(found))
}

/// Where each message ends, if `bytes` are nothing but whole messages.
fn end_to_end(bytes: &[u8], dissector: &Dissector) -> Option<Vec<usize>> {
    let (mut ends, mut start) = (Vec::new(), 0);
    while start < bytes.len() {
        let is_whole = |&end: &usize| match bytes
            .get(start..end)
            .and_then(|frame| interpret(frame, dissector))
        {
            Some(Found { content: Content::Message(seen), .. }) => {
                seen.frame.is_some() || seen.carrier == Carrier::None
            }
            _ => false,
        };
        start = MESSAGE_SIZES.iter().map(|size| start + size).find(is_whole)?;
        ends.push(start);
    }
    Some(ends)
}

/// Cuts lines of bytes into frames in whichever way finds the most messages: by their own sizes, at
/// each line, at blank lines, after each line that is shorter than the one before, or not at all.
fn frame_ends(bytes: &[u8], lines: &[usize], dissector: &Dissector) -> Vec<usize> {
    let ending = |is_end: fn(&[usize]) -> bool| {
        lines.windows(3).filter(|it| is_end(it)).map(|it| it[2]).chain([bytes.len()]).collect()
    };
    let paragraphs = lines
        .windows(2)
        .filter(|pair| pair[0] == pair[1])
        .map(|pair| pair[0])
        .chain([bytes.len()])
        .collect();
    let is_message = |piece: &Range<usize>| {
        matches!(
            interpret(&bytes[piece.clone()], dissector),
            Some(Found { content: Content::Message(_), .. })
        )
    };
    let ways = [
        end_to_end(bytes, dissector).unwrap_or_default(),
        ending(|ends| ends[2] - ends[1] < ends[1] - ends[0]),
        lines.to_vec(),
        paragraphs,
        vec![bytes.len()],
    ];
    // Of equals the last wins, unless it would leave bytes after a message unread.
    let merit = |ends: &Vec<usize>| {
        let messages: Vec<_> = pieces(ends).filter(is_message).collect();
        (messages.len(), messages.iter().all(|message| message.len() <= LONGEST_MESSAGE))
    };
    ways.into_iter().max_by_key(merit).unwrap_or_default()
}
