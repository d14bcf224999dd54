//! What passes between a waiting case and the check's owner.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::task::Poll;
use std::time::Duration;

use rdma_cep::mad::roce::{self, Flow, Frame, FrameError, PacketBuf};
use rdma_cep::mad::{Datagram, MAD_LEN, Route};

/// The most MADs that are kept unread.
pub(super) const MAX_INBOX: usize = 1024;

/// A MAD that a case sends.
#[derive(Debug, Clone, Copy)]
pub struct Transmit {
    /// The MAD, and its route.
    pub datagram: Datagram,
    /// Whether it must have a wrong ICRC.
    pub is_damaged: bool,
}

impl Transmit {
    /// Its UDP payload in `flow`. One flipped bit makes the ICRC wrong whatever the IP identification.
    pub fn frame(&self, flow: &Flow) -> Frame {
        let mut bytes = *flow.frame(self.datagram.mad(), 0).as_bytes();
        bytes[roce::FRAME_LEN - 1] ^= u8::from(self.is_damaged);
        zerocopy::transmute!(bytes)
    }

    /// Its whole IP packet.
    pub fn packet(&self) -> Result<PacketBuf, FrameError> {
        Flow::of_adapter(self.datagram.route()).map(|flow| flow.wrap(&self.frame(&flow), 0))
    }
}

#[derive(Default)]
pub(super) struct Mailbox {
    pub(super) now: Duration,
    /// When the running case stops waiting.
    pub(super) deadline: Duration,
    pub(super) incoming: VecDeque<(Route, [u8; MAD_LEN])>,
    pub(super) outgoing: VecDeque<Transmit>,
    /// Why the latest packet that gave no MAD was dropped.
    pub(super) dropped: Option<String>,
}

impl Mailbox {
    pub(super) fn deliver(&mut self, route: &Route, mad: &[u8; MAD_LEN]) {
        self.incoming.extend((self.incoming.len() < MAX_INBOX).then_some((*route, *mad)));
    }
}

/// Waits for the next MAD, until `deadline`.
pub(super) async fn receive(
    mailbox: &RefCell<Mailbox>,
    deadline: Duration,
) -> Option<(Route, [u8; MAD_LEN])> {
    std::future::poll_fn(|_| {
        let mut mailbox = mailbox.borrow_mut();
        mailbox.deadline = deadline;
        match mailbox.incoming.pop_front() {
            None if mailbox.now < deadline => Poll::Pending,
            arrival => Poll::Ready(arrival),
        }
    })
    .await
}
