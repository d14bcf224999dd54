//! What the network says of a packet that it could not deliver.

/// Why a packet did not reach its peer. It is only a hint: the cause may pass, and anybody can
/// forge ICMP.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum Unreachable {
    /// ICMP port unreachable.
    #[error(
        "ICMP port unreachable: the host is up, but no CM has its UDP port, so start one there"
    )]
    Port,
    /// ICMP host unreachable, which our own host also reports when ARP gets no answer.
    #[error("ICMP host unreachable: check the address, and that the host and its link are up")]
    Host,
    /// ICMP network unreachable, or time exceeded.
    #[error("ICMP network unreachable: check the routers on the way")]
    Network,
    /// ICMP administratively prohibited.
    #[error("ICMP prohibited: a firewall refuses the packets, so open the UDP port")]
    Prohibited,
    /// Our own host could not send it.
    #[error("this host has no route: its link is down or its address is gone, so see `ip address`")]
    NoRoute,
    /// The RDMA device could not send it, as when it finds no MAC address for the peer.
    #[error("the RDMA port cannot reach it: check the address, and that both links are up")]
    NoNeighbour,
    /// The RDMA device found the address invalid.
    #[error("the RDMA port refuses the address: check the GIDs, the LID and the P_Key")]
    BadAddress,
}
