//! Sorting a capture's packets into connections.

use std::collections::HashMap;
use std::time::Duration;

use rdma_cep::mad::{CommId, Guid, Kind, Mad, Message, Psn, Qpn, RejectReason};

use super::clocks::{Nanos, Way, duration};
use super::copies::{Copies, identity};
use super::finding::{Fault, Finding};
use super::paths::PathQueries;
use super::side::Side;
use super::story::{REQ_QPN_END, Story, offered_qpn};
use super::traffic::{self, Moment};
use super::twins::Twins;
use super::unannounced::Unannounced;
use crate::capture::{Address, Content, Data, Icrc, Item, MAD_AT, Seen, Undelivered};
use crate::output::text;

const MAX_STORIES: usize = 200_000;
/// Once the stories and their tables take this much, further messages are only counted.
const MAX_BYTES: usize = 320 << 20;
const MAX_BROKEN: usize = 20;
/// A copy of a request that the network has held back is no later than this after the RTU.
const LATEST_COPY: Duration = Duration::from_secs(1);

/// The connections of a capture. Peers choose the keys of the tables, so each has a keyed hash.
#[derive(Default)]
pub struct Stories {
    all: Vec<Story>,
    /// Each side's name for a connection.
    by_id: HashMap<(Address, CommId), usize>,
    /// The connection that last offered a QP, by where its data goes and by its adapter. The side
    /// is the one that sends that data.
    by_data: HashMap<(Address, Qpn), (usize, Side)>,
    by_qp: HashMap<(Guid, Qpn), (usize, Address)>,
    /// The connection whose first packet between two addresses should have a PSN.
    by_psn: HashMap<([Address; 2], Psn), (usize, Side)>,
    /// The newest connection from one address to another, and whether any has had an answer.
    by_way: HashMap<Way, (usize, bool)>,
    unannounced: Unannounced,
    /// Unless every repeat is to be kept.
    copies: Option<Copies>,
    /// If the capture has both ends.
    twins: Option<Twins>,
    /// The frames of the messages that came again, as a copy or at the other end.
    seen_twice: Vec<u64>,
    pub(super) copy_count: u64,
    pub(super) twin_count: u64,
    /// How far the two ends' clocks are apart.
    pub(super) clock_offset: Option<Duration>,
    /// The messages that a mirror has cut short.
    pub(super) cut_count: u64,
    /// The pairs of QPs that had no handshake in the capture, and no fault.
    pub(super) sound_pairs: usize,
    /// The memory that the stories point to.
    story_bytes: usize,
    pub(super) paths: PathQueries,
    pub(super) messages: u64,
    pub(super) congestion_notifications: u64,
    pub(super) skipped: u64,
    /// The first frames that no CM would take.
    pub(super) broken: Vec<(u64, String)>,
}

