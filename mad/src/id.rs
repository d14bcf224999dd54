//! Identifiers and addresses, in wire order.

use core::fmt;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($wire:ty, $int:ty, $format:literal);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
        #[repr(transparent)]
        pub struct $name($wire);

        impl $name {
            /// Wraps a number.
            #[inline]
            pub const fn new(value: $int) -> Self {
                Self(<$wire>::new(value))
            }

            /// The number.
            #[inline]
            pub const fn get(self) -> $int {
                self.0.get()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.get())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({self})", stringify!($name))
            }
        }
    )*};
}

ids! {
    /// The name that one side gives a connection on the wire.
    CommId(U32, u32, "{:#x}");
    /// The identity of a channel adapter.
    Guid(U64, u64, "{:#018x}");
    /// What a listener listens on.
    ServiceId(U64, u64, "{:#018x}");
    /// An address within an InfiniBand subnet.
    Lid(U16, u16, "{}");
    /// A partition key.
    PKey(U16, u16, "{:#x}");
    /// The key that admits datagrams to a QP.
    QKey(U32, u32, "{:#x}");
}

impl CommId {
    /// Stands for an ID that the sender has not learned.
    pub const UNKNOWN: Self = Self::new(0);
}

impl Lid {
    /// No LID, as on RoCE.
    pub const NONE: Self = Self::new(0);
    /// Stands in a path whose LIDs the receiver must take from the packet.
    pub const PERMISSIVE: Self = Self::new(0xffff);
}

impl PKey {
    /// Full membership of the default partition.
    pub const DEFAULT: Self = Self::new(0xffff);

    /// Whether both keys name one partition, whatever their membership bits.
    #[inline]
    pub const fn same_partition(self, other: Self) -> bool {
        (self.get() ^ other.get()) & 0x7fff == 0
    }
}

impl QKey {
    /// The key of QP 1, which carries CM messages.
    pub const MANAGEMENT: Self = Self::new(0x8001_0000);
    /// The key that rdma_cm gives datagram QPs.
    pub const RDMA_CM: Self = Self::new(0x0123_4567);
}

impl ServiceId {
    const TCP: u64 = 0x0106;
    const UDP: u64 = 0x0111;
    const IB: u64 = 0x013f;

    /// The service of an rdma_cm port in the TCP port space, which holds connections.
    #[inline]
    pub const fn tcp(port: u16) -> Self {
        Self::new(Self::TCP << 16 | port as u64)
    }

    /// The service of an rdma_cm port in the UDP port space, which holds SIDR look-ups.
    #[inline]
    pub const fn udp(port: u16) -> Self {
        Self::new(Self::UDP << 16 | port as u64)
    }

    /// The service of an rdma_cm port in the IB port space, where librdmacm puts UC and XRC.
    #[inline]
    pub const fn ib(port: u16) -> Self {
        Self::new(Self::IB << 16 | port as u64)
    }

    /// The port, if this is a service of the IP CM, whose requests begin with an
    /// [`IpCmHeader`](crate::IpCmHeader).
    #[inline]
    pub const fn port(self) -> Option<u16> {
        if self.get() >> 24 == 1 { Some(self.get() as u16) } else { None }
    }
}

/// A global address. On RoCEv2 it is an IP address, with IPv4 written `::ffff:a.b.c.d`.
#[derive(
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    FromBytes,
    IntoBytes,
    KnownLayout,
    Immutable,
    Unaligned,
)]
#[repr(transparent)]
pub struct Gid([u8; 16]);

impl Gid {
    /// All zeros: no GID.
    pub const NONE: Self = Self([0; 16]);

    /// Wraps 16 bytes in wire order.
    #[inline]
    pub const fn new(octets: [u8; 16]) -> Self {
        Self(octets)
    }

    /// The 16 bytes in wire order.
    #[inline]
    pub const fn octets(self) -> [u8; 16] {
        self.0
    }

    /// The IP address that this GID is on RoCEv2.
    #[inline]
    pub fn ip(self) -> IpAddr {
        // `to_canonical` does the same, but tests the bytes one at a time.
        match u128::from_be_bytes(self.0) {
            mapped if mapped >> 32 == 0xffff => Ipv4Addr::from_bits(mapped as u32).into(),
            _ => self.0.into(),
        }
    }
}

impl From<IpAddr> for Gid {
    #[inline]
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => Self(ip.to_ipv6_mapped().octets()),
            IpAddr::V6(ip) => Self(ip.octets()),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}
