//! What the calls take. Each type starts from what is required, and the rest has defaults.

use core::net::IpAddr;
use core::time::Duration;

use rdma_mad::{
    Ece, Failover, Kind, Lid, Mtu, Path, Psn, QKey, QpType, Qpn, RejectReason, RetryCount,
    ServiceId, ServiceLevel, SidrStatus, TimeExponent,
};

use crate::{CallError, Target};

/// Declares a consuming setter for each field. A field may be an `Option` of its setter's type.
macro_rules! setters {
    ($($(#[$doc:meta])* $field:ident: $type:ty,)*) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $field(mut self, $field: $type) -> Self {
            self.$field = $field.into();
            self
        }
    )*};
}

/// A message has room for MTU codes that name no size, and a QP would take such a one for 0.
pub(crate) fn check_mtu(mtu: Mtu) -> Result<(), CallError> {
    let why = "that MTU does not exist: use 256, 512, 1024, 2048 or 4096 bytes, which are the codes 1 to 5";
    mtu.bytes().map(drop).ok_or(CallError::Invalid(why))
}

/// The parameters of a connect.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct ConnectParams<'a> {
    pub(crate) qpn: Qpn,
    pub(crate) psn: Option<Psn>,
    pub(crate) qp_type: QpType,
    pub(crate) pdata: &'a [u8],
    pub(crate) responder_resources: Option<u8>,
    pub(crate) initiator_depth: Option<u8>,
    pub(crate) retry_count: RetryCount,
    pub(crate) rnr_retry_count: RetryCount,
    pub(crate) flow_control: bool,
    pub(crate) srq: bool,
    pub(crate) mtu: Option<Mtu>,
    pub(crate) traffic_class: Option<u8>,
    pub(crate) service_level: Option<ServiceLevel>,
    pub(crate) packet_life: Option<TimeExponent>,
    pub(crate) ack_timeout: Option<TimeExponent>,
    pub(crate) alternate_path: Option<Path>,
    pub(crate) ece: Ece,
    pub(crate) timeout: Option<Duration>,
}

impl<'a> ConnectParams<'a> {
    /// Offers the QP `qpn`.
    #[inline]
    pub fn new(qpn: Qpn) -> Self {
        Self {
            qpn,
            psn: None,
            qp_type: QpType::Rc,
            pdata: &[],
            responder_resources: None,
            initiator_depth: None,
            retry_count: RetryCount::MAX,
            rnr_retry_count: RetryCount::MAX,
            flow_control: true,
            srq: false,
            mtu: None,
            traffic_class: None,
            service_level: None,
            packet_life: None,
            ack_timeout: None,
            alternate_path: None,
            ece: Ece::default(),
            timeout: None,
        }
    }

    /// Fails if these cannot go in a REQ to `target`.
    pub(crate) fn check(&self, target: &Target) -> Result<(), CallError> {
        let is_unusable = |path: Path| target.route.is_roce() || path.local_lid() == Lid::NONE;
        if self.alternate_path.is_some_and(is_unusable) {
            return Err(CallError::Invalid(
                "a REQ's alternate path must be an InfiniBand path with LIDs",
            ));
        }
        [self.mtu.or(Some(target.mtu)), target.route.max_mtu]
            .into_iter()
            .flatten()
            .try_for_each(check_mtu)?;
        Ok(target.check_pdata(Kind::Req, self.pdata)?)
    }

