//! Opening the transport that the flags ask for.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use anyhow::bail;
use rdma_cep::mad::{Gid, roce};
use rdma_cep::transport::{
    self, Card, Ethernet, Neighbours, OutputFile, Tap, Transport, Udp, UdpOptions,
};
use rdma_cep::{Provider, SocketCm, Target};

use crate::cli::{CardArgs, LinkArgs, Misuse, OfferArgs, Via};

/// Which end we are.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Listening(SocketAddr),
    Connecting { peer: SocketAddr, from: Option<IpAddr> },
}

impl Side {
    /// The address to open on, which may be a wildcard.
    fn ip(self) -> IpAddr {
        match self {
            Self::Listening(address) => address.ip(),
            Self::Connecting { from: Some(from), .. } => from,
            Self::Connecting { peer, .. } if peer.is_ipv4() => Ipv4Addr::UNSPECIFIED.into(),
            Self::Connecting { .. } => Ipv6Addr::UNSPECIFIED.into(),
        }
    }
}

pub(crate) fn udp_options(port: Option<u16>) -> UdpOptions {
    UdpOptions::new().port(port.unwrap_or(roce::PORT)).lasting_guid(true)
}

pub(crate) fn open_udp(mut options: UdpOptions, side: Side) -> io::Result<Udp> {
    if let Side::Listening(SocketAddr::V6(address))
    | Side::Connecting { peer: SocketAddr::V6(address), .. } = side
    {
        options = options.scope_id(address.scope_id());
    }
    let Side::Connecting { peer, from: None } = side else { return options.bind(side.ip()) };
    if peer.is_ipv4() && peer.ip().is_loopback() {
        // Both sides need the same port, so on one host they need different addresses.
        let others =
            (2..=254).map(|host| IpAddr::from([127, 0, 0, host])).filter(|ip| *ip != peer.ip());
        if let Some(udp) = others.into_iter().find_map(|ip| options.bind(ip).ok()) {
            return Ok(udp);
        }
    }
    let local = options.clone().port(0).bind(side.ip())?.route(peer.ip())?.local_gid.ip();
    options.bind(local).map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse if local == peer.ip() => {
            let why = format!("both sides need the UDP port, so they cannot both be on {local}: give --from another address of this host");
            io::Error::new(error.kind(), why)
        }
        _ => error,
    })
}

/// The file of `--pcap`. It replaces an older one only once the command has started.
#[derive(Default)]
pub(crate) struct Recording(Option<OutputFile>);

impl Recording {
    /// Wraps `transport` in a tap, if there is a `path`.
    pub(crate) fn tap(
        &mut self,
        transport: Box<dyn Transport>,
        path: Option<&Path>,
    ) -> io::Result<Box<dyn Transport>> {
        let Some(path) = path else { return Ok(transport) };
        let (file, writer) = OutputFile::create(path)?;
        self.0 = Some(file);
        Ok(Box::new(Tap::of(transport, writer)?))
    }

    /// Says that the start has succeeded.
    pub(crate) fn keep(self) -> io::Result<()> {
        self.0.map_or(Ok(()), OutputFile::keep)
    }
}

pub(crate) fn open_transport(
    args: &LinkArgs,
    side: Side,
    recording: &mut Recording,
) -> anyhow::Result<Box<dyn Transport>> {
    refuse_stray_pkey(args, side)?;
    let udp = udp_options(args.udp_port).verify_icrc(!args.no_icrc_check);
    let transport = match args.via {
        Via::Udp => Box::new(open_udp(udp, side)?),
        Via::Umad => {
            refuse_udp_flags(args)?;
            transport::Via::Umad.open(umad_address(side)?, &udp, args.pkey)?
        }
        Via::Socket | Via::Ethernet => bail!(only_udp_or_umad()),
    };
    Ok(recording.tap(transport, args.pcap.as_deref())?)
}

pub(crate) fn only_udp_or_umad() -> Misuse {
    Misuse("this command lacks that transport: use --via udp or --via umad".into())
}

