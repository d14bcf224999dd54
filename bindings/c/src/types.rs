//! The structures of the header. New fields go at their ends, and leave no padding.

use core::ffi::c_int;
use core::net::SocketAddr;
use core::time::Duration;

use rdma_cep::mad::{
    CmRetries, FlowLabel, Gid, Guid, Lid, Mtu, PKey, Psn, QpType, RetryCount, RnrTimer, Route,
    ServiceLevel, TimeExponent,
};
use rdma_cep::{AcceptParams, AnswerParams, Config, ConnectParams, Qpn, ResolveParams};

use crate::error::{Field, Result, invalid};
use crate::pointers::{self, Growable, Output};

/// Names a connection or a listener. It is never 0, and a stale one is an error.
pub type rcep_cid = u64;

/// In `rcep_params.psn`: draw one.
pub const RCEP_RANDOM_PSN: u32 = 0xffff_ffff;
/// In `rcep_params.ack_timeout`, `packet_life` and `service_level`: what the path gives.
pub const RCEP_FROM_PATH: u8 = 0xff;
/// Reliable connected, the default.
pub const RCEP_QP_RC: u8 = 0;
/// Unreliable connected.
pub const RCEP_QP_UC: u8 = 1;
/// Extended reliable connected.
pub const RCEP_QP_XRC: u8 = 2;

/// An IP address or a GID, and an rdma_cm port.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct rcep_address {
    /// In network order. IPv4 is written ::ffff:a.b.c.d, as `rcep_ipv4` does.
    pub ip: [u8; 16],
    /// In the machine's own order.
    pub port: u16,
}

impl From<rcep_address> for SocketAddr {
    fn from(address: rcep_address) -> Self {
        Self::new(Gid::new(address.ip).ip(), address.port)
    }
}

impl From<SocketAddr> for rcep_address {
    fn from(address: SocketAddr) -> Self {
        Self { ip: Gid::from(address.ip()).octets(), port: address.port() }
    }
}

/// The address a.b.c.d:port.
#[unsafe(no_mangle)]
pub extern "C" fn rcep_ipv4(a: u8, b: u8, c: u8, d: u8, port: u16) -> rcep_address {
    SocketAddr::from(([a, b, c, d], port)).into()
}

/// The settings of a manager. Begin with `rcep_config_init`.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct rcep_config {
    /// The size of this structure.
    pub size: u32,
    /// The most connections, with those that have ended and still linger. By default 0, which is 8
    /// for a bare manager and two million for an endpoint.
    pub max_connections: u32,
    /// The GUID that peers know us by. By default 0: the adapter's, or else a random one.
    pub ca_guid: u64,
    /// The most listeners that a bare manager has memory for. Default 1.
    pub max_listeners: u32,
    /// An endpoint's UDP port, and its peers'. Default 4791.
    pub udp_port: u16,
    /// How long either side may take to answer: 4.096 us times two to this power. Default 20, 4.3 s.
    pub response_timeout: u8,
    /// How often a message is repeated, up to 15. Default 15.
    pub max_cm_retries: u8,
    /// How often to probe each connected peer. If one stops answering, its connections end. A bare
    /// manager then needs `RCEP_KEEPALIVE_MEMORY` too. By default 0: never.
    pub keepalive_ms: u32,
    /// The largest path MTU that our QPs can take, in bytes. We offer no more, and refuse a request for
    /// more. By default 0: any, or for an endpoint what its interface carries.
    pub max_mtu: u16,
    /// 1 repeats a REQ or a DREQ after a few round trips, once the peer has been timed, and 0 only at the
    /// protocol's interval. Default 1.
    pub repeats_early: u16,
    /// The most requests that may wait for an answer at each listener. By default 0, which is 4096.
    pub backlog: u32,
    /// The code of the wait that our QPs' RNR NAKs ask for, up to 31. Default 0, which is 655 ms.
    pub min_rnr_timer: u8,
    /// How long our adapter may take to acknowledge a packet, as a power of two like
    /// `response_timeout`. Default 15, 134 ms.
    pub ca_ack_delay: u8,
    /// 1 sends an MRA when a peer repeats a message that you have not answered yet. With 0, only
    /// `rcep_delay` sends one. Default 1.
    pub sends_mra: u8,
    /// The time that such an MRA asks for, as a power of two. Default 24, 69 s.
    pub service_timeout: u8,
}