    setters! {
        /// Private data: up to 56 bytes to an IP address, 92 to a bare service ID, and 68 over the
        /// socket CM.
        pdata: &'a [u8],
        /// How long to wait for the reply. By default, until the retries run out.
        timeout: Duration,
        /// The first PSN that our QP expects. Default random.
        psn: Psn,
        /// The transport service. Default RC.
        qp_type: QpType,
        /// How many reads and atomics we can serve at once. Default `Config::read_depth`.
        responder_resources: u8,
        /// How many reads and atomics we want outstanding. Default `Config::read_depth`.
        initiator_depth: u8,
        /// The retry count of both QPs. Default 7.
        retry_count: RetryCount,
        /// The RNR retry count of the peer's QP. Default 7.
        rnr_retry_count: RetryCount,
        /// Whether we have end-to-end flow control. Default yes.
        flow_control: bool,
        /// Whether our QP uses a shared receive queue. Default no.
        srq: bool,
        /// The path MTU, lowered to the route's `max_mtu`. Default that of the subnet administrator's
        /// path, or else 1,024, which fits any Ethernet.
        mtu: Mtu,
        /// The traffic class of the data, and of both sides' CM messages. Default the path's.
        traffic_class: u8,
        /// The service level, which on a VLAN is the priority in the tag. Default the path's.
        service_level: ServiceLevel,
        /// How long both QPs wait for an ACK. By default it follows from the packet life and the two
        /// adapters' ACK delays.
        ack_timeout: TimeExponent,
        /// How long a packet can live on the path. Default 16, 268 ms, as Linux has on RoCE. A path
        /// that is found by GID brings its own.
        packet_life: TimeExponent,
        /// An InfiniBand path to fail over to.
        alternate_path: Path,
        /// Vendor options, passed through. Default none.
        ece: Ece,
    }
}

/// For a stack or a device, which then chooses the QPN.
#[cfg(feature = "stack")]
impl Default for ConnectParams<'_> {
    fn default() -> Self {
        Self::new(Qpn::default())
    }
}

/// For a stack or a device, which then chooses the QPN.
#[cfg(feature = "stack")]
impl Default for AcceptParams<'_> {
    fn default() -> Self {
        Self::new(Qpn::default())
    }
}

/// The parameters of an accept.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct AcceptParams<'a> {
    pub(crate) qpn: Qpn,
    pub(crate) psn: Option<Psn>,
    pub(crate) pdata: &'a [u8],
    pub(crate) responder_resources: Option<u8>,
    pub(crate) initiator_depth: Option<u8>,
    pub(crate) rnr_retry_count: RetryCount,
    pub(crate) flow_control: bool,
    pub(crate) srq: bool,
    pub(crate) failover: Failover,
    pub(crate) ece: Ece,
}

impl<'a> AcceptParams<'a> {
    /// Offers the QP `qpn`. The defaults agree with the QP attributes that the request gave.
    #[inline]
    pub fn new(qpn: Qpn) -> Self {
        Self {
            qpn,
            psn: None,
            pdata: &[],
            responder_resources: None,
            initiator_depth: None,
            rnr_retry_count: RetryCount::MAX,
            flow_control: true,
            srq: false,
            failover: Failover::ACCEPTED,
            ece: Ece::default(),
        }
    }

    setters! {
        /// Private data: up to 196 bytes, or 68 over the socket CM.
        pdata: &'a [u8],
        /// The first PSN that our QP expects. Default the random one in the request's QP attributes.
        psn: Psn,
        /// How many reads and atomics we serve at once, lowered to what the peer asks for.
        /// Default `Config::read_depth`.
        responder_resources: u8,
        /// How many reads and atomics we have outstanding, lowered to what the peer can serve.
        /// Default `Config::read_depth`.
        initiator_depth: u8,
        /// The RNR retry count of the peer's QP. Default 7.
        rnr_retry_count: RetryCount,
        /// Whether we have end-to-end flow control. Default yes.
        flow_control: bool,
        /// Whether our QP uses a shared receive queue. Default no.
        srq: bool,
        /// Whether we take the request's alternate path, if it has one. Default yes.
        failover: Failover,
        /// Vendor options, passed through. Default none.
        ece: Ece,
    }
}

/// What a reject says.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct RejectParams<'a> {
    pub(crate) reason: RejectReason,
    pub(crate) ari: &'a [u8],
    pub(crate) pdata: &'a [u8],
}

impl Default for RejectParams<'_> {
    fn default() -> Self {
        Self { reason: RejectReason::CONSUMER, ari: &[], pdata: &[] }
    }
}

