//! What the tables hold of one CEP.

use crate::State;
use crate::connection::machine::{Machine, Role};

bitflags::bitflags! {
    /// The indexes that list a CEP, and the counts that it is part of. It follows from the machine.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub(crate) struct Footprint: u16 {
        const EXISTS = 1 << 0;
        const BY_LOCAL_ID = 1 << 1;
        const BY_REMOTE_ID = 1 << 2;
        const BY_REMOTE_QP = 1 << 3;
        /// An incoming request that the application has yet to answer.
        const UNANSWERED = 1 << 4;
        /// An incoming request that is unanswered, or accepted and waiting for the RTU.
        const HALF_OPEN = 1 << 5;
        /// A connection whose DREQ has had no answer.
        const DISCONNECTING = 1 << 6;
        /// A CEP that is destroyed and over, and owes no message.
        const LINGERING = 1 << 7;
        const ESTABLISHED = 1 << 8;
    }
}

impl Footprint {
    /// The flags that say where the table of CEPs lists one.
    pub(crate) const LISTINGS: Self =
        Self::EXISTS.union(Self::BY_LOCAL_ID).union(Self::BY_REMOTE_ID).union(Self::BY_REMOTE_QP);
    /// The flags that are counted for each peer.
    pub(crate) const OF_PEER: Self =
        Self::EXISTS.union(Self::UNANSWERED).union(Self::HALF_OPEN).union(Self::LINGERING);

    #[inline]
    pub(crate) fn of(machine: Machine) -> Self {
        let own = match machine.state() {
            State::ReqReceived => Self::BY_REMOTE_QP | Self::UNANSWERED | Self::HALF_OPEN,
            State::SidrReqReceived => Self::UNANSWERED | Self::HALF_OPEN,
            State::RepSent => Self::BY_REMOTE_QP | Self::HALF_OPEN,
            State::RepReceived | State::DreqReceived => Self::BY_REMOTE_QP,
            State::Established => Self::BY_REMOTE_QP | Self::ESTABLISHED,
            State::DreqSent => Self::BY_REMOTE_QP | Self::DISCONNECTING,
            // The peer's QPN is free from here on, since Linux may use it again at once.
            State::Timewait | State::Closed => Self::LINGERING,
            _ => Self::empty(),
        };
        let own = if machine.is_destroyed() { own } else { own - Self::LINGERING };
        let ids = match machine.role() {
            Role::Active | Role::Resolver => Self::BY_LOCAL_ID,
            // The ID of a request outlasts it, so that a late repeat is not taken for a new one.
            Role::Passive | Role::Answerer => Self::BY_LOCAL_ID | Self::BY_REMOTE_ID,
        };
        Self::EXISTS | own | if machine.takes_messages() { ids } else { Self::empty() }
    }
}

/// How one step changed a CEP's footprint.
#[derive(Clone, Copy)]
pub(crate) struct Change {
    pub(crate) gained: Footprint,
    pub(crate) lost: Footprint,
}

impl Change {
    pub(crate) fn between(before: Footprint, after: Footprint) -> Self {
        Self { gained: after - before, lost: before - after }
    }

    pub(crate) fn touches(self, flags: Footprint) -> bool {
        (self.gained | self.lost).intersects(flags)
    }

    /// Brings up to date a count of the CEPs that have `flag`.
    #[inline]
    pub(crate) fn apply(self, flag: Footprint, count: &mut u32) {
        if self.touches(flag) {
            *count = if self.gained.contains(flag) { *count + 1 } else { *count - 1 };
        }
    }
}
