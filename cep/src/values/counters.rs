//! What a manager has sent, received and refused.

use core::fmt::{self, Write};
use core::ops::Index;

use rdma_mad::{Kind, RejectReason};

use crate::{EventKind, Outcome};

const KINDS: usize = Kind::ALL.len();

macro_rules! counters {
    (
        tables { $($(#[$table_doc:meta])* $table:ident $table_name:literal,)* }
        scalars { $($(#[$doc:meta])* $scalar:ident $name:literal,)* }
    ) => {
        /// One of the [`Counters`]. It displays as its name, such as `tx.req` or `malformed`.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Counter {
            $($(#[$table_doc])* $table(Kind),)*
            $($(#[$doc])* $scalar,)*
        }

        enum Table { $($table,)* Count }
        enum Scalar { $($scalar,)* Count }

        impl Counter {
            #[inline]
            const fn index(self) -> usize {
                match self {
                    $(Self::$table(kind) => {
                        Table::$table as usize * KINDS + kind as usize - Kind::Req as usize
                    })*
                    $(Self::$scalar => Table::Count as usize * KINDS + Scalar::$scalar as usize,)*
                }
            }

            fn all() -> impl Iterator<Item = Self> {
                let tables = [$(Self::$table as fn(Kind) -> Self,)*].into_iter();
                tables
                    .flat_map(|table| Kind::ALL.iter().copied().map(table))
                    .chain([$(Self::$scalar,)*])
            }
        }

        impl fmt::Display for Counter {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let (table, kind) = match self {
                    $(Self::$table(kind) => ($table_name, kind),)*
                    $(Self::$scalar => return f.write_str($name),)*
                };
                write!(f, "{table}.")?;
                kind.name().chars().try_for_each(|c| f.write_char(c.to_ascii_lowercase()))
            }
        }
    };
}

counters! {
    tables {
        /// Messages sent, repeats included.
        Tx "tx",
        /// Messages received, duplicates included.
        Rx "rx",
        /// Messages sent again.
        Retry "retry",
        /// Messages received again, and DREQs for unknown connections.
        Dup "dup",
        /// Messages whose answer never came.
        Timeout "timeout",
    }
    scalars {
        /// REJs sent with reason 28.
        RejTxConsumer "rej_tx.consumer",
        /// REJs sent with another reason.
        RejTxOther "rej_tx.other",
        /// REJs received with reason 28.
        RejRxConsumer "rej_rx.consumer",
        /// REJs received with another reason.
        RejRxOther "rej_rx.other",
        /// REQs and DREQs that were repeated ahead of the protocol's interval. `Retry` counts them too.
        EarlyRepeats "early_repeats",
        /// Listens started.
        Listens "listens",
        /// Connections that we opened and that came up.
        EstablishedActive "established.active",
        /// Connections that we accepted and that came up.
        EstablishedPassive "established.passive",
        /// Look-ups that found their service, on either side.
        Resolved "resolved",
        /// Requests refused locally for lack of room, and messages the system would not send.
        Errors "errors",
        /// Messages that matched no CEP, or that its state ignores.
        Unexpected "unexpected",
        /// Messages and requests dropped because `max_queued_datagrams` was reached.
        SendQueueFull "send_queue_full",
        /// Requests that waited for the `window`.
        SendQueueWaits "send_queue_waits",
        /// TCP connects of the socket CM that were refused.
        TcpRefused "tcp_refused",
        /// TCP connections of the socket CM that were reset.
        TcpReset "tcp_reset",
        /// Packets that were not a valid CM message.
        Malformed "malformed",
        /// Packets with a wrong ICRC.
        BadIcrc "bad_icrc",
        /// Socket CM messages of a version other than 9.
        BadVersion "bad_version",
        /// Socket CM messages that claimed over 68 bytes of private data.
        BadLength "bad_length",
        /// Messages for a connection from an address that is not its peer.
        Foreign "foreign",
        /// REQs and REPs that offered a QP which another connection still held.
        Stale "stale",
        /// Requests dropped because a listener's backlog was full.
        BacklogFull "limit.backlog",
        /// Requests dropped or refused at `max_connections`.
        ConnectionsFull "limit.connections",
        /// Requests dropped at `max_half_open`.
        HalfOpenFull "limit.half_open",
        /// Lingering CEPs that were forgotten early, at `max_timewait` or to make room.
        TimewaitFull "limit.timewait",
        /// Requests dropped or refused at `max_queued_events`.
        EventsFull "limit.events",
        /// Waits shortened to `max_peer_timeout`, or ended by `max_wait`.
        TimeoutCapped "limit.timeout",
        /// Calls of `handle_timeout` that left work for the next.
        TimersDeferred "limit.timers",
        /// Times that the socket CM could not accept for lack of file descriptors.
        DescriptorsFull "limit.descriptors",
        /// Packets received for the data path: those for a QP other than 0 and 1.
        DataPackets "data_packets",
        /// ICMP messages that said a packet was not delivered.
        IcmpUnreachable "icmp_unreachable",
        /// Probes that the keepalive sent, repeats included.
        KeepaliveProbes "keepalive.probes",
        /// Connections that the keepalive ended.
        KeepaliveEnded "keepalive.ended",
        /// Path queries sent to the subnet administrator, repeats included.
        PathQueries "path.queries",
        /// Waits for a path that ended without one.
        PathFailures "path.failures",
        /// MADs dropped and calls refused because the memory of `Manager::reserve` was used up.
        MemoryFull "limit.memory",
    }
}

impl Counter {
    pub(crate) fn rej_tx(reason: RejectReason) -> Self {
        if reason == RejectReason::CONSUMER { Self::RejTxConsumer } else { Self::RejTxOther }
    }

    pub(crate) fn rej_rx(reason: RejectReason) -> Self {
        if reason == RejectReason::CONSUMER { Self::RejRxConsumer } else { Self::RejRxOther }
    }
}

const LEN: usize = Table::Count as usize * KINDS + Scalar::Count as usize;

/// Totals that only grow. Index them with a [`Counter`].
#[derive(Clone, PartialEq, Eq)]
pub struct Counters([u64; LEN]);

impl Counters {
    /// Every counter and its value.
    pub fn iter(&self) -> impl Iterator<Item = (Counter, u64)> + '_ {
        Counter::all().map(|counter| (counter, self[counter]))
    }

    #[inline]
    pub(crate) fn count(&mut self, counter: Counter) {
        self.add(counter, 1);
    }

    /// Counts what an event tells of. `is_ours` is whether we began the connection.
    pub(crate) fn count_event(&mut self, kind: EventKind, is_ours: bool) {
        match kind {
            EventKind::Established if is_ours => self.count(Counter::EstablishedActive),
            EventKind::Established => self.count(Counter::EstablishedPassive),
            EventKind::Ended(Outcome::Resolved) => self.count(Counter::Resolved),
            _ => {}
        }
    }

    #[inline]
    pub(crate) fn add(&mut self, counter: Counter, amount: u64) {
        self.0[counter.index()] += amount;
    }
}

impl Default for Counters {
    fn default() -> Self {
        Self([0; LEN])
    }
}

/// The sum of each counter, as over several managers.
impl core::ops::Add<&Counters> for Counters {
    type Output = Self;

    fn add(mut self, other: &Self) -> Self {
        self.0.iter_mut().zip(other.0).for_each(|(sum, value)| *sum += value);
        self
    }
}

impl Index<Counter> for Counters {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter.index()]
    }
}

impl fmt::Debug for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter().filter(|(_, value)| *value != 0)).finish()
    }
}
