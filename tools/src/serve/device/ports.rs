//! Which IDs have each port.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use rdma_cep::Cid;

use crate::serve::abi::{IdKey, Space};

/// Linux's default range of local ports.
const EPHEMERAL: Range<u16> = 32768..61000;

pub(super) type Port = (Space, u16);

pub(super) struct Ports {
    holders: BTreeSet<(Port, IdKey)>,
    /// The manager's listeners, for REQs and for SIDR_REQs, of each port that some ID listens on.
    pub(super) listeners: HashMap<Port, [Cid; 2]>,
    last: u16,
}

impl Ports {
    pub(super) fn new(random: u16) -> Self {
        let last = EPHEMERAL.start + random % EPHEMERAL.len() as u16;
        Self { holders: BTreeSet::new(), listeners: HashMap::new(), last }
    }

    pub(super) fn holders(&self, port: Port) -> impl Iterator<Item = IdKey> {
        self.holders.range((port, 0)..=(port, IdKey::MAX)).map(|&(_, key)| key)
    }

    pub(super) fn add(&mut self, port: Port, key: IdKey) {
        self.holders.insert((port, key));
    }

    pub(super) fn remove(&mut self, port: Port, key: IdKey) {
        self.holders.remove(&(port, key));
    }

    /// The next ephemeral port that no ID has.
    pub(super) fn next_free(&mut self, space: Space) -> Option<u16> {
        let mut round = (self.last + 1..EPHEMERAL.end).chain(EPHEMERAL.start..=self.last);
        self.last = round.find(|&port| self.holders((space, port)).next().is_none())?;
        Some(self.last)
    }
}
