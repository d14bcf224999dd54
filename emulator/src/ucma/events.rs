//! The events that wait on each channel.

use std::collections::{BTreeMap, BTreeSet};

use super::abi::IdKey;
use super::abi::response::EventKind;
use crate::abi::protocol::ChannelKey;

/// What the peer sent is not here: it is read from the manager when the event is taken.
#[derive(Debug, Clone, Copy)]
pub(super) struct Queued {
    /// The ID that the event counts for. For a request, that is the listener.
    pub(super) owner: IdKey,
    /// The ID that it is about, or for a join, the membership.
    pub(super) subject: IdKey,
    pub(super) kind: EventKind,
    pub(super) status: i32,
    /// What the program gave with an event that it wrote itself.
    pub(super) argument: u64,
}

impl Queued {
    pub(super) fn of(id: IdKey, kind: EventKind, status: i32) -> Self {
        Self { owner: id, subject: id, kind, status, argument: 0 }
    }
}

/// Invariant: each event is listed once by its channel and once by its owner, under one number.
#[derive(Debug, Default)]
pub(super) struct Events {
    by_channel: BTreeMap<(ChannelKey, u64), Queued>,
    by_owner: BTreeSet<(IdKey, u64)>,
    /// Channels that have gained an event.
    filled: BTreeSet<ChannelKey>,
    last_number: u64,
}

impl Events {
    pub(super) fn push(&mut self, channel: ChannelKey, event: Queued) {
        self.last_number += 1;
        self.by_channel.insert((channel, self.last_number), event);
        self.by_owner.insert((event.owner, self.last_number));
        self.filled.insert(channel);
    }

    pub(super) fn len(&self) -> usize {
        self.by_channel.len()
    }

    pub(super) fn has_any(&self, channel: ChannelKey) -> bool {
        self.first(channel).is_some()
    }

    fn first(&self, channel: ChannelKey) -> Option<u64> {
        self.by_channel.range((channel, 0)..=(channel, u64::MAX)).next().map(|(key, _)| key.1)
    }

    fn numbers(&self, owner: IdKey) -> impl Iterator<Item = u64> {
        self.by_owner.range((owner, 0)..=(owner, u64::MAX)).map(|&(_, number)| number)
    }

    fn remove(&mut self, channel: ChannelKey, number: u64) -> Option<Queued> {
        let event = self.by_channel.remove(&(channel, number))?;
        self.by_owner.remove(&(event.owner, number));
        Some(event)
    }

    fn take_all(&mut self, channel: ChannelKey, owner: IdKey) -> Vec<Queued> {
        let numbers: Vec<_> = self.numbers(owner).collect();
        numbers.into_iter().filter_map(|number| self.remove(channel, number)).collect()
    }

    pub(super) fn pop(&mut self, channel: ChannelKey) -> Option<Queued> {
        self.remove(channel, self.first(channel)?)
    }

    pub(super) fn has_at_least(&self, owner: IdKey, count: usize) -> bool {
        self.numbers(owner).take(count).count() == count
    }

    /// Drops an ID's events, and gives the requests among them.
    pub(super) fn remove_all(&mut self, channel: ChannelKey, owner: IdKey) -> Vec<IdKey> {
        requests(&self.take_all(channel, owner))
    }

    /// Moves an ID's events to the end of another channel, and gives the requests among them.
    pub(super) fn migrate(&mut self, from: ChannelKey, to: ChannelKey, owner: IdKey) -> Vec<IdKey> {
        let events = self.take_all(from, owner);
        for event in &events {
            self.push(to, *event);
        }
        requests(&events)
    }

    /// Drops the first event of `owner` that `is_it`.
    pub(super) fn remove_if(
        &mut self,
        channel: ChannelKey,
        owner: IdKey,
        is_it: impl Fn(&Queued) -> bool,
    ) {
        let number =
            self.numbers(owner).find(|number| is_it(&self.by_channel[&(channel, *number)]));
        if let Some(number) = number {
            self.remove(channel, number);
        }
    }

    pub(super) fn poll_filled(&mut self) -> Option<ChannelKey> {
        self.filled.pop_first()
    }
}

fn requests(events: &[Queued]) -> Vec<IdKey> {
    events.iter().filter(|event| event.kind == EventKind::Request).map(|it| it.subject).collect()
}
