//! What this process knows of its IDs, from the server's notes.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use crate::wire::{Change, Note, Promise, QUIET, Token};

/// A channel, and an ID.
type Key = (Token, u32);

const MAX_JUST_DESTROYED: usize = 1024;

struct Known {
    note: Note,
    /// How many of its events this process has handed to the program.
    events_taken: u32,
    first_disconnect: Option<Instant>,
}

/// Invariant: an ID is here from the message that first names it until the one that ends it. A note
/// that comes late, through another thread, brings none back.
pub(crate) struct Ids {
    known: BTreeMap<Key, Known>,
    /// The last IDs that were destroyed on a promise. If either process stalled for longer than
    /// [`QUIET`] just then, an event of one may still come.
    just_destroyed: VecDeque<Key>,
    /// For each channel of a dead server, the last ID that was told so.
    told: BTreeMap<Token, u32>,
}

impl Ids {
    pub(crate) const fn new() -> Self {
        Self { known: BTreeMap::new(), just_destroyed: VecDeque::new(), told: BTreeMap::new() }
    }

    pub(crate) fn apply(&mut self, channel: Token, note: Note) {
        let key = (channel, note.id);
        match (note.change, self.known.get_mut(&key)) {
            (Change::Gone, _) => _ = self.known.remove(&key),
            (Change::Arrived, _) => {
                self.known.insert(
                    key,
                    Known { events_taken: note.events_reported, note, first_disconnect: None },
                );
            }
            (Change::Updated, Some(old)) if old.note.sequence < note.sequence => old.note = note,
            (Change::Updated, _) => {}
        }
    }

    /// Forgets an ID, and gives how many of its events were taken.
    pub(crate) fn remove(&mut self, key: Key) -> Option<u32> {
        self.known.remove(&key).map(|known| known.events_taken)
    }

    pub(crate) fn events_taken(&self, key: Key) -> Option<u32> {
        self.known.get(&key).map(|known| known.events_taken)
    }

    pub(crate) fn count_event(&mut self, key: Key) {
        if let Some(known) = self.known.get_mut(&key) {
            known.events_taken = known.events_taken.wrapping_add(1);
        }
    }

    pub(crate) fn answer(&self, key: Key, command: u32, argument: u32) -> Option<&[u8]> {
        let mut answers = self.known.get(&key)?.note.answers.iter();
        answers
            .find(|answer| (answer.command.into(), answer.argument.into()) == (command, argument))
            .map(|answer| &answer.response[..])
    }

    /// If the ID has `promise`, takes the call as made and gives its response. `uid` is that of an accept.
    pub(crate) fn use_promise(&mut self, key: Key, promise: Promise, uid: u64) -> Option<Vec<u8>> {
        let Known { note, first_disconnect, .. } =
            self.known.get_mut(&key).filter(|known| known.note.promises.contains(&promise))?;
        match promise {
            Promise::Accept => note.uid = uid,
            Promise::Disconnect => _ = first_disconnect.get_or_insert_with(Instant::now),
            Promise::Destroy => {
                first_disconnect.filter(|time| time.elapsed() < QUIET)?;
                self.just_destroyed.truncate(MAX_JUST_DESTROYED - 1);
                self.just_destroyed.push_front(key);
                return Some(self.known.remove(&key)?.note.events_reported.to_ne_bytes().to_vec());
            }
            Promise::ResolveRoute | Promise::Connect | Promise::Confirm => {}
        }
        // The call outdates all else in the note.
        note.answers.clear();
        note.promises.retain(|promise| matches!(promise, Promise::Disconnect | Promise::Destroy));
        Some(Vec::new())
    }

    pub(crate) fn was_just_destroyed(&self, key: Key) -> bool {
        self.just_destroyed.contains(&key)
    }

    /// After a fork, the other process can change an ID without this one hearing of it.
    pub(crate) fn distrust(&mut self) {
        for Known { note, .. } in self.known.values_mut() {
            note.answers.clear();
            note.promises.clear();
        }
    }

    /// The next ID, with its user's name for it, that has yet to hear that the server is gone.
    /// A request that was never accepted has no name, and so gets no events.
    pub(crate) fn next_to_tell(&mut self, channel: Token) -> Option<(u32, u64)> {
        let first = self.told.get(&channel).map_or(Some(0), |last| last.checked_add(1))?;
        let mut untold = self.known.range((channel, first)..=(channel, u32::MAX));
        let &Note { id, uid, .. } = &untold.find(|(_, known)| known.note.uid != 0)?.1.note;
        self.count_event((channel, id));
        self.told.insert(channel, id);
        Some((id, uid))
    }
}
