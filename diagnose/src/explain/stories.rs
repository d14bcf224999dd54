//! Sorting a capture's packets into connections.

use std::collections::HashMap;

use rdma_cep::mad::{CommId, Guid, Kind, Message, Psn, Qpn, RejectReason};

use super::copies::Copies;
use super::paths::PathQueries;
use super::story::{Story, offered_qpn};
use super::traffic;
use crate::capture::{Address, Content, Data, Item, Seen};
use crate::output::text;

const MAX_STORIES: usize = 200_000;
/// Once the stories and their tables take this much, further messages are only counted.
const MAX_BYTES: usize = 384 << 20;
const MAX_BROKEN: usize = 20;

/// The connections of a capture. Peers choose the keys of the tables, so each has a keyed hash.
#[derive(Default)]
pub struct Stories {
    all: Vec<Story>,
    /// Each side's name for a connection.
    by_id: HashMap<(Address, CommId), usize>,
    /// The connection that last offered a QP, by where its data goes and by its adapter. The flag
    /// says that the data is from the active side.
    by_data: HashMap<(Address, Qpn), (usize, bool)>,
    by_qp: HashMap<(Guid, Qpn), (usize, Address)>,
    /// The connection whose first packet between two addresses should have a PSN.
    by_psn: HashMap<([Address; 2], Psn), (usize, bool)>,
    copies: Copies,
    pub(super) copy_count: u64,
    /// The memory that the stories point to.
    story_bytes: usize,
    pub(super) paths: PathQueries,
    pub(super) messages: u64,
    pub(super) skipped: u64,
    /// The first frames that no CM would take.
    pub(super) broken: Vec<(u64, String)>,
}

impl Stories {
    /// The connections, in the order of their first packets.
    pub fn iter(&self) -> impl Iterator<Item = &Story> {
        self.all.iter()
    }

    /// Whether there is nothing to tell.
    pub fn is_empty(&self) -> bool {
        self.all.is_empty() && self.broken.is_empty()
    }

    /// A sentence about the messages that passed the limits, if any did.
    pub fn left_out(&self) -> Option<String> {
        let messages = text::count(self.skipped, "message");
        let words = format!(
            "{messages} were left out to bound memory: split the capture with `editcap -c`."
        );
        (self.skipped > 0).then_some(words)
    }

    fn is_full(&self) -> bool {
        /// A table has a control byte for each place, and keeps an eighth of its places free.
        fn bytes<K, V>(table: &HashMap<K, V>) -> usize {
            table.capacity() * (size_of::<(K, V)>() + 1) * 8 / 7
        }
        let tables =
            bytes(&self.by_id) + bytes(&self.by_data) + bytes(&self.by_qp) + bytes(&self.by_psn);
        self.all.len() * size_of::<Story>() + self.story_bytes + tables >= MAX_BYTES
    }

    fn change(&mut self, index: usize, change: impl FnOnce(&mut Story)) {
        let story = &mut self.all[index];
        let before = story.heap_bytes();
        change(story);
        self.story_bytes += story.heap_bytes() - before;
    }

    /// Takes the capture's next item.
    pub fn take(&mut self, item: &Item<'_>) {
        if self.copies.is_copy(item) {
            self.copy_count += 1;
            return;
        }
        match &item.content {
            Content::Message(seen) => self.take_message(item, seen),
            Content::Administration(seen) => self.paths.take(item.number, seen.mad),
            Content::Broken(why) if self.broken.len() < MAX_BROKEN => {
                self.broken.push((item.number, why.clone()))
            }
            Content::Broken(_) => self.skipped += 1,
            Content::Data(data) => self.take_data(item, data),
            Content::Iwarp => {}
        }
    }

    fn take_data(&mut self, item: &Item<'_>, data: &Data<'_>) {
        let by_qpn = self.by_data.get(&(item.destination, data.qpn)).copied();
        let is_peer = |&(index, from_active): &(usize, bool)| {
            self.all[index].ends[usize::from(!from_active)] == item.source
        };
        let by_qpn = by_qpn.filter(is_peer);
        // A packet for no live QP may still have the PSN that a connection's first one should.
        let by_psn = || {
            let (index, from_active) =
                *self.by_psn.get(&([item.source, item.destination], data.psn))?;
            let story = &self.all[index];
            let is_awaited = !story.has_data_from(from_active) && !story.has_ended();
            (is_awaited && !traffic::is_response(data)).then_some((index, from_active))
        };
        let is_live = |&(index, from_active): &(usize, bool)| {
            self.all[index].has_data_from(from_active) || !self.all[index].has_ended()
        };
        if let Some((index, from_active)) = by_qpn.filter(is_live).or_else(by_psn).or(by_qpn) {
            self.change(index, |story| story.add_data(item, data, from_active));
        }
    }

    fn take_message(&mut self, item: &Item<'_>, seen: &Seen<'_>) {
        self.messages += 1;
        let mad = seen.mad;
        let (sender, recipient) =
            ((item.source, mad.local_comm_id()), (item.destination, mad.remote_comm_id()));
        let find = |key: &(Address, CommId)| {
            self.by_id.get(key).copied().filter(|_| key.1 != CommId::UNKNOWN)
        };
        let known = match mad.kind() {
            // A request that differs from the last with its ID is a new one, from a simple peer.
            Kind::Req | Kind::SidrReq => {
                find(&sender).filter(|&index| self.all[index].is_repeated_by(mad))
            }
            _ => find(&recipient).or_else(|| find(&sender)),
        };
        if self.is_full() || (known.is_none() && self.all.len() >= MAX_STORIES) {
            self.skipped += 1;
            return;
        }
        let index = known.unwrap_or_else(|| {
            let story = Story::new(self.all.len() + 1, item, seen);
            self.story_bytes += story.heap_bytes();
            self.all.push(story);
            self.all.len() - 1
        });
        self.change(index, |story| story.add(item, seen));

        // The sender's ID in the REJ of a REQ may be anything.
        if mad.kind() != Kind::Rej {
            self.by_id.insert(sender, index);
        }
        if known.is_none() {
            self.by_id.insert(recipient, index);
        }
        match mad.message() {
            Message::Req(req) => {
                self.note_offer(index, false, req.local_ca_guid(), req.local_qpn())
            }
            Message::Rep(rep) => {
                self.note_offer(index, true, rep.local_ca_guid(), offered_qpn(rep));
                let [active, passive] = self.all[index].ends;
                for (ends, from_active) in [([active, passive], true), ([passive, active], false)] {
                    let agreed = self.all[index].agreed(from_active);
                    self.by_psn
                        .extend(agreed.map(|agreed| ((ends, agreed.psn), (index, from_active))));
                }
            }
            Message::Rej(rej) if rej.reason() == RejectReason::STALE_CONNECTION => {
                if let Some(old) = self.all[index].reuses_qp_of {
                    self.all[old - 1].superseded_by = Some(index + 1);
                }
            }
            _ => {}
        }
    }

    /// Notes a QP of the passive side, or else of the active one.
    fn note_offer(&mut self, index: usize, is_passive: bool, guid: Guid, qpn: Qpn) {
        let address = self.all[index].ends[usize::from(is_passive)];
        self.by_data.insert((address, qpn), (index, is_passive));
        let earlier = self.by_qp.insert((guid, qpn), (index, address));
        if let Some((earlier, other)) =
            earlier.filter(|&(it, _)| it != index && self.all[it].was_accepted())
        {
            self.all[index].reuses_qp_of = Some(earlier + 1);
            self.all[index].shares_guid =
                (other != address).then(|| Box::new((other, address, guid)));
        }
    }
}