impl<'a> RejectParams<'a> {
    /// The application's own refusal, reason 28.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Private data: up to 148 bytes, or 68 over the socket CM.
        pdata: &'a [u8],
        /// Another reason. Linux ignores reason 4 as the answer to a REQ.
        reason: RejectReason,
        /// Additional reject information, up to 72 bytes. Reason 4 always carries our GUID instead.
        ari: &'a [u8],
    }
}

/// What a look-up says.
#[derive(Debug, Clone, Copy, Default)]
#[must_use]
pub struct ResolveParams<'a> {
    pub(crate) pdata: &'a [u8],
    pub(crate) timeout: Option<Duration>,
    pub(crate) qpn: Qpn,
}

impl<'a> ResolveParams<'a> {
    /// A look-up with no private data.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Private data: up to 180 bytes to an IP address, 216 to a bare service ID, and 68 over
        /// the socket CM.
        pdata: &'a [u8],
        /// How long to wait for the answer. By default, until the retries run out.
        timeout: Duration,
        /// Our own datagram QP. Only the socket CM tells it to the peer.
        qpn: Qpn,
    }
}

/// The answer to a look-up.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct AnswerParams<'a> {
    pub(crate) status: SidrStatus,
    pub(crate) qpn: Qpn,
    pub(crate) qkey: QKey,
    pub(crate) pdata: &'a [u8],
    pub(crate) info: &'a [u8],
    pub(crate) ece: Ece,
}

impl<'a> AnswerParams<'a> {
    /// The service is at the QP `qpn`.
    pub fn resolved(qpn: Qpn) -> Self {
        Self { qpn, qkey: QKey::RDMA_CM, ..Self::unresolved(SidrStatus::SUCCESS) }
    }

    /// The service is not to be had. `status` must not be success.
    pub fn unresolved(status: SidrStatus) -> Self {
        let (qpn, qkey, ece) = Default::default();
        Self { status, qpn, qkey, pdata: &[], info: &[], ece }
    }

    pub(crate) fn check(&self) -> Result<(), CallError> {
        if (self.status, self.qpn) == (SidrStatus::SUCCESS, Qpn::default()) {
            return Err(CallError::Invalid(
                "a service cannot be at QP 0: give its QPN, or a status that refuses",
            ));
        }
        Ok(())
    }

    setters! {
        /// Private data: up to 136 bytes, or 68 over the socket CM.
        pdata: &'a [u8],
        /// The QP's key. Default that of rdma_cm. The socket CM has a fixed one.
        qkey: QKey,
        /// Additional information, up to 72 bytes.
        info: &'a [u8],
        /// Vendor options, passed through. Default none.
        ece: Ece,
    }
}

/// Which requests a listener takes.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct ListenParams<'a> {
    pub(crate) service: Option<ServiceId>,
    pub(crate) lookups: bool,
    pub(crate) address: Option<IpAddr>,
    pub(crate) pattern: (usize, &'a [u8]),
    pub(crate) backlog: Option<usize>,
}

impl<'a> ListenParams<'a> {
    /// Connections to `service`, such as [`ServiceId::tcp`].
    pub fn new(service: ServiceId) -> Self {
        Self { service: Some(service), ..Self::assigned() }
    }

    /// Connections to a service ID that the manager picks; ask `service_id` for it.
    pub fn assigned() -> Self {
        Self { service: None, lookups: false, address: None, pattern: (0, &[]), backlog: None }
    }

    /// Only requests whose private data field has `bytes` at `offset`. An IP CM header counts.
    pub fn pattern(self, offset: usize, bytes: &'a [u8]) -> Self {
        Self { pattern: (offset, bytes), ..self }
    }

    setters! {
        /// Whether to take SIDR look-ups in place of connections.
        lookups: bool,
        /// Only requests for this local address or GID; `0.0.0.0` is any IPv4 address, and `::` any
        /// at all. On an IP service over RoCE, a request with no valid IP CM header is then rejected.
        address: IpAddr,
        /// The most requests that may wait for an answer. Default `Config::backlog`.
        backlog: usize,
    }
}
