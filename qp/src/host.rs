//! What a QP needs of its owner.

use alloc::vec::Vec;

use core::time::Duration;

use crate::{Bind, Completion, Denied, Outgoing, Receive, Span, Status, Usage};

/// Something that has happened to a QP, and that no completion shows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Notice {
    /// The first packet has come to a connected QP that is only ready to receive.
    Established,
    /// The QP has failed on a peer's request that took no receive.
    Refused(Status),
    /// A peer's message or READ of this many bytes has been carried out.
    Served(u32),
    /// The peer has said that it has no receive.
    PeerNotReady,
    /// Packets are sent again, after a timeout or a gap.
    Retry,
}

/// What a requester waits for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// The acknowledgement of its packets.
    Ack,
    /// The peer's program, which has yet to post a receive.
    Receive,
}

/// A QP's memory, its receive queue, its completion queues and its network.
pub trait Host {
    /// Whether all of `span` may be used so. Nothing is touched.
    fn check(&mut self, span: Span, usage: Usage) -> Result<(), Denied>;

    /// Checks `span`, and gives all of its bytes.
    fn read(&mut self, span: Span, usage: Usage) -> Result<Vec<u8>, Denied>;

    /// Checks `span`, and stores `bytes`, which has its length.
    fn write(&mut self, span: Span, usage: Usage, bytes: &[u8]) -> Result<(), Denied>;

    /// Makes a key unusable.
    fn invalidate(&mut self, _key: u32) -> Result<(), Denied> {
        Err(Denied("this host has no key that can be invalidated".into()))
    }

    /// Binds a memory window.
    fn bind(&mut self, _bind: &Bind) -> Result<(), Denied> {
        Err(Denied("this host has no memory windows".into()))
    }

    /// Takes the oldest receive that was posted.
    fn next_receive(&mut self) -> Option<Receive>;

    /// The same, once the QP has failed. A queue that is shared with other QPs gives none.
    fn next_receive_to_flush(&mut self) -> Option<Receive> {
        self.next_receive()
    }

    /// Whether one more receive can be completed. A message is refused if not, since its sender
    /// would otherwise see success for what nobody gets.
    fn has_room_for_receive(&mut self) -> bool {
        true
    }

    /// Each request and each receive is completed exactly once, in its order, unless the QP is reset.
    fn complete(&mut self, completion: Completion);

    /// Sends a packet, or loses it.
    fn transmit(&mut self, packet: &Outgoing<'_>);

    /// Whether the requester may send more now. After a `false`, the owner runs the QP again once it may.
    fn may_send(&mut self) -> bool {
        true
    }

    /// How long a wait is to be, where the QP's attributes ask for `time`.
    fn patience(&mut self, _wait: Wait, time: Duration) -> Duration {
        time
    }

    /// Tells of something that no completion shows.
    fn notice(&mut self, _notice: Notice) {}

    /// Says why work fails, or why a peer's packet is refused.
    fn explain(&mut self, _status: Status, _cause: &str) {}
}
