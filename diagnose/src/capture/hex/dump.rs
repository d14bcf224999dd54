//! Hex dumps that have an offset on each line.

/// A few `*` lines could otherwise stand for any amount of memory.
const MAX_REPEATED: usize = 1 << 14;

/// A line that starts with an offset.
#[derive(Clone)]
pub(super) struct Row<'a> {
    pub(super) number: usize,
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
pub(super) fn frames(text: &str, lines_before: usize) -> Option<Vec<Vec<Row<'_>>>> {
    let (mut rows, mut after_repeats) = (Vec::new(), false);
    for (index, line) in text.lines().enumerate() {
        let (first, rest) = line.trim().split_once([' ', '\t']).unwrap_or((line.trim(), ""));
        let digits = first.trim_start_matches("0x").trim_end_matches(':');
        // Wireshark's details show a field of bits as `0100 .... = Version: 4`.
        let is_bits =
            line.split_once('=').is_some_and(|(bits, _)| bits.chars().all(|c| "01. ".contains(c)));
        // tshark's line about a frame begins with its number, which from 1,000 on is as long as an offset.
        let is_words =
            rest.split_whitespace().next().is_some_and(|word| const_hex::decode(word).is_err());
        if let (4..=16, Ok(offset), false) =
            (digits.len(), usize::from_str_radix(digits, 16), is_bits || is_words)
        {
            rows.push(Row { number: lines_before + index + 1, offset, rest, after_repeats });
        }
        after_repeats = first == "*";
    }
    // Spaced 16-bit words can begin with 0000 too, but the next line's first will not count them.
    let [first, second, ..] = rows.as_slice() else { return None };
    let counted =
        second.after_repeats || first.bytes(second.offset, usize::MAX).0.len() == second.offset;
    (first.offset == 0 && second.offset != 0 && counted)
        .then(|| rows.chunk_by(|_, next| next.offset != 0).map(<[_]>::to_vec).collect())
}

pub(super) fn assemble(rows: &[Row<'_>]) -> Result<Vec<u8>, String> {
    let width =
        rows.get(1).filter(|second| !second.after_repeats).map_or(16, |second| second.offset);
    let (mut frame, columns) = (Vec::new(), rows[0].bytes(width, usize::MAX).1);
    for row in rows {
        while row.after_repeats && (width..row.offset.min(MAX_REPEATED)).contains(&frame.len()) {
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
    Ok(frame)
}