impl Default for rcep_config {
    fn default() -> Self {
        let Config {
            response_timeout,
            max_cm_retries,
            min_rnr_timer,
            ca_ack_delay,
            service_timeout,
            ..
        } = Config::default();
        Self {
            size: size_of::<Self>() as u32,
            max_connections: 0,
            ca_guid: 0,
            max_listeners: 1,
            udp_port: rdma_cep::mad::roce::PORT,
            response_timeout: response_timeout.get(),
            max_cm_retries: max_cm_retries.get(),
            keepalive_ms: 0,
            max_mtu: 0,
            repeats_early: 1,
            backlog: 0,
            min_rnr_timer: min_rnr_timer.get(),
            ca_ack_delay: ca_ack_delay.get(),
            sends_mra: 1,
            service_timeout: service_timeout.unwrap_or_default().get(),
        }
    }
}

impl Growable for rcep_config {
    const LEAST: usize = 24;
}

impl rcep_config {
    pub(crate) fn to_config(self) -> Result<Config> {
        let mut config = Config::default();
        config.ca_guid = (self.ca_guid != 0).then_some(Guid::new(self.ca_guid));
        config.response_timeout =
            Field::response_timeout.fits(TimeExponent::new(self.response_timeout))?;
        config.max_cm_retries = Field::max_cm_retries.fits(CmRetries::new(self.max_cm_retries))?;
        config.min_rnr_timer = Field::min_rnr_timer.fits(RnrTimer::new(self.min_rnr_timer))?;
        config.ca_ack_delay = Field::ca_ack_delay.fits(TimeExponent::new(self.ca_ack_delay))?;
        let service_timeout =
            Field::service_timeout.fits(TimeExponent::new(self.service_timeout))?;
        config.service_timeout = (self.sends_mra != 0).then_some(service_timeout);
        if self.backlog != 0 {
            config.backlog = self.backlog as usize;
        }
        config.repeats_early = self.repeats_early != 0;
        config.keepalive =
            (self.keepalive_ms != 0).then(|| Duration::from_millis(self.keepalive_ms.into()));
        if self.max_connections != 0 {
            config.max_connections = self.max_connections as usize;
        }
        Ok(config)
    }

    pub(crate) fn max_mtu(self) -> Result<Option<Mtu>> {
        mtu_of(self.max_mtu.into())
    }
}

/// 0 gives none.
fn mtu_of(bytes: usize) -> Result<Option<Mtu>> {
    let mtu = || Mtu::of_bytes(bytes).ok_or(invalid("an MTU must be 256, 512, 1024, 2048 or 4096"));
    (bytes != 0).then(mtu).transpose()
}

/// Fills `config` with the defaults. `size` is `sizeof *config`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_config_init(config: *mut rcep_config, size: usize) -> c_int {
    // SAFETY: as the header demands.
    let output = unsafe { Output::new(config, size, rcep_config::LEAST) };
    let defaults = rcep_config { size: size as u32, ..rcep_config::default() };
    output.map(|output| output.put(&defaults)).map_or_else(|error| error.code(), |()| 0)
}

/// The parameters of a connect, an accept, a look-up or its answer. Begin with `rcep_params_init`.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct rcep_params {
    /// The size of this structure.
    pub size: u32,
    /// Our QP.
    pub qpn: u32,
    /// The first PSN that our QP expects. Default `RCEP_RANDOM_PSN`.
    pub psn: u32,
    /// Connect and look-up: how long to wait for the reply. By default 0: until the retries run out.
    pub timeout_ms: u32,
    /// Private data: up to 56 bytes in a connect to an IP address, 92 in another, and 196 in an accept.
    pub pdata: *const core::ffi::c_void,
    /// Its length.
    pub pdata_len: usize,
    /// Connect: the path MTU in bytes. By default 0: the path's own, or else 1024.
    pub mtu: u16,
    /// How many reads and atomics we serve at once. Default 16.
    pub responder_resources: u8,
    /// How many reads and atomics we have outstanding. Default 16.
    pub initiator_depth: u8,
    /// Connect: the retry count of both QPs. Default 7.
    pub retry_count: u8,
    /// The RNR retry count of the peer's QP. Default 7.
    pub rnr_retry_count: u8,
    /// Connect: the traffic class, which is IP's type of service. By default 0: the path's own.
    pub traffic_class: u8,
    /// Connect: one of `RCEP_QP_`.
    pub qp_type: u8,
    /// Connect: how long both QPs wait for an ACK, as 4.096 us times two to this power. Default
    /// `RCEP_FROM_PATH`: it follows from the packet life and the adapters' ACK delays.
    pub ack_timeout: u8,
    /// Connect: how long a packet can live on the path, as such a power. Default `RCEP_FROM_PATH`,
    /// which on RoCE is 16, 268 ms.
    pub packet_life: u8,
    /// Connect: the service level, which on a VLAN is the priority. Default `RCEP_FROM_PATH`.
    pub service_level: u8,
    /// Whether we have end-to-end flow control. Default 1.
    pub flow_control: u8,
    /// Whether our QP uses a shared receive queue. Default 0.
    pub srq: u32,
}

