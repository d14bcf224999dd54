//! What a QP needs of its owner.

use alloc::string::String;
use alloc::vec::Vec;

use crate::{Bind, Completion, Outgoing, Receive, Status};

/// Some bytes of a memory region or window.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Span {
    /// Where they begin.
    pub address: u64,
    /// How many there are.
    pub len: u32,
    /// The local key, or for a peer's request the remote key.
    pub key: u32,
}

impl Span {
    /// The same without its first `len` bytes.
    pub(crate) fn after(self, len: u32) -> Self {
        Self { address: self.address.wrapping_add(len.into()), len: self.len - len, ..self }
    }
}

/// Why memory is touched, and so which permission that takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Usage {
    /// The source of our SEND or WRITE.
    LocalRead,
    /// The buffer of a receive, or of our READ or atomic.
    LocalWrite,
    /// The peer's READ.
    RemoteRead,
    /// The peer's WRITE.
    RemoteWrite,
    /// The peer's atomic, which both reads and writes.
    RemoteAtomic,
}

/// Why something is refused, in words.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Denied(pub String);

/// A QP's memory, its receive queue, its completion queues and its network.
pub trait Host {
    /// Whether all of `span` may be used so. Nothing is touched.
    fn check(&mut self, span: Span, usage: Usage) -> Result<(), Denied>;

    /// Whether any region has this key. Soft-RoCE gives a send that names none a status of its own.
    fn has_region(&self, _key: u32) -> bool {
        true
    }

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

    /// Each request and each receive is completed exactly once, in its order, unless the QP is reset.
    fn complete(&mut self, completion: Completion);

    /// Sends a packet, or loses it.
    fn transmit(&mut self, packet: &Outgoing<'_>);

    /// Says why work fails, or why a peer's packet is refused.
    fn explain(&mut self, _status: Status, _cause: &str) {}
}
