//! Sending events to their channels as soon as they happen, and taking back those that were not read.
//!
//! In Linux an ID's waiting events vanish when it is destroyed, and follow it when it migrates. Ours
//! wait in the channel's socket, where only the program can get at them. So it hands back all that
//! are there, and they take their old places in the queue.

use std::collections::VecDeque;

use super::events::Queued;
use super::host::Host;
use super::id::Stage;
use super::{ChannelKey, Device};
use crate::serve::abi::response::EventKind;
use crate::serve::wire::{Delivery, MAX_UNREAD};

/// The state of a channel's socket.
#[derive(Default)]
pub(super) struct Outlet {
    /// The last events that were sent, with their numbers. All that are unread are among them.
    sent: VecDeque<(u64, Queued)>,
    /// How many callers have yet to hand back what was recalled.
    recalls: usize,
    is_full: bool,
}

impl<H: Host> Device<H> {
    /// Gives `send` the events that can go. It says whether the socket had room; if not, that channel
    /// waits for [`note_room`](Self::note_room).
    pub(crate) fn deliver(&mut self, mut send: impl FnMut(ChannelKey, &Delivery) -> bool) {
        while let Some(channel) = self.events.poll_filled() {
            while self.outlet(channel).is_some_and(|outlet| outlet.recalls == 0 && !outlet.is_full)
                && let Some((number, event)) = self.events.pop(channel)
            {
                let had_room = send(channel, &self.report(number, event));
                let outlet = &mut self.channel(channel).outlet;
                if had_room {
                    outlet.sent.drain(..(outlet.sent.len() + 1).saturating_sub(MAX_UNREAD));
                    outlet.sent.push_back((number, event));
                } else {
                    outlet.is_full = true;
                    self.take_back(channel, number, event);
                }
            }
        }
    }

    pub(crate) fn note_room(&mut self, channel: ChannelKey) {
        if let Some(outlet) = self.outlet(channel) {
            outlet.is_full = false;
            self.events.note_filled(channel);
        }
    }

    pub(super) fn begin_recall(&mut self, channel: ChannelKey) {
        self.channel(channel).outlet.recalls += 1;
    }

    /// `numbers` are those of the events that were unread.
    pub(super) fn end_recall(&mut self, channel: ChannelKey, numbers: &[u8]) {
        let Some(outlet) = self.outlet(channel) else { return };
        outlet.recalls -= 1;
        let numbers = numbers.as_chunks().0;
        let (unread, read): (VecDeque<_>, _) =
            outlet.sent.drain(..).partition(|(number, _)| numbers.contains(&number.to_ne_bytes()));
        outlet.sent = read;
        unread.into_iter().for_each(|(number, event)| self.take_back(channel, number, event));
        self.note_room(channel);
    }

    /// Undoes the report of an event, unless a client that did read it has acted on it since.
    fn take_back(&mut self, channel: ChannelKey, number: u64, event: Queued) {
        let stages =
            [event.owner, event.subject].map(|key| self.own(channel, key).map(|id| id.stage));
        match (event.kind, stages) {
            (EventKind::Request, [Ok(Stage::Listening), Ok(Stage::Requested)]) => {
                self.id(event.subject).is_hidden = true;
            }
            (EventKind::Request, _) | (_, [Err(_), _]) => return,
            _ => {}
        }
        let owner = self.id(event.owner);
        owner.events_reported = owner.events_reported.wrapping_sub(1);
        self.events.insert(channel, number, event);
    }

    fn outlet(&mut self, channel: ChannelKey) -> Option<&mut Outlet> {
        self.channels.get_mut(&channel).map(|channel| &mut channel.outlet)
    }
}
