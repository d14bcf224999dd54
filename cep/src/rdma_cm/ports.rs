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

/// Goes round Linux's default range of local ports, 32768 to 60999.
#[derive(Debug, Clone)]
pub struct EphemeralPorts {
    offset: u16,
}

impl EphemeralPorts {
    const FIRST: u16 = 32768;
    const COUNT: u16 = 61000 - Self::FIRST;

    /// `random` picks the first port, so that a restarted process does not repeat its flow labels.
    pub fn new(random: u16) -> Self {
        Self { offset: random % Self::COUNT }
    }

    /// The next port, whether or not it is in use.
    pub(crate) fn advance(&mut self) -> u16 {
        self.offset = (self.offset + 1) % Self::COUNT;
        Self::FIRST + self.offset
    }

    /// The next port that `is_free`, unless none of the range is.
    pub fn find(&mut self, mut is_free: impl FnMut(u16) -> bool) -> Option<u16> {
        (0..Self::COUNT).map(|_| self.advance()).find(|&port| is_free(port))
    }
}
