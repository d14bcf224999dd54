//! The addresses that we speak for.

use std::net::IpAddr;
use std::str::FromStr;
use std::{fmt, io};

use rdma_mad::Guid;

fn invalid(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why)
}

/// An Ethernet address. It is written with colons, and read with colons or dashes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// Whether it names one station, and not a group or nobody.
    pub fn is_unicast(self) -> bool {
        self.0[0] & 1 == 0 && self.0 != [0; 6]
    }

    /// The GUID that a RoCE adapter makes of it.
    pub fn guid(self) -> Guid {
        let [a, b, c, d, e, f] = self.0;
        Guid::new(u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]))
    }
}

impl FromStr for Mac {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let byte = |digits| u8::from_str_radix(digits, 16).ok();
        let bytes: Option<Vec<_>> = text.split([':', '-']).map(byte).collect();
        let mac = bytes.and_then(|bytes| bytes.try_into().ok()).map(Self);
        mac.ok_or_else(|| invalid("write a MAC as six bytes in hex, as in 02:00:00:00:00:01"))
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

/// A card's place on its network.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Card {
    pub(super) ip: IpAddr,
    pub(super) mac: Mac,
    pub(super) vlan: Option<u16>,
    pub(super) gateway: Option<IpAddr>,
}

fn is_one_host(ip: IpAddr) -> bool {
    !ip.is_unspecified() && !ip.is_multicast()
}

impl Card {
    /// With a `vlan`, every frame is tagged. With a `gateway`, that gets the packets for each peer
    /// that has not been heard from. Without one, every peer is sought on the link.
    pub fn new(
        ip: IpAddr,
        mac: Mac,
        vlan: Option<u16>,
        gateway: Option<IpAddr>,
    ) -> io::Result<Self> {
        let (ip, gateway) = (ip.to_canonical(), gateway.map(|ip| ip.to_canonical()));
        if !is_one_host(ip) {
            Err(invalid("a card has one IP address: give that, and no wildcard or group"))
        } else if !mac.is_unicast() {
            Err(invalid(
                "a card's MAC is not zero, and its first byte is even, as in 02:00:00:00:00:01",
            ))
        } else if vlan.is_some_and(|id| !(1..=4094).contains(&id)) {
            Err(invalid("a VLAN ID is from 1 to 4094"))
        } else if gateway
            .is_some_and(|it| !is_one_host(it) || it == ip || it.is_ipv4() != ip.is_ipv4())
        {
            Err(invalid("the gateway must be another host, of the card's IP version"))
        } else {
            Ok(Self { ip, mac, vlan, gateway })
        }
    }
}
