//! Opening a transport by its name.

use std::io;
use std::net::IpAddr;
use std::str::FromStr;

use rdma_mad::PKey;

use crate::{Transport, UdpOptions, Umad};

/// A kind of transport. It parses from `udp` and `umad`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Via {
    /// [`Udp`](crate::Udp).
    Udp,
    /// [`Umad`].
    Umad,
}

fn invalid(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why)
}

impl FromStr for Via {
    type Err = io::Error;

    fn from_str(name: &str) -> io::Result<Self> {
        match name {
            "udp" => Ok(Self::Udp),
            "umad" => Ok(Self::Umad),
            _ => Err(invalid(format!("there is no transport {name:?}: use udp or umad"))),
        }
    }
}

impl Via {
    /// Opens a transport on the local address `ip`, which may be a wildcard. Only UDP uses `udp`,
    /// and only umad can connect in the partition `pkey`.
    pub fn open(
        self,
        ip: IpAddr,
        udp: &UdpOptions,
        pkey: Option<PKey>,
    ) -> io::Result<Box<dyn Transport>> {
        Ok(match (self, pkey) {
            (Self::Udp, None) => Box::new(udp.bind(ip)?),
            (Self::Udp, Some(_)) => return Err(invalid("only umad takes a pkey".into())),
            (Self::Umad, None) => Box::new(Umad::open(ip)?),
            (Self::Umad, Some(pkey)) => Box::new(Umad::open(ip)?.in_partition(pkey)?),
        })
    }
}
