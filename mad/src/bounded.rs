//! Integers narrower than their Rust type.

use core::fmt;
use core::time::Duration;

/// A number was too large for its field.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{what} {value} is out of range: use 0 to {max}")]
pub struct RangeError {
    what: &'static str,
    value: u32,
    max: u32,
}

macro_rules! bounded {
    ($($(#[$doc:meta])* $name:ident($int:ty, $bits:literal, $what:literal, $format:literal);)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name($int);

        impl $name {
            /// The largest value.
            pub const MAX: Self = Self((1 << $bits) - 1);

            /// Checks that `value` fits.
            #[inline]
            pub const fn new(value: $int) -> Result<Self, RangeError> {
                if value <= Self::MAX.0 {
                    Ok(Self(value))
                } else {
                    Err(RangeError { what: $what, value: value as u32, max: Self::MAX.0 as u32 })
                }
            }

            /// Keeps the low bits of `value`, as many as fit.
            #[inline]
            pub const fn masked(value: $int) -> Self {
                Self(value & Self::MAX.0)
            }

            /// The number.
            #[inline]
            pub const fn get(self) -> $int {
                self.0
            }

            #[allow(dead_code, reason = "called only where the type is a bit field")]
            pub(crate) const fn from_bits(bits: $int) -> Self {
                Self::masked(bits)
            }

            #[allow(dead_code, reason = "called only where the type is a bit field")]
            pub(crate) const fn into_bits(self) -> $int {
                self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.get())
            }
        }
    )*};
}

bounded! {
    /// A queue pair number, 24 bits.
    Qpn(u32, 24, "QPN", "{:#x}");
    /// A packet sequence number, 24 bits.
    Psn(u32, 24, "PSN", "{:#x}");
    /// The vendor that defines a set of ECE options, 24 bits.
    VendorId(u32, 24, "vendor ID", "{:#x}");
    /// A flow label, 20 bits.
    FlowLabel(u32, 20, "flow label", "{:#x}");
    /// A time of 4.096 µs × 2^n, 5 bits.
    TimeExponent(u8, 5, "time exponent", "{}");
    /// How often a QP repeats a packet, 3 bits. As an RNR retry count, 7 means for ever.
    RetryCount(u8, 3, "retry count", "{}");
    /// How often a CM message is repeated, 4 bits.
    CmRetries(u8, 4, "CM retry count", "{}");
    /// A service level, 4 bits.
    ServiceLevel(u8, 4, "service level", "{}");
    /// The code of a static rate, 6 bits. 0 is the port's own rate.
    PacketRate(u8, 6, "packet rate", "{}");
    /// The code of the wait after an RNR NAK, 5 bits. 0 is the longest, 655 ms, and 1 the shortest.
    RnrTimer(u8, 5, "RNR timer", "{}");
}

impl Qpn {
    /// The rule behind [`is_connectable`](Self::is_connectable), for an error message.
    pub const CONNECTABLE: &str =
        "the QPNs 0 and 1 are for management, and 0xffffff for multicast: use 2 to 0xfffffe";

    /// Whether a connection's QP can have this number.
    #[inline]
    pub const fn is_connectable(self) -> bool {
        self.0 > 1 && self.0 < Self::MAX.0
    }

    /// The next number that a connection's QP can have. The first follows the last.
    #[inline]
    #[must_use]
    pub const fn next_connectable(self) -> Self {
        if Self(self.0 + 1).is_connectable() { Self(self.0 + 1) } else { Self(2) }
    }
}

impl FlowLabel {
    /// The label that Linux gives a connection between two rdma_cm ports, so that those between two
    /// hosts spread over equal-cost paths.
    #[inline]
    pub fn of_ports(source: u16, destination: u16) -> Self {
        Self::masked(31 * u32::from(source) + u32::from(destination))
    }

    /// The label that Linux gives a QP whose path has none. Both ends find the same one.
    pub fn of_qps(local: Qpn, remote: Qpn) -> Self {
        let product = u64::from(local.get()) * u64::from(remote.get());
        let folded = product ^ product >> 20;
        Self::masked((folded ^ folded >> 40) as u32)
    }

    /// The UDP source port of a RoCEv2 packet that has this label.
    pub fn udp_port(self) -> u16 {
        0xc000 | (self.get() & 0x3fff ^ self.get() >> 14) as u16
    }
}

impl ServiceLevel {
    /// The priority that Linux gives a packet, by the "low delay" and "throughput" bits of its
    /// traffic class. A VLAN's egress map turns that into the tag's priority.
    pub fn of_traffic_class(traffic_class: u8) -> Self {
        Self::masked([0, 2, 6, 4][usize::from(traffic_class >> 3 & 3)])
    }
}

impl TimeExponent {
    /// The time that this exponent stands for.
    #[inline]
    pub const fn duration(self) -> Duration {
        Duration::from_nanos(4096 << self.0)
    }

    /// The exponent of twice the time, up to [`MAX`](Self::MAX).
    #[inline]
    pub fn doubled(self) -> Self {
        Self(self.0 + 1).min(Self::MAX)
    }

    /// The exponent of the two times' sum, rounded as Linux does, so that both ends agree on it.
    #[inline]
    pub fn plus(self, other: Self) -> Self {
        let larger = self.max(other);
        if self.0.abs_diff(other.0) <= 1 { larger.doubled() } else { larger }
    }
}
