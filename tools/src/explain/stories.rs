//! Sorting a capture's packets into connections.

use std::collections::HashMap;

use rdma_cep::mad::{CommId, Guid, Kind, Message, Qpn, RejectReason};

use super::paths::PathQueries;
use super::story::Story;
use crate::capture::read::{Address, Content, Item, Seen};

/// With their steps, these take about 300 MB at most.
const MAX_STORIES: usize = 200_000;
const MAX_STEPS: usize = 2_000_000;
const MAX_BROKEN: usize = 20;

#[derive(Default)]
pub(crate) struct Stories {
    all: Vec<Story>,
    /// Each side's name for a connection.
    by_id: HashMap<(Address, CommId), usize>,
    /// The connection that last offered a QP, by where its data goes and by its adapter.
    by_data: HashMap<(Address, Qpn), usize>,
    by_qp: HashMap<(Guid, Qpn), usize>,
    steps: usize,
    pub(super) paths: PathQueries,
    pub(super) messages: u64,
    pub(super) skipped: u64,
    /// The first frames that no CM would take.
    pub(super) broken: Vec<(u64, String)>,
}

impl Stories {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Story> {
        self.all.iter()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty() && self.broken.is_empty()
    }

    pub(crate) fn take(&mut self, item: &Item<'_>) {
        match &item.content {
            Content::Message(seen) => self.take_message(item, seen),
            Content::Administration(seen) => self.paths.take(item.number, seen.mad),
            Content::Broken(why) if self.broken.len() < MAX_BROKEN => {
                self.broken.push((item.number, why.clone()))
            }
            Content::Broken(_) => self.skipped += 1,
            Content::Data(qpn) => {
                if let Some(&index) = self.by_data.get(&(item.destination, *qpn)) {
                    self.all[index].add_data(item);
                }
            }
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
        if self.steps >= MAX_STEPS || (known.is_none() && self.all.len() >= MAX_STORIES) {
            self.skipped += 1;
            return;
        }
        let index = known.unwrap_or_else(|| {
            self.all.push(Story::new(self.all.len() + 1, item, seen));
            self.all.len() - 1
        });
        self.steps += 1;
        self.all[index].add(item, seen);

        // The sender's ID in the REJ of a REQ may be anything.
        if mad.kind() != Kind::Rej {
            self.by_id.insert(sender, index);
        }
        if known.is_none() {
            self.by_id.insert(recipient, index);
        }
        match mad.message() {
            Message::Req(req) => {
                self.note_offer(index, item.source, req.local_ca_guid(), req.local_qpn())
            }
            Message::Rep(rep) => {
                self.note_offer(index, item.source, rep.local_ca_guid(), rep.local_qpn())
            }
            Message::Rej(rej) if rej.reason() == RejectReason::STALE_CONNECTION => {
                if let Some(old) = self.all[index].reuses_qp_of {
                    self.all[old - 1].superseded_by = Some(index + 1);
                }
            }
            _ => {}
        }
    }

    fn note_offer(&mut self, index: usize, address: Address, guid: Guid, qpn: Qpn) {
        self.by_data.insert((address, qpn), index);
        let earlier = self.by_qp.insert((guid, qpn), index).filter(|&earlier| earlier != index);
        if let Some(earlier) = earlier.filter(|&earlier| self.all[earlier].was_accepted()) {
            self.all[index].reuses_qp_of = Some(earlier + 1);
        }
    }
}
