//! What this process knows of its IDs, from the server's notes.

use std::collections::BTreeMap;

use crate::wire::{Change, Note};

/// A channel's inode, and an ID.
type Key = (u64, u32);

/// Invariant: an ID is here from the reply that first names it until the one that ends it. A note
/// that comes late, through another thread, brings none back.
pub(crate) struct Ids {
    notes: BTreeMap<Key, Note>,
    /// For each channel of a dead server, the last ID that was told so.
    told: BTreeMap<u64, u32>,
}

impl Ids {
    pub(crate) const fn new() -> Self {
        Self { notes: BTreeMap::new(), told: BTreeMap::new() }
    }

    pub(crate) fn apply(&mut self, channel: u64, note: Note) {
        let key = (channel, note.id);
        let is_newer = self.notes.get(&key).is_some_and(|old| old.sequence < note.sequence);
        match note.change {
            Change::Gone => _ = self.notes.remove(&key),
            Change::Updated if !is_newer => {}
            Change::Updated | Change::Arrived => _ = self.notes.insert(key, note),
        }
    }

    /// Forgets an ID, and gives how many of its events were reported.
    pub(crate) fn remove(&mut self, channel: u64, id: u32) -> Option<u32> {
        self.notes.remove(&(channel, id)).map(|note| note.events_reported)
    }

    pub(crate) fn answer(&self, key: Key, command: u32, argument: u32) -> Option<&[u8]> {
        let mut answers = self.notes.get(&key)?.answers.iter();
        answers
            .find(|answer| (answer.command.into(), answer.argument.into()) == (command, argument))
            .map(|answer| &answer.response[..])
    }

    /// After a fork, the other process can change an ID without this one hearing of it.
    pub(crate) fn forget_answers(&mut self) {
        self.notes.values_mut().for_each(|note| note.answers.clear());
    }

    /// The next ID, with its user's name for it, that has yet to hear that the server is gone.
    /// A request that was never accepted has no name, and so gets no events.
    pub(crate) fn next_to_tell(&mut self, channel: u64) -> Option<(u32, u64)> {
        let first = self.told.get(&channel).map_or(Some(0), |last| last.checked_add(1))?;
        let untold = self.notes.range_mut((channel, first)..=(channel, u32::MAX));
        let note = untold.map(|(_, note)| note).find(|note| note.uid != 0)?;
        note.events_reported = note.events_reported.wrapping_add(1);
        self.told.insert(channel, note.id);
        Some((note.id, note.uid))
    }
}
