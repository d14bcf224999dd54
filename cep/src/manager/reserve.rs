//! The tables' memory: allocated once, for a caller that has only so much, or given back.

use super::Manager;

/// The most events of one connection that follow its first without a packet to cause them.
const LATER_EVENTS: usize = 3;

impl Manager {
    /// Allocates each table once and for all: for the config's `max_connections`,
    /// `max_queued_datagrams` and `max_queued_events`, for `listeners`, and for `messages` cached
    /// MADs. A connection holds two of those while it is up, and a third as it ends. MRAs are not kept.
    ///
    /// From then on, what would not fit is refused. A call fails with [`Busy`](crate::CallError::Busy),
    /// and a received MAD is dropped, as if it were lost. A call that succeeds never loses its message.
    /// Only further listeners, alternate paths, paths found by GID
    /// and a connection's sixth message still allocate, a little at a time.
    ///
    /// # Panics
    ///
    /// If the limits are too large to allocate, as a `Vec` does.
    pub fn reserve(&mut self, messages: usize, listeners: usize) {
        let config = &self.settings.config;
        let ceps = config.max_connections;
        self.ceps.reserve(ceps);
        self.peers.reserve(ceps);
        self.windows.reserve_all(ceps);
        self.timers.reserve_all(ceps);
        if config.keepalive.is_some() {
            self.watches.reserve(ceps);
        }
        self.listeners.reserve(listeners);
        self.messages.reserve(messages);
        self.outbox.reserve(config.max_queued_datagrams);
        self.events.reserve(config.max_queued_events + LATER_EVENTS * ceps + 1);
        self.is_reserved = true;
    }

    /// Gives back the memory that its tables do not need now, unless they are [`reserve`](Self::reserve)d.
    /// `Driver` and `Endpoint` call it some seconds after a storm.
    ///
    /// A CEP never moves, so each keeps about 400 bytes for every place before its own. New CEPs take
    /// the first places. It takes time in proportion to the most CEPs that there have been.
    pub fn shrink_to_fit(&mut self) {
        if self.is_reserved {
            return;
        }
        let (ceps, peers) = (self.ceps.shrink(), self.peers.shrink());
        self.messages.compact(self.ceps.histories_mut());
        self.windows.shrink_to(peers, ceps);
        self.timers.shrink_to(ceps);
        self.watches.shrink_to(peers, ceps);
        self.outbox.shrink();
        self.events.shrink();
    }

    /// Whether [`shrink_to_fit`](Self::shrink_to_fit) might be worth its time.
    #[cfg(feature = "std")]
    pub(crate) fn is_mostly_empty(&self) -> bool {
        /// These take a few megabytes.
        const FEW_CEPS: usize = 4096;
        !self.is_reserved && self.ceps.capacity() > FEW_CEPS.max(8 * self.ceps.len())
    }

    #[cfg(feature = "std")]
    pub(crate) fn is_outbox_half_full(&self) -> bool {
        2 * self.outbox.len() >= self.settings.config.max_queued_datagrams
    }

    /// Whether a manager with reserved tables must drop the next MAD.
    #[inline]
    pub(super) fn cannot_take_mads(&self) -> bool {
        self.is_reserved
            && (self.messages.is_full()
                || self.events.len() >= self.settings.config.max_queued_events)
    }
}
