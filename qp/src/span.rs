//! Bytes of registered memory, and the rights to use them.

use alloc::string::String;
use core::fmt;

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

impl Usage {
    /// The right that this use takes.
    pub fn needs(self) -> Access {
        match self {
            Self::LocalRead => Access::empty(),
            Self::LocalWrite => Access::LOCAL_WRITE,
            Self::RemoteRead => Access::REMOTE_READ,
            Self::RemoteWrite => Access::REMOTE_WRITE,
            Self::RemoteAtomic => Access::REMOTE_ATOMIC,
        }
    }

    /// Whether the peer has asked for it.
    pub fn is_remote(self) -> bool {
        !matches!(self, Self::LocalRead | Self::LocalWrite)
    }
}

bitflags::bitflags! {
    /// `enum ibv_access_flags`.
    #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Receives, and the responses to READs and atomics, may land here.
        const LOCAL_WRITE = 1;
        /// A peer may WRITE.
        const REMOTE_WRITE = 2;
        /// A peer may READ.
        const REMOTE_READ = 4;
        /// A peer may use atomics.
        const REMOTE_ATOMIC = 8;
        /// Windows may be bound to the region.
        const MW_BIND = 16;
        /// Addresses count from the first byte.
        const ZERO_BASED = 32;
    }
}

impl Access {
    /// What a region must allow beside these rights: a peer may change only what the program may.
    pub fn implies(self) -> Self {
        let changes = self.intersects(Self::REMOTE_WRITE | Self::REMOTE_ATOMIC);
        if changes { Self::LOCAL_WRITE } else { Self::empty() }
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (name, _)) in self.iter_names().enumerate() {
            write!(f, "{}IBV_ACCESS_{name}", if index == 0 { "" } else { " | " })?;
        }
        Ok(())
    }
}

/// Why something is refused, in words.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Denied(pub String);
