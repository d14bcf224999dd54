//! Telling one packet that was captured twice at one place from a packet that was sent twice.

use std::hash::BuildHasher;
use std::time::Duration;

use foldhash::fast::FixedState;

use crate::capture::{Content, Item};

/// No CM repeats itself this soon, and no QP unless it is told to by a NAK.
const SOON: Duration = Duration::from_millis(1);
/// A CM that numbers its packets gives a repeat a new number, so for it a mirror may be slower.
const SOON_IF_NUMBERED: Duration = Duration::from_millis(20);
const PLACES: usize = 1 << 12;

/// A hash of what no switch or router changes in a packet. A collision costs no time, so it needs no
/// key, and the same capture always reads the same.
pub(super) fn identity(item: &Item<'_>) -> Option<u64> {
    // The bytes before these hold the congestion bits, which a switch may set.
    let invariant = match &item.content {
        Content::Message(seen) => &seen.frame?.as_bytes()[5..],
        Content::Cut(_, bytes) => bytes,
        Content::Data(data) => &data.bytes[5..data.bytes.len().min(32)],
        _ => return None,
    };
    Some(FixedState::default().hash_one((item.source, item.destination, invariant)))
}

#[derive(Clone, Copy)]
struct Sighting {
    packet: u64,
    frame: u64,
    time: Duration,
    vantage: Option<u32>,
}

/// The latest packets, by their identity. One that has been displaced is taken for a new one.
pub(super) struct Copies {
    places: Vec<Option<Sighting>>,
    /// The frame of the latest NAK that was no copy.
    last_nak: u64,
    /// The frame of the latest packet that was sent again for one.
    last_resent: u64,
}

impl Default for Copies {
    fn default() -> Self {
        Self { places: vec![None; PLACES], last_nak: 0, last_resent: 0 }
    }
}

impl Copies {
    /// The frame that `item` is a copy of.
    pub(super) fn original_of(
        &mut self,
        item: &Item<'_>,
        packet: u64,
        time: Duration,
    ) -> Option<u64> {
        let (is_numbered, data) = match &item.content {
            Content::Message(seen) => {
                (seen.frame.is_some_and(|it| it.as_bytes()[9..12] != [0; 3]), None)
            }
            Content::Data(data) => (false, Some(data)),
            _ => (false, None),
        };
        let is_nak = data.is_some_and(|data| super::traffic::nak_of(data).is_some());
        // A packet follows its NAK at once, and may at once draw the same NAK again.
        let cause = if is_nak { self.last_resent } else { self.last_nak };
        let place = &mut self.places[packet as usize % PLACES];
        let original = place.filter(|first| {
            let is_same_vantage = item.vantage.is_some() && first.vantage == item.vantage;
            // The same bytes at the same instant, on one interface, come from a file with no real times.
            let is_timeless = first.time == time && is_same_vantage;
            let is_asked_for = data.is_some() && first.frame < cause;
            first.packet == packet
                && !is_timeless
                && !is_asked_for
                && time.abs_diff(first.time) < if is_numbered { SOON_IF_NUMBERED } else { SOON }
        });
        if original.is_none() {
            let before =
                place.replace(Sighting { packet, frame: item.number, time, vantage: item.vantage });
            if is_nak {
                self.last_nak = item.number;
            } else if before.is_some_and(|it| it.packet == packet) {
                self.last_resent = item.number;
            }
        }
        original.map(|first| first.frame)
    }
}
