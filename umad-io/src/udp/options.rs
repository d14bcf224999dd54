//! The settings of the UDP transport.

use rdma_mad::{Mtu, roce};

/// How to open a [`Udp`](crate::Udp) transport.
#[derive(Debug, Clone)]
#[must_use]
pub struct UdpOptions {
    pub(super) port: u16,
    pub(super) scope_id: u32,
    pub(super) requests: usize,
    pub(super) offload: bool,
    pub(super) verify_icrc: bool,
    pub(super) max_mtu: Option<Mtu>,
    pub(super) lasting_guid: bool,
}

impl Default for UdpOptions {
    fn default() -> Self {
        Self {
            port: roce::PORT,
            scope_id: 0,
            requests: 2048,
            offload: true,
            verify_icrc: true,
            max_mtu: None,
            lasting_guid: false,
        }
    }
}

impl UdpOptions {
    /// The defaults, which Linux peers need.
    pub fn new() -> Self {
        Self::default()
    }

    /// The port to bind and to send to, in place of 4791. 0 takes a free one.
    pub fn port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    /// The index of the interface that link-local IPv6 addresses are on.
    pub fn scope_id(self, scope_id: u32) -> Self {
        Self { scope_id, ..self }
    }

    /// How many requests, from all peers together, the socket's buffers should have room for. The
    /// default is 2,048. Without `CAP_NET_ADMIN`, `net.core.rmem_max` caps the size.
    pub fn buffer_for(self, requests: usize) -> Self {
        Self { requests, ..self }
    }

    /// Whether to use segmentation offload and GRO where the kernel has them. The default is yes.
    pub fn offload(self, offload: bool) -> Self {
        Self { offload, ..self }
    }

    /// Whether to drop packets with a wrong ICRC. The default is yes; RoCE has no other checksum.
    pub fn verify_icrc(self, verify_icrc: bool) -> Self {
        Self { verify_icrc, ..self }
    }

    /// Whether the GUID that peers see follows from the address and the port, as an adapter's is the same
    /// after a restart. A peer can then tell that an old connection to one of our QPs is stale. The
    /// default is no: a manager draws a new GUID, and so may offer any QPN at once.
    pub fn lasting_guid(self, lasting_guid: bool) -> Self {
        Self { lasting_guid, ..self }
    }

    /// The largest path MTU to offer or accept. The default is what this host's route to each peer
    /// carries, so set it if the data takes another way, as through an FPGA.
    pub fn max_mtu(self, mtu: Mtu) -> Self {
        Self { max_mtu: Some(mtu), ..self }
    }
}
