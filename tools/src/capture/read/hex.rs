//! MADs and frames that were typed or pasted as hex.

use std::io::Read;

use rdma_cep::mad::roce::FRAME_LEN;
use rdma_cep::mad::{MAD_LEN, Mad};

use super::dissect::{self, Dissector, Found};
use super::item::{Address, CaptureError, Carrier, Content, Icrc, Seen};
use super::reader::Reader;

const MAX_TEXT: usize = 8 << 20;
const MAX_FRAME: usize = 1 << 16;
const UMAD_HEADER_LEN: usize = 64;

/// Bytes, cut into pieces. One buffer holds them all, since a piece may be a single byte.
#[derive(Default)]
struct Pieces {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Pieces {
    fn push(&mut self, piece: &[u8]) {
        self.bytes.extend(piece);
        self.ends.push(self.bytes.len());
    }

    /// Those that are not empty.
    fn iter(&self) -> impl Iterator<Item = &[u8]> {
        cut(&self.bytes, &self.ends)
    }
}

fn cut<'a>(bytes: &'a [u8], ends: &'a [usize]) -> impl Iterator<Item = &'a [u8]> {
    let starts = std::iter::once(&0).chain(ends);
    starts.zip(ends).map(|(&start, &end)| &bytes[start..end]).filter(|piece| !piece.is_empty())
}

pub(super) fn read(input: impl Read, reader: &mut Reader<'_>) -> Result<(), CaptureError> {
    let mut bytes = Vec::new();
    input.take(MAX_TEXT as u64 + 1).read_to_end(&mut bytes).map_err(CaptureError::Read)?;
    let text = encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n").replace('\r', "\n");
    // A dump that was pasted from a web page or an email has no-break spaces.
    let text = text.replace('\u{a0}', " ");
    if text.contains('\0') || bytes.len() > MAX_TEXT {
        let why = "not a pcap or pcapng file, nor hex text under 8 MiB: convert it with `editcap -F pcap`";
        return Err(CaptureError::Invalid(why.into()));
    }
    let frames = match dump(&text) {
        Some(frames) => frames,
        None => plain(&text).map(|lines| group(lines, &reader.dissector)),
    };
    let frames = frames.map_err(CaptureError::Invalid)?;
    if !frames.iter().any(|frame| interpret(frame, &reader.dissector).is_some()) {
        return Err(CaptureError::Invalid(nothing_found(&frames)));
    }
    for frame in frames.iter() {
        reader.summary.frames += 1;
        if let Some(found) = interpret(frame, &reader.dissector) {
            reader.found(None, found)?;
        }
    }
    Ok(())
}

fn nothing_found(frames: &Pieces) -> String {
    match frames.iter().next() {
        None => "empty: give a pcap or pcapng file, or a MAD in hex".into(),
        Some(frame) => match Mad::parse(frame) {
            Err(error) if frame.len() == MAD_LEN => format!("not a CM MAD: {error}"),
            _ => format!(
                "its {} bytes of hex are neither a MAD (256 bytes) nor a whole frame with a CM message",
                frame.len()
            ),
        },
    }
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
        Some(Found { ends: nobody, content: Content::Message(seen) })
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
    let payload = dissect::transport(bytes, nobody, Carrier::None, |_| Icrc::Unchecked)
        .filter(|_| bytes.len() == FRAME_LEN);
    let readings = bare(bytes)
        .into_iter()
        .chain(payload)
        .chain(framed)
        .chain(bytes.get(UMAD_HEADER_LEN..).and_then(bare));
    // Much could pass for data, so that is no evidence of the right link layer.
    readings.into_iter().find(|found| !matches!(found.content, Content::Data(_)))
}

/// Cuts lines of bytes into frames: at each line, at blank lines, every 256 bytes or not at all,
/// whichever finds the most messages.
fn group(Pieces { bytes, ends: lines }: Pieces, dissector: &Dissector) -> Pieces {
    let len = bytes.len();
    let blank_lines = lines.windows(2).filter(|pair| pair[0] == pair[1]).map(|pair| pair[0]);
    let paragraphs = blank_lines.chain([len]).collect();
    let mads = (MAD_LEN..=len).step_by(MAD_LEN).filter(|_| len.is_multiple_of(MAD_LEN)).collect();
    let is_message = |frame: &&[u8]| {
        matches!(interpret(frame, dissector), Some(Found { content: Content::Message(_), .. }))
    };
    // Of equals, the last wins.
    let ways: [Vec<usize>; 4] = [mads, lines, paragraphs, vec![len]];
    let best = ways.into_iter().max_by_key(|ends| cut(&bytes, ends).filter(is_message).count());
    Pieces { ends: best.unwrap_or_default(), bytes }
}

/// The bytes of each line, where they are plain, spaced, `\x` or `0x` hex, maybe in a C array.
fn plain(text: &str) -> Result<Pieces, String> {
    let bytes_of = |(index, line): (usize, &str)| {
        let code = ["//", "/*", "#"]
            .iter()
            .fold(line, |code, comment| code.split(comment).next().unwrap_or(code));
        let list = match code.rsplit_once('=') {
            // `xxd -i` declares the array's length after it.
            Some((name, _)) if name.trim_end().to_lowercase().ends_with("_len") => "",
            Some((_declaration, list)) => list,
            None => code,
        };
        let mut bytes = Vec::new();
        for word in list
            .split(|c: char| c.is_whitespace() || ",;:-_{}[]\"'\\".contains(c))
            .filter(|word| !word.is_empty())
        {
            let digits =
                match ["0x", "0X", "x", "X"].iter().find_map(|prefix| word.strip_prefix(prefix)) {
                    Some(digit) if digit.len() == 1 => format!("0{digit}"),
                    digits => digits.unwrap_or(word).to_owned(),
                };
            bytes.extend(const_hex::decode(&digits).map_err(|_| {
                let word: String = word.chars().take(20).collect();
                format!("not a pcap or pcapng file, and as hex, line {} has {word:?}, which is not whole bytes", index + 1)
            })?);
        }
        Ok(bytes)
    };
    gather(text.lines().enumerate().map(bytes_of))
}

fn gather(pieces: impl Iterator<Item = Result<Vec<u8>, String>>) -> Result<Pieces, String> {
    let mut all = Pieces::default();
    for piece in pieces {
        all.push(&piece?);
    }
    Ok(all)
}

/// A line that starts with an offset.
struct Row<'a> {
    number: usize,
    offset: usize,
    rest: &'a str,
    /// It follows a `*`, which stands for copies of the row before.
    after_repeats: bool,
}

