//! The buffers that requests are using.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use crate::verbs::Bytes;

/// A buffer is read this much at a time.
const CHUNK: u64 = 1 << 18;

/// A checksum of the bytes as they are now, unless they cannot be read.
fn digest(bytes: &Bytes) -> Option<u32> {
    let mut hasher = crc32fast::Hasher::new();
    for offset in (0..bytes.len).step_by(CHUNK as usize) {
        hasher.update(
            &bytes
                .memory
                .read(bytes.address + offset, CHUNK.min(bytes.len - offset) as usize)
                .ok()?,
        );
    }
    Some(hasher.finalize())
}

/// What all the requests that use the same bytes share.
struct Watched {
    bytes: Bytes,
    /// How often the device itself has written there.
    overwrites: Cell<u64>,
}

/// One request's use of a buffer.
pub(super) struct Use {
    watched: Rc<Watched>,
    pub(super) key: u32,
    /// For bytes that are sent: their checksum at the post, and the count of overwrites then.
    posted: Option<(u32, u64)>,
}

impl Use {
    pub(super) fn bytes(&self) -> &Bytes {
        &self.watched.bytes
    }

    /// Whether the program has changed the bytes since the post. After a write of the device, nobody can tell.
    pub(super) fn has_changed(&self) -> bool {
        let posted =
            self.posted.filter(|(_, overwrites)| *overwrites == self.watched.overwrites.get());
        posted.is_some_and(|(before, _)| digest(self.bytes()).is_some_and(|now| now != before))
    }
}

#[derive(Default)]
pub(super) struct Buffers {
    /// By process, address and length.
    all: BTreeMap<(u64, u64, u64), Rc<Watched>>,
    /// How many uses each length has, so that the longest is known.
    lengths: BTreeMap<u64, usize>,
    /// How many uses each key has.
    keys: HashMap<u32, usize>,
}

fn place_of(bytes: &Bytes) -> (u64, u64, u64) {
    (bytes.memory.number(), bytes.address, bytes.len)
}

impl Buffers {
    pub(super) fn begin(&mut self, key: u32, bytes: Bytes, is_sent: bool) -> Use {
        *self.lengths.entry(bytes.len).or_default() += 1;
        *self.keys.entry(key).or_default() += 1;
        let watched = self
            .all
            .entry(place_of(&bytes))
            .or_insert_with(|| Rc::new(Watched { bytes, overwrites: Cell::new(0) }));
        let posted = is_sent
            .then(|| digest(&watched.bytes))
            .flatten()
            .map(|sum| (sum, watched.overwrites.get()));
        Use { watched: Rc::clone(watched), key, posted }
    }

    pub(super) fn end(&mut self, used: Use) {
        if let Some(count @ 2..) = self.lengths.remove(&used.bytes().len) {
            self.lengths.insert(used.bytes().len, count - 1);
        }
        if let Some(count @ 2..) = self.keys.remove(&used.key) {
            self.keys.insert(used.key, count - 1);
        }
        // The table and this use are then its only owners.
        if Rc::strong_count(&used.watched) == 2 {
            self.all.remove(&place_of(used.bytes()));
        }
    }

    fn overlapping(&self, bytes: &Bytes) -> impl Iterator<Item = &Rc<Watched>> {
        let (process, longest) =
            (bytes.memory.number(), self.lengths.last_key_value().map_or(0, |(len, _)| *len));
        let near = (process, bytes.address.saturating_sub(longest), 0)
            ..(process, bytes.address.saturating_add(bytes.len), 0);
        self.all
            .range(near)
            .map(|(_, watched)| watched)
            .filter(move |watched| watched.bytes.overlaps(bytes))
    }

    pub(super) fn note_write(&self, bytes: &Bytes) {
        for watched in self.overlapping(bytes) {
            watched.overwrites.update(|count| count + 1);
        }
    }

    pub(super) fn has_any_in(&self, bytes: &Bytes) -> bool {
        self.overlapping(bytes).next().is_some()
    }

    pub(super) fn has_any_of(&self, key: u32) -> bool {
        self.keys.contains_key(&key)
    }
}