/// `None` for any other transport.
fn open_ethernet(args: &OfferArgs, side: Side) -> anyhow::Result<Option<Ethernet>> {
    match (args.link.via, &args.card) {
        (Via::Ethernet, CardArgs { interface: Some(interface), mac: Some(mac), vlan, gateway }) => {
            refuse_udp_flags(&args.link).and(refuse_stray_pkey(&args.link, side))?;
            let card = Card::new(side.ip(), *mac, *vlan, *gateway);
            Ok(Some(Ethernet::open(interface, card.map_err(|error| Misuse(error.to_string()))?)?))
        }
        (_, CardArgs { interface: None, mac: None, vlan: None, gateway: None }) => Ok(None),
        _ => bail!(Misuse("--interface, --mac, --vlan and --gateway need --via ethernet".into())),
    }
}

/// Without `--from`, the port is the one that has the address which routes to the peer.
fn umad_address(side: Side) -> io::Result<IpAddr> {
    let Side::Connecting { peer, from: None } = side else { return Ok(side.ip()) };
    let route = UdpOptions::new().port(0).bind(side.ip())?.route(peer.ip());
    Ok(route.map_or(side.ip(), |route| route.local_gid.ip()))
}

pub(crate) fn refuse_stray_pkey(args: &LinkArgs, side: Side) -> Result<(), Misuse> {
    match (args.pkey, args.via, side) {
        (None, ..) | (_, Via::Umad, Side::Connecting { .. }) => Ok(()),
        (_, Via::Umad, _) => {
            Err(Misuse("every partition of the port is served: leave --pkey out".into()))
        }
        _ => Err(Misuse("--pkey applies only to --via umad, on InfiniBand".into())),
    }
}

pub(crate) fn refuse_udp_flags(args: &LinkArgs) -> Result<(), Misuse> {
    if args.udp_port.is_some() || args.no_icrc_check {
        return Err(Misuse("--udp-port and --no-icrc-check apply only to --via udp".into()));
    }
    Ok(())
}

/// What `listen` and `connect` run on.
pub(crate) struct Opened {
    pub(crate) provider: Provider,
    /// With a raw service ID, a connect needs the target that it names.
    pub(crate) target: Option<Target>,
    pub(crate) neighbours: Option<Neighbours>,
}

pub(crate) fn open_provider(
    args: &OfferArgs,
    side: Side,
    recording: &mut Recording,
) -> anyhow::Result<Opened> {
    let ethernet = open_ethernet(args, side)?;
    let neighbours = ethernet.as_ref().map(Ethernet::neighbours);
    let mut transport = match (args.link.via, ethernet) {
        (Via::Socket, _) => {
            return Ok(Opened {
                provider: offering_socket_cm(args, side)?.into(),
                target: None,
                neighbours,
            });
        }
        _ if args.gid.is_some() => bail!(Misuse("--gid applies only to --via socket".into())),
        (_, Some(ethernet)) => recording.tap(Box::new(ethernet), args.link.pcap.as_deref())?,
        (_, None) => open_transport(&args.link, side, recording)?,
    };
    let mut target = None;
    if let (Some(service), Side::Connecting { peer, .. }) = (args.qp.service_id, side) {
        let route = transport.route(peer.ip())?;
        // Only a service of the IP CM takes its header.
        target = Some(match service.port() {
            None if route.is_roce() => Target::roce(route, service),
            _ => Target::along(&route, fastrand::u16(49152..), peer.port()).service(service),
        });
    }
    Ok(Opened { provider: transport.into(), target, neighbours })
}

pub(crate) fn socket_cm(args: &LinkArgs, side: Side) -> Result<SocketCm, Misuse> {
    if args.pcap.is_some() {
        let why = "--pcap records MADs, and the socket CM has none: capture its TCP with tcpdump";
        return Err(Misuse(why.into()));
    }
    refuse_udp_flags(args).and(refuse_stray_pkey(args, side))?;
    Ok(SocketCm::new(side.ip()))
}

fn offering_socket_cm(args: &OfferArgs, side: Side) -> Result<SocketCm, Misuse> {
    let provider = socket_cm(&args.link, side)?;
    if args.qp.service_id.is_some() {
        return Err(Misuse("the socket CM has no service IDs: use --via udp or umad".into()));
    }
    let gid = args.gid.map(|gid| Gid::new(gid.octets()));
    Ok(gid.into_iter().fold(provider, SocketCm::gid))
}