impl Default for rcep_params {
    fn default() -> Self {
        let (depth, retries) = (Config::default().read_depth, RetryCount::MAX.get());
        Self {
            size: size_of::<Self>() as u32,
            qpn: 0,
            psn: RCEP_RANDOM_PSN,
            timeout_ms: 0,
            pdata: core::ptr::null(),
            pdata_len: 0,
            mtu: 0,
            responder_resources: depth,
            initiator_depth: depth,
            retry_count: retries,
            rnr_retry_count: retries,
            traffic_class: 0,
            qp_type: RCEP_QP_RC,
            ack_timeout: RCEP_FROM_PATH,
            packet_life: RCEP_FROM_PATH,
            service_level: RCEP_FROM_PATH,
            flow_control: 1,
            srq: 0,
        }
    }
}

impl Growable for rcep_params {
    const LEAST: usize = 24 + 2 * size_of::<usize>();
}

/// Fills `params` with the defaults, for the QP `qpn`. `size` is `sizeof *params`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_params_init(
    params: *mut rcep_params,
    size: usize,
    qpn: u32,
) -> c_int {
    // SAFETY: as the header demands.
    let output = unsafe { Output::new(params, size, rcep_params::LEAST) };
    let defaults = rcep_params { size: size as u32, qpn, ..rcep_params::default() };
    output.map(|output| output.put(&defaults)).map_or_else(|error| error.code(), |()| 0)
}

/// An `rcep_params`, with the private data that it points to.
pub(crate) struct Params<'a>(rcep_params, &'a [u8]);

