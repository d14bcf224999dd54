//! The part of an endpoint's UDP port that a data path uses.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::vec::Vec;

use rdma_cep::mad::Route;
use rdma_cep::transport::{DataSender, Udp};

/// The packets that wait for `rcep_poll_data`.
#[derive(Default)]
pub(crate) struct Inbox {
    /// Until the port is shared this is 0, so every packet is dropped.
    pub(crate) limit: usize,
    pub(crate) packets: VecDeque<(Route, Vec<u8>)>,
}

pub(crate) struct SharedPort {
    pub(crate) sender: DataSender,
    inbox: Arc<Mutex<Inbox>>,
}

fn lock(inbox: &Mutex<Inbox>) -> MutexGuard<'_, Inbox> {
    inbox.lock().unwrap_or_else(PoisonError::into_inner)
}

impl SharedPort {
    pub(crate) fn of(udp: &mut Udp) -> Self {
        let inbox = Arc::<Mutex<Inbox>>::default();
        let filled = Arc::clone(&inbox);
        udp.on_data(move |route, packet| {
            let mut inbox = lock(&filled);
            if inbox.packets.len() < inbox.limit {
                // The ICRC has been checked, so the data path needs neither it nor the padding.
                let parts = [packet.bth().as_bytes(), packet.extension(), packet.data()];
                inbox.packets.push_back((*route, parts.concat()));
            }
        });
        Self { sender: udp.data_sender(), inbox }
    }

    pub(crate) fn inbox(&self) -> MutexGuard<'_, Inbox> {
        lock(&self.inbox)
    }
}
