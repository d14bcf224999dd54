//! Opening the transport that the flags ask for.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use rdma_cep::mad::{Gid, roce};
use rdma_cep::transport::{Tap, Transport, Udp, UdpOptions, Umad};
use rdma_cep::{Provider, SocketCm, Target};

use crate::cli::{LinkArgs, Misuse, OfferArgs, Via};
use crate::output;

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
    UdpOptions::new().port(port.unwrap_or(roce::PORT))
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

pub(crate) fn with_tap(
    transport: impl Transport + 'static,
    pcap: Option<&Path>,
) -> anyhow::Result<Box<dyn Transport>> {
    Ok(match pcap {
        Some(path) => Box::new(Tap::of(transport, output::create(path)?)?),
        None => Box::new(transport),
    })
}

pub(crate) fn open_transport(args: &LinkArgs, side: Side) -> anyhow::Result<Box<dyn Transport>> {
    let pcap = args.pcap.as_deref();
    refuse_stray_pkey(args, side)?;
    match args.via {
        Via::Udp => with_tap(
            open_udp(udp_options(args.udp_port).verify_icrc(!args.no_icrc_check), side)?,
            pcap,
        ),
        Via::Umad => {
            refuse_udp_flags(args)?;
            let umad = open_umad(side)?;
            with_tap(if let Some(pkey) = args.pkey { umad.in_partition(pkey)? } else { umad }, pcap)
        }
        Via::Socket => {
            Err(Misuse("this command sends MADs: use --via udp or --via umad".into()).into())
        }
    }
}

/// Without `--from`, the port is the one that has the address which routes to the peer.
fn open_umad(side: Side) -> io::Result<Umad> {
    let Side::Connecting { peer, from: None } = side else { return Umad::open(side.ip()) };
    let route = UdpOptions::new().port(0).bind(side.ip())?.route(peer.ip());
    Umad::open(route.map_or(side.ip(), |route| route.local_gid.ip()))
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

/// With a raw service ID, a connect also needs the target that it names.
pub(crate) fn open_provider(
    args: &OfferArgs,
    side: Side,
) -> anyhow::Result<(Provider, Option<Target>)> {
    match (args.link.via, args.gid, &args.link.pcap) {
        (Via::Socket, _, Some(_)) => Err(Misuse(
            "--pcap records MADs, and the socket CM has none: capture its TCP with tcpdump".into(),
        )
        .into()),
        (Via::Socket, gid, None) => {
            refuse_udp_flags(&args.link)?;
            refuse_stray_pkey(&args.link, side)?;
            let socket = SocketCm::new(side.ip());
            if args.qp.service_id.is_some() {
                return Err(Misuse(
                    "the socket CM has no service IDs: use --via udp or umad".into(),
                )
                .into());
            }
            Ok((
                gid.into_iter()
                    .fold(socket, |socket, gid| socket.gid(Gid::new(gid.octets())))
                    .into(),
                None,
            ))
        }
        (_, Some(_), _) => Err(Misuse("--gid applies only to --via socket".into()).into()),
        (_, None, _) => {
            let mut transport = open_transport(&args.link, side)?;
            let (Some(service), Side::Connecting { peer, .. }) = (args.qp.service_id, side) else {
                return Ok((transport.into(), None));
            };
            let route = transport.route(peer.ip())?;
            // Only a service of the IP CM takes its header.
            let target = match service.port() {
                None if route.is_roce() => Target::roce(route, service),
                _ => Target::along(&route, fastrand::u16(49152..), peer.port()).service(service),
            };
            Ok((transport.into(), Some(target)))
        }
    }
}