impl Params<'_> {
    /// # Safety
    /// `params` and its private data are null, or valid.
    pub(crate) unsafe fn read(params: *const rcep_params) -> Result<Self> {
        // SAFETY: the caller promises both.
        unsafe {
            let params = pointers::read(params)?;
            Ok(Self(params, pointers::input(params.pdata.cast(), params.pdata_len)?))
        }
    }

    fn psn(&self) -> Result<Option<Psn>> {
        (self.0.psn != RCEP_RANDOM_PSN).then(|| Field::psn.fits(Psn::new(self.0.psn))).transpose()
    }

    pub(crate) fn connect(&self) -> Result<ConnectParams<'_>> {
        let Self(given, pdata) = *self;
        let qp_type = match given.qp_type {
            RCEP_QP_RC => QpType::Rc,
            RCEP_QP_UC => QpType::Uc,
            RCEP_QP_XRC => QpType::Xrc,
            _ => return Err(invalid("qp_type must be one of RCEP_QP_")),
        };
        let mut params = ConnectParams::new(Field::qpn.fits(Qpn::new(given.qpn))?)
            .pdata(pdata)
            .flow_control(given.flow_control != 0)
            .srq(given.srq != 0)
            .qp_type(qp_type)
            .responder_resources(given.responder_resources)
            .initiator_depth(given.initiator_depth)
            .retry_count(Field::retry_count.fits(RetryCount::new(given.retry_count))?)
            .rnr_retry_count(Field::rnr_retry_count.fits(RetryCount::new(given.rnr_retry_count))?);
        if let Some(mtu) = mtu_of(given.mtu.into())? {
            params = params.mtu(mtu);
        }
        if given.timeout_ms != 0 {
            params = params.timeout(Duration::from_millis(given.timeout_ms.into()));
        }
        if given.ack_timeout != RCEP_FROM_PATH {
            params =
                params.ack_timeout(Field::ack_timeout.fits(TimeExponent::new(given.ack_timeout))?);
        }
        if given.packet_life != RCEP_FROM_PATH {
            params =
                params.packet_life(Field::packet_life.fits(TimeExponent::new(given.packet_life))?);
        }
        if given.service_level != RCEP_FROM_PATH {
            params = params
                .service_level(Field::service_level.fits(ServiceLevel::new(given.service_level))?);
        }
        if given.traffic_class != 0 {
            params = params.traffic_class(given.traffic_class);
        }
        Ok(self.psn()?.map_or(params, |psn| params.psn(psn)))
    }

    pub(crate) fn resolve(&self) -> ResolveParams<'_> {
        let params = ResolveParams::new().pdata(self.1);
        match self.0.timeout_ms {
            0 => params,
            time => params.timeout(Duration::from_millis(time.into())),
        }
    }

    pub(crate) fn answer(&self) -> Result<AnswerParams<'_>> {
        Ok(AnswerParams::resolved(Field::qpn.fits(Qpn::new(self.0.qpn))?).pdata(self.1))
    }

    pub(crate) fn accept(&self) -> Result<AcceptParams<'_>> {
        let Self(given, pdata) = *self;
        let params = AcceptParams::new(Field::qpn.fits(Qpn::new(given.qpn))?)
            .pdata(pdata)
            .flow_control(given.flow_control != 0)
            .srq(given.srq != 0)
            .responder_resources(given.responder_resources)
            .initiator_depth(given.initiator_depth)
            .rnr_retry_count(Field::rnr_retry_count.fits(RetryCount::new(given.rnr_retry_count))?);
        Ok(self.psn()?.map_or(params, |psn| params.psn(psn)))
    }
}

/// The addresses of the packet round a MAD, from our end whichever way it goes. Begin with zeros, and
/// set `size`.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct rcep_route {
    /// The size of this structure.
    pub size: u32,
    /// The flow label.
    pub flow_label: u32,
    /// Our GID, which on RoCEv2 is an IP address.
    pub local_gid: [u8; 16],
    /// The peer's, or zeros for an InfiniBand packet that has no global route header.
    pub remote_gid: [u8; 16],
    /// Our LID, or 0 on RoCE.
    pub local_lid: u16,
    /// The peer's LID, or 0 on RoCE.
    pub remote_lid: u16,
    /// The partition. 0 stands for the default one.
    pub pkey: u16,
    /// The service level.
    pub service_level: u8,
    /// The traffic class.
    pub traffic_class: u8,
    /// The hop limit of a global route header.
    pub hop_limit: u32,
}

impl Growable for rcep_route {
    const LEAST: usize = 52;
}

impl rcep_route {
    pub(crate) fn to_route(self) -> Result<Route> {
        let mut route = Route::ip(Gid::new(self.local_gid).ip(), Gid::new(self.remote_gid).ip());
        (route.local_lid, route.remote_lid) = (Lid::new(self.local_lid), Lid::new(self.remote_lid));
        route.pkey = if self.pkey == 0 { PKey::DEFAULT } else { PKey::new(self.pkey) };
        route.service_level = Field::service_level.fits(ServiceLevel::new(self.service_level))?;
        route.flow_label = Field::flow_label.fits(FlowLabel::new(self.flow_label))?;
        route.traffic_class = self.traffic_class;
        route.hop_limit = self.hop_limit.try_into().or(Err(invalid("hop_limit is over 255")))?;
        Ok(route)
    }

    /// `size` is the caller's, so that it can pass the route back in.
    pub(crate) fn of(route: &Route, size: usize) -> Self {
        Self {
            size: size as u32,
            flow_label: route.flow_label.get(),
            local_gid: route.local_gid.octets(),
            remote_gid: route.remote_gid.octets(),
            local_lid: route.local_lid.get(),
            remote_lid: route.remote_lid.get(),
            pkey: route.pkey.get(),
            service_level: route.service_level.get(),
            traffic_class: route.traffic_class,
            hop_limit: route.hop_limit.into(),
        }
    }
}
