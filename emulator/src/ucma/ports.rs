//! Which IDs have each port.

use std::collections::BTreeSet;

use rdma_cep::rdma_cm::EphemeralPorts;

use super::abi::{IdKey, Space};

pub(super) type Port = (Space, u16);

#[derive(Debug)]
pub(super) struct Ports {
    holders: BTreeSet<(Port, IdKey)>,
    ephemeral: EphemeralPorts,
}

fn range(port: Port) -> std::ops::RangeInclusive<(Port, IdKey)> {
    (port, 0)..=(port, IdKey::MAX)
}

impl Ports {
    pub(super) fn new(random: u16) -> Self {
        Self { holders: BTreeSet::new(), ephemeral: EphemeralPorts::new(random) }
    }

    pub(super) fn holders(&self, port: Port) -> impl Iterator<Item = IdKey> {
        self.holders.range(range(port)).map(|&(_, key)| key)
    }

    pub(super) fn add(&mut self, port: Port, key: IdKey) {
        self.holders.insert((port, key));
    }

    pub(super) fn remove(&mut self, port: Port, key: IdKey) {
        self.holders.remove(&(port, key));
    }

    /// The next ephemeral port whose holders all allow the newcomer beside them.
    pub(super) fn next_free(
        &mut self,
        space: Space,
        allows: impl Fn(IdKey) -> bool,
    ) -> Option<u16> {
        self.ephemeral
            .find(|port| self.holders.range(range((space, port))).all(|&(_, key)| allows(key)))
    }
}
