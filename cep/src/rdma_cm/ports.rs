//! Port numbers, and what follows from them.

use rdma_mad::{QpType, Req, ServiceId};

/// The port space in which librdmacm connects QPs of this type.
pub(crate) fn port_space(qp_type: QpType) -> fn(u16) -> ServiceId {
    if qp_type == QpType::Rc { ServiceId::tcp } else { ServiceId::ib }
}

/// For a REQ in the port space of UC or XRC, the same port in TCP's, whose listener takes it if no
/// other does. So a port number means the same for every type of QP.
pub(crate) fn tcp_twin(req: &Req) -> Option<ServiceId> {
    let port = req.service_id().port()?;
    (req.service_id() == port_space(req.qp_type()?)(port)).then(|| ServiceId::tcp(port))
}

/// Goes round Linux's default range of local ports.
#[cfg(feature = "std")]
pub(crate) struct EphemeralPorts {
    offset: u16,
}

#[cfg(feature = "std")]
impl EphemeralPorts {
    const FIRST: u16 = 32768;
    pub(crate) const COUNT: u16 = 61000 - Self::FIRST;

    /// It starts anywhere, so that a restarted process does not repeat its flow labels.
    pub(crate) fn new(random: u16) -> Self {
        Self { offset: random % Self::COUNT }
    }

    pub(crate) fn next(&mut self) -> u16 {
        self.offset = (self.offset + 1) % Self::COUNT;
        Self::FIRST + self.offset
    }
}
