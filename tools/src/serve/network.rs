//! The device's host: a driver, on the port that the server owns.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::net::{IpAddr, UdpSocket};
use std::path::PathBuf;
use std::time::{self, Duration};

use rdma_cep::mad::{Gid, Guid, Route};
use rdma_cep::transport::{Transport, Umad};
use rdma_cep::{Driver, Instant, Manager};
use rustix::io::{Errno, Result};

use super::device;
use super::device::host::{Adapter, Host, Indexes};
use crate::cli::{LinkArgs, Via};
use crate::live::link::{self, Recording, Side};

/// How long a route is believed without asking, since the routing table can change.
const ROUTE_LIFE: Duration = Duration::from_secs(1);
const MAX_ROUTES: usize = 1024;

pub(super) struct Network {
    pub(super) driver: Driver<Box<dyn Transport>>,
    /// What the server owns, in words.
    pub(super) name: String,
    /// The umad device, if there is one.
    pub(super) node: Option<PathBuf>,
    adapter: Adapter,
    routes: HashMap<IpAddr, (Route, time::Instant)>,
}

impl Network {
    /// On umad, `ip` only picks the port, and all of that port's addresses are served.
    pub(super) fn open(
        args: &LinkArgs,
        ip: IpAddr,
        recording: &mut Recording,
    ) -> anyhow::Result<Self> {
        let mut adapter =
            Adapter { guid: Guid::new(0), port: 1, is_roce: true, first_gid: ip.into() };
        let side = Side::Listening((ip, 0).into());
        let (transport, name, node) = if args.via == Via::Umad {
            link::refuse_udp_flags(args)?;
            link::refuse_stray_pkey(args, side)?;
            let port = Umad::open(ip)?.port().clone();
            adapter = Adapter {
                guid: port.ca_guid(),
                port: port.number(),
                is_roce: port.is_roce(),
                first_gid: port.gids().next().unwrap_or(Gid::NONE),
            };
            let transport =
                recording.tap(Box::new(Umad::open_port(&port)?), args.pcap.as_deref())?;
            (transport, port.to_string(), Some(port.node().to_owned()))
        } else {
            let transport = link::open_transport(args, side, recording)?;
            (transport, format!("UDP at {ip}"), None)
        };
        let driver = Driver::new(transport, device::config())?;
        Ok(Self { driver, name, node, adapter, routes: HashMap::new() })
    }
}

impl Host for Network {
    fn manager(&mut self) -> (Instant, &mut Manager) {
        (self.driver.now(), self.driver.manager_mut())
    }

    fn adapter(&self) -> Adapter {
        self.adapter
    }

    fn locate(&mut self, route: &Route) -> Option<Indexes> {
        let transport = self.driver.transport_mut();
        if self.node.is_none() {
            return transport.serves(route.local_gid.ip()).then(Indexes::default);
        }
        let at = transport.locate(route)?;
        Some(Indexes { gid: at.sgid_index, pkey: at.pkey_index, path_bits: at.src_path_bits })
    }

    fn has_address(&mut self, ip: IpAddr) -> bool {
        UdpSocket::bind((ip, 0)).is_ok()
    }

    fn route(&mut self, peer: IpAddr) -> Result<Route> {
        match self.routes.get(&peer) {
            Some((route, asked)) if asked.elapsed() < ROUTE_LIFE => return Ok(*route),
            _ if self.routes.len() >= MAX_ROUTES => self.routes.clear(),
            _ => {}
        }
        let route =
            self.driver.transport_mut().route(peer).map_err(|error| match error.kind() {
                ErrorKind::NetworkUnreachable | ErrorKind::NetworkDown => Errno::NETUNREACH,
                ErrorKind::HostUnreachable => Errno::HOSTUNREACH,
                _ => Errno::NODEV,
            })?;
        self.routes.insert(peer, (route, time::Instant::now()));
        Ok(route)
    }
}
