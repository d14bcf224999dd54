//! Moving a message's bytes between packets and memory. Reaching memory may cost the host a system
//! call, so the bytes of many packets are moved at once.

use alloc::vec::Vec;

use crate::{Denied, Host, Span, Usage};

/// The most bytes that are moved at once. It is a multiple of every MTU.
pub(crate) const BURST: u32 = 1 << 16;

/// The parts of `spans` that hold `len` bytes from `offset` on.
fn parts(spans: &[Span], mut offset: u32, mut len: u32) -> impl Iterator<Item = Span> {
    spans.iter().filter_map(move |span| {
        let skipped = offset.min(span.len);
        let part = Span { len: len.min(span.len - skipped), ..span.after(skipped) };
        (offset, len) = (offset - skipped, len - part.len);
        (part.len > 0).then_some(part)
    })
}

/// Reads `len` bytes from `offset` on.
pub(crate) fn gather(
    host: &mut impl Host,
    spans: &[Span],
    usage: Usage,
    offset: u32,
    len: u32,
) -> Result<Vec<u8>, Denied> {
    let mut pieces = parts(spans, offset, len).map(|part| host.read(part, usage));
    let mut bytes = pieces.next().transpose()?.unwrap_or_default();
    for piece in pieces {
        bytes.extend(piece?);
    }
    Ok(bytes)
}

/// The bytes of one incoming message.
#[derive(Debug, Default)]
pub(crate) struct Sink {
    stored: u32,
    waiting: Vec<u8>,
}

impl Sink {
    /// How many bytes it has been given.
    pub(crate) fn len(&self) -> u32 {
        self.stored + self.waiting.len() as u32
    }

    /// Takes the next bytes, for which `spans` must have room. With the last, all are in memory.
    pub(crate) fn push(
        &mut self,
        host: &mut impl Host,
        spans: &[Span],
        usage: Usage,
        bytes: &[u8],
        is_last: bool,
    ) -> Result<(), Denied> {
        if is_last && self.waiting.is_empty() {
            scatter(host, spans, usage, self.stored, bytes)?;
            self.stored += bytes.len() as u32;
            return Ok(());
        }
        if self.len() == 0 {
            // Growing packet by packet would copy the bytes again.
            let room: u64 = spans.iter().map(|span| u64::from(span.len)).sum();
            self.waiting.reserve(room.min(BURST.into()) as usize);
        }
        self.waiting.extend_from_slice(bytes);
        if is_last || self.waiting.len() >= BURST as usize {
            scatter(host, spans, usage, self.stored, &self.waiting)?;
            self.stored = self.len();
            self.waiting.clear();
        }
        Ok(())
    }
}

/// Writes `bytes` from `offset` on.
fn scatter(
    host: &mut impl Host,
    spans: &[Span],
    usage: Usage,
    offset: u32,
    mut bytes: &[u8],
) -> Result<(), Denied> {
    parts(spans, offset, bytes.len() as u32).try_for_each(|part| {
        let piece = bytes.split_off(..part.len as usize).expect("the parts add up to no more");
        host.write(part, usage, piece)
    })
}