impl Stories {
    /// `lead` is how far one file's clock was ahead of another's.
    pub(super) fn new(twins: Option<Twins>, lead: Option<Nanos>, keeps_repeats: bool) -> Self {
        let distances = twins.as_ref().and_then(|twins| twins.distances.as_ref());
        let mean =
            distances.and_then(|all| all.values().sum::<Nanos>().checked_div(all.len() as Nanos));
        let clock_offset = lead.or(mean).map(|offset| duration(offset.abs()));
        Self {
            twins,
            clock_offset,
            copies: (!keeps_repeats).then(Copies::default),
            ..Self::default()
        }
    }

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
        let tables = bytes(&self.by_id)
            + bytes(&self.by_data)
            + bytes(&self.by_qp)
            + bytes(&self.by_psn)
            + bytes(&self.by_way)
            + 8 * self.seen_twice.capacity();
        self.all.len() * size_of::<Story>() + self.story_bytes + tables >= MAX_BYTES
    }

    fn change<T>(&mut self, index: usize, change: impl FnOnce(&mut Story) -> T) -> T {
        let story = &mut self.all[index];
        let before = story.heap_bytes();
        let result = change(story);
        self.story_bytes = self.story_bytes + story.heap_bytes() - before;
        result
    }

    /// Takes the next item, which is of the file with the index `file`.
    pub(super) fn take(&mut self, file: usize, item: &Item<'_>) {
        if self.was_seen(file, item) {
            return;
        }
        match &item.content {
            Content::Message(seen) => self.take_message(item, seen, None),
            Content::Cut(carrier, bytes) => {
                self.cut_count += 1;
                if let Some(mad) = &Content::padded(bytes) {
                    let seen = Seen { mad, frame: None, carrier: *carrier, icrc: Icrc::Unchecked };
                    self.take_message(item, &seen, Some(bytes.len()));
                }
            }
            Content::Administration(seen) => self.paths.take(item.number, seen.mad),
            Content::Broken(why) if self.broken.len() < MAX_BROKEN => {
                self.broken.push((item.number, why.clone()))
            }
            Content::Broken(_) => self.skipped += 1,
            Content::Data(data) => self.take_data(item, data),
            Content::Icmp(report) => self.take_icmp(item, report),
            Content::Congestion(qpn) => {
                self.congestion_notifications += 1;
                if let Some(&(index, from)) = self.by_data.get(&(item.destination, *qpn)) {
                    self.all[index].congestion[!from] += 1;
                }
            }
            Content::Datagram | Content::Iwarp => {}
        }
    }

    /// Whether the item is a packet that was captured before, at the other end or at the same.
    fn was_seen(&mut self, file: usize, item: &Item<'_>) -> bool {
        let Some((time, packet)) = item.time.zip(identity(item)) else { return false };
        let (key, way) =
            ((packet, time.as_nanos() as Nanos, item.number), [item.source, item.destination]);
        // In one file, the other end's sighting may come as soon as a copy would.
        let is_merged = self.twins.as_ref().is_some_and(|twins| twins.distances.is_some());
        let mut copy = || self.copies.as_mut()?.original_of(item, packet ^ file as u64, time);
        let mut twin = || self.twins.as_mut()?.other_of(key, way, file);
        let (twin, copy) = match is_merged {
            true => twin().map_or_else(|| (None, copy()), |first| (Some(first), None)),
            false => copy().map_or_else(|| (twin(), None), |first| (None, Some(first))),
        };
        let Some(first) = twin.or(copy) else { return false };
        *(if twin.is_some() { &mut self.twin_count } else { &mut self.copy_count }) += 1;
        match &item.content {
            // With both ends, only the other end's sighting says that a packet has arrived.
            _ if twin.is_none() && self.twins.is_some() => {}
            Content::Data(data) => match self
                .story_of(item, data)
                .and_then(|(index, side)| Some((self.all[index].traffic.as_mut()?, side)))
            {
                Some((traffic, from)) => traffic.seen_twice[from] += 1,
                None => self.unannounced.note_twin(way, data.qpn),
            },
            _ if self.is_full() => {}
            _ => self.seen_twice.push(first),
        }
        true
    }

    /// Does what can be done only once everything has been read.
    pub(super) fn finish(&mut self) {
        for (pair, sees_answers) in std::mem::take(&mut self.unannounced).into_pairs() {
            let story = Story::of_pair(self.all.len() + 1, pair, sees_answers);
            if story.data_findings().is_empty() {
                self.sound_pairs += 1
            } else {
                self.all.push(story)
            }
        }
        self.seen_twice.sort_unstable();
        self.all.iter_mut().for_each(|story| story.finish(&self.seen_twice, self.twins.as_ref()));
    }

    fn take_icmp(&mut self, item: &Item<'_>, report: &Undelivered<'_>) {
        let [from, to] = report.ends;
        let word =
            |at: usize| report.quoted.get(at..)?.first_chunk().map(|it| u32::from_be_bytes(*it));
        let newest =
            || self.by_way.get(&[from, to]).or(self.by_way.get(&[to, from])).map(|it| it.0);
        // A message's comm ID follows the MAD's header. A router may quote too little to tell.
        let index = match (word(4).map(Qpn::masked).filter(|qpn| qpn.get() > 1), word(MAD_AT + 24))
        {
            (Some(qpn), _) => self.by_data.get(&(to, qpn)).map(|it| it.0),
            (None, Some(id)) => self.by_id.get(&(from, CommId::new(id))).copied(),
            (None, None) => newest(),
        };
        let words = format!(
            "{} answers a packet for {to} with ICMP in frame {}. It says {}.",
            item.source, item.number, report.why
        );
        if let Some(index) = index.filter(|_| !self.is_full()) {
            self.change(index, |story| {
                _ = story.network.icmp.get_or_insert(Finding { fault: Fault::Icmp, words }.into())
            });
        }
    }

    fn take_data(&mut self, item: &Item<'_>, data: &Data<'_>) {
        let place = self.story_of(item, data);
        // Following a connection's data takes memory.
        if place.is_some_and(|(index, _)| self.all[index].traffic.is_none() && self.is_full()) {
            return;
        }
        if !place.is_some_and(|(index, side)| {
            self.change(index, |story| story.add_data(item, data, side))
        }) {
            self.unannounced.take(Moment::of(item), [item.source, item.destination], data);
        }
    }

    /// The story of a data packet, and the side that sent it.
    fn story_of(&self, item: &Item<'_>, data: &Data<'_>) -> Option<(usize, Side)> {
        let by_qpn = self.by_data.get(&(item.destination, data.qpn)).copied();
        let is_peer = |&(index, from): &(usize, Side)| self.all[index].ends[from] == item.source;
        let by_qpn = by_qpn.filter(is_peer);
        // A packet for no live QP may still have the PSN that a connection's first one should.
        let by_psn = || {
            let (index, from) = *self.by_psn.get(&([item.source, item.destination], data.psn))?;
            let story = &self.all[index];
            let is_awaited = !story.has_data_from(from) && !story.has_ended();
            (is_awaited && !traffic::is_response(data)).then_some((index, from))
        };
        let is_live = |&(index, from): &(usize, Side)| {
            self.all[index].has_data_from(from) || !self.all[index].has_ended()
        };
        by_qpn.filter(is_live).or_else(by_psn).or(by_qpn)
    }

    /// The story of a request that is not new. It may also be one whose later part was read first.
    fn story_of_request(&self, item: &Item<'_>, mad: &Mad) -> Option<usize> {
        let index = *self.by_id.get(&(item.source, mad.local_comm_id()))?;
        let (story, now) = (&self.all[index], item.time.unwrap_or_default());
        // A board that has rebooted may send the very same bytes.
        let slack =
            if self.copies.is_none() || story.has_ended() { Duration::ZERO } else { LATEST_COPY };
        let is_over = story.confirmed_at().is_some_and(|time| time + slack <= now);
        let is_its_start =
            story.request.is_none() && story.steps.iter().all(|step| now < step.time);
        // A request that differs from the last with its ID is a new one, from a simple peer.
        ((story.is_repeated_by(mad) && !is_over) || is_its_start).then_some(index)
    }

    fn take_message(&mut self, item: &Item<'_>, seen: &Seen<'_>, cut_to: Option<usize>) {
        self.messages += 1;
        let mad = seen.mad;
        let (sender, recipient) =
            ((item.source, mad.local_comm_id()), (item.destination, mad.remote_comm_id()));
        let find = |key: &(Address, CommId)| {
            self.by_id.get(key).copied().filter(|_| key.1 != CommId::UNKNOWN)
        };
        let (ours, theirs) = (find(&sender), find(&recipient));
        let is_named = |index: &usize| self.all[*index].is_named_by(mad);
        let known = match mad.kind() {
            Kind::Req | Kind::SidrReq => ours.and(self.story_of_request(item, mad)),
            // One side may have given its comm ID to a newer connection.
            Kind::Dreq | Kind::Drep => {
                theirs.filter(is_named).or(ours.filter(is_named)).or(theirs).or(ours)
            }
            _ => theirs.or(ours),
        };
        if self.is_full() || (known.is_none() && self.all.len() >= MAX_STORIES) {
            self.skipped += 1;
            return;
        }
        let index = known.unwrap_or_else(|| {
            let mut story = Story::new(self.all.len() + 1, item, mad);
            let is_open =
                |&old: &usize| self.all[old].confirmed_at().is_some() && !self.all[old].has_ended();
            story.reuses_id_of = ours.filter(is_open).map(|old| old + 1);
            let newest = self.by_way.entry(story.ends).or_default();
            (newest.0, story.has_met_peer) = (self.all.len(), newest.1);
            self.all.push(story);
            self.all.len() - 1
        });
        self.change(index, |story| story.add(item, seen, cut_to));
        if matches!(mad.kind(), Kind::Rep | Kind::Rej | Kind::Drep) {
            self.by_way.entry([item.destination, item.source]).or_insert((index, true)).1 = true;
        }

        // The sender's ID in the REJ of a REQ may be anything.
        if mad.kind() != Kind::Rej
            && (ours.is_none() || !matches!(mad.kind(), Kind::Dreq | Kind::Drep))
        {
            self.by_id.insert(sender, index);
        }
        if known.is_none() {
            self.by_id.insert(recipient, index);
        }
        match mad.message() {
            Message::Req(req) if cut_to.is_none_or(|len| len >= REQ_QPN_END) => {
                self.note_offer(index, Side::Active, req.local_ca_guid(), req.local_qpn())
            }
            Message::Rep(rep) => {
                self.note_offer(index, Side::Passive, rep.local_ca_guid(), offered_qpn(rep));
                for from in Side::BOTH {
                    let ends = from.first(self.all[index].ends);
                    let agreed = self.all[index].agreed(from);
                    self.by_psn.extend(agreed.map(|agreed| ((ends, agreed.psn), (index, from))));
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

    /// Notes a QP of `owner`.
    fn note_offer(&mut self, index: usize, owner: Side, guid: Guid, qpn: Qpn) {
        let address = self.all[index].ends[owner];
        self.by_data.insert((address, qpn), (index, !owner));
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
