//! Telling one packet that was captured twice from a packet that was sent twice.

use std::hash::BuildHasher;
use std::time::Duration;

use foldhash::fast::FixedState;

use crate::capture::{Content, Item};

/// No CM and no QP repeats itself this soon.
const SOON: Duration = Duration::from_millis(1);
/// A CM that numbers its packets gives a repeat a new number, so for it a mirror may be slower.
const SOON_IF_NUMBERED: Duration = Duration::from_millis(20);
const PLACES: usize = 1 << 12;

#[derive(Clone, Copy)]
struct Sighting {
    packet: u64,
    time: Duration,
    vantage: Option<u32>,
}

/// The latest packets, by their hash. One that has been displaced is taken for a new one. A
/// collision costs no time, so the hash needs no key, and the same capture always reads the same.
pub(super) struct Copies(Vec<Option<Sighting>>);

impl Default for Copies {
    fn default() -> Self {
        Self(vec![None; PLACES])
    }
}

impl Copies {
    pub(super) fn is_copy(&mut self, item: &Item<'_>) -> bool {
        let (invariant, is_numbered) = match &item.content {
            Content::Message(seen) => match seen.frame.map(|frame| frame.as_bytes()) {
                // The bytes before these hold the congestion bits, which a switch may set.
                Some(frame) => (&frame[5..], frame[9..12] != [0; 3]),
                None => return false,
            },
            Content::Data(data) => (&data.bytes[5..data.bytes.len().min(32)], false),
            _ => return false,
        };
        let Some(time) = item.time else { return false };
        let packet = FixedState::default().hash_one((item.source, item.destination, invariant));
        let place = &mut self.0[packet as usize % PLACES];
        let is_copy = place.filter(|first| first.packet == packet).is_some_and(|first| {
            // The same bytes at the same instant, on one interface, come from a file with no real times.
            let is_timeless =
                first.time == time && item.vantage.is_some() && first.vantage == item.vantage;
            !is_timeless
                && time.abs_diff(first.time) < if is_numbered { SOON_IF_NUMBERED } else { SOON }
        });
        if !is_copy {
            *place = Some(Sighting { packet, time, vantage: item.vantage });
        }
        is_copy
    }
}
