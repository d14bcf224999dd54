//! What the device tells its owner. The owner logs some of it, and `--strict` watches all of it.

use std::rc::Rc;

use rdma_cep::Qpn;
use rdma_qp::{Operation, Status};

use crate::abi::protocol::{ChannelKey, Queue};
use crate::memory::Memory;

/// Some bytes of a process.
#[derive(Clone)]
pub struct Bytes {
    /// The process.
    pub memory: Rc<dyn Memory>,
    /// Where they begin in it.
    pub address: u64,
    /// How many there are.
    pub len: u64,
}

impl Bytes {
    /// Whether the two have a byte in common.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.memory.number() == other.memory.number()
            && self.address < other.address.saturating_add(other.len)
            && other.address < self.address.saturating_add(self.len)
    }
}

/// A CQ, by its context and its handle.
pub type CqKey = (ChannelKey, u32);

/// A request that a QP has taken from its ring.
pub struct Posted {
    /// The program's name for it.
    pub id: u64,
    /// What it does.
    pub operation: Operation,
    /// How many bytes it moves.
    pub len: u64,
    /// Its local memory, with the key of each part. Inline data and bad SGEs are left out.
    pub buffers: Vec<(u32, Bytes)>,
    /// Whether it has `IBV_SEND_FENCE`.
    pub is_fenced: bool,
    /// Whether it is to have a completion.
    pub is_signaled: bool,
}

/// Something that has happened in the device. Those after the first group come only under `--strict`.
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Happening {
    /// Work of a QP has failed, or a peer's packet was refused.
    Failed { qpn: Qpn, status: Status, cause: String },
    /// Work of a QP has named a region whose memory the process `pid` had unmapped.
    RegionGone { qpn: Qpn, pid: i32, key: u32, start: u64, len: u64 },
    /// A completion did not fit a CQ of `capacity` entries.
    CqOverrun { qpn: Qpn, pid: i32, cq: CqKey, capacity: u32 },
    /// The provider has refused a post, since the queue holds its `capacity`.
    QueueFull { queue: Queue, qpn: Option<Qpn>, capacity: u32 },
    /// The system does not let the process of this QP copy to its peer.
    DirectPathForbidden { qpn: Qpn, errno: i32 },

    /// A QP has been made.
    QpCreated(Qpn),
    /// A QP has gone to the error state.
    QpFailed(Qpn),
    /// A QP has been reset or destroyed, and its work is forgotten.
    QpCleared { qpn: Qpn, is_destroyed: bool },
    /// A QP has taken a request.
    Posted(Qpn, Posted),
    /// The QP's oldest request that was under way has ended.
    Completed(Qpn, Status),
    /// The program has polled the completion that ends the QP's oldest `count` requests.
    Reaped { qpn: Qpn, count: u32 },
    /// The QP's peer has said that it has no receive.
    PeerNotReady { qpn: Qpn, peer: Qpn },
    /// The device has written these bytes.
    Wrote(Bytes),
    /// The program frees these bytes.
    Freed(Bytes),
    /// The region with this key has been deregistered.
    Deregistered(u32),
    /// A message has found that its receive names this key, which no region has.
    ReceiveLacksRegion { qpn: Qpn, key: u32 },
    /// A CQ has been made.
    CqCreated(CqKey),
    /// A CQ has been destroyed.
    CqDestroyed(CqKey),
    /// A CQ has been armed while it held a completion, after the program's poll number `polls`.
    ArmedLate { cq: CqKey, polls: u64 },
    /// A destroy waits until `count` events of the object at `name` are acknowledged.
    AwaitsEvents { object: &'static str, name: u64, count: u32 },
}