impl Row<'_> {
    /// Up to `most` bytes, from the first `columns` characters: the text column can look like hex.
    /// Also gives the columns that they took.
    fn bytes(&self, most: usize, columns: usize) -> (Vec<u8>, usize) {
        let (mut bytes, mut used, mut position) = (Vec::new(), 0, 0);
        for word in self.rest.split([' ', '\t']) {
            position += word.len() + 1;
            match const_hex::decode(word) {
                Ok(more) if more.is_empty() => {}
                Ok(more) if position <= columns && bytes.len() + more.len() <= most => {
                    bytes.extend(more);
                    used = position;
                }
                _ => break,
            }
        }
        (bytes, used)
    }
}

/// The frames of a dump with offsets, as xxd, `hexdump -C`, tcpdump and Wireshark print.
fn dump(text: &str) -> Option<Result<Pieces, String>> {
    let (mut rows, mut after_repeats) = (Vec::new(), false);
    for (index, line) in text.lines().enumerate() {
        let (first, rest) = line.trim().split_once([' ', '\t']).unwrap_or((line.trim(), ""));
        let digits = first.trim_start_matches("0x").trim_end_matches(':');
        if let (4..=8, Ok(offset)) = (digits.len(), usize::from_str_radix(digits, 16)) {
            rows.push(Row { number: index + 1, offset, rest, after_repeats });
        }
        after_repeats = first == "*";
    }
    // Spaced 16-bit words can begin with 0000 too, but the next line's first will not count them.
    let [first, second, ..] = rows.as_slice() else { return None };
    let counted =
        second.after_repeats || first.bytes(second.offset, usize::MAX).0.len() == second.offset;
    (first.offset == 0 && second.offset != 0 && counted)
        .then(|| gather(rows.chunk_by(|_, next| next.offset != 0).map(assemble)))
}

fn assemble(rows: &[Row<'_>]) -> Result<Vec<u8>, String> {
    let width =
        rows.get(1).filter(|second| !second.after_repeats).map_or(16, |second| second.offset);
    let (mut frame, columns) = (Vec::new(), rows[0].bytes(width, usize::MAX).1);
    for row in rows {
        while row.after_repeats && (width..row.offset.min(MAX_FRAME)).contains(&frame.len()) {
            frame.extend_from_within(frame.len() - width..);
        }
        if row.offset != frame.len() {
            let (line, offset, len) = (row.number, row.offset, frame.len());
            return Err(format!(
                "line {line} of the hex dump is at offset {offset:#x}, after {len:#x} bytes: is a line missing?"
            ));
        }
        frame.extend(row.bytes(width, columns).0);
    }
    // A few `*` lines could otherwise stand for any amount of memory.
    frame.truncate(1 << 10);
    Ok(frame)
}
