//! A host as its rdma_cm device sees it: ports, routes and faults.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::time;

use rdma_cep::mad::{Mtu, Route, ServiceLevel};
use rdma_cep::transport::Location;
use rdma_cep::{Instant, Manager};
use rustix::io::{Errno, Result};

use super::addresses::SoftDevice;
use super::clock::Clock;
use super::kernel::Kernel;
use super::port::Port;
use super::routing::Routing;
use super::umad_ports::UmadPorts;
use crate::faults::{Faults, Site, Subject};
use crate::net::Net;
use crate::ucma::host::{AdapterKey, Host, IpRoute, Mac, NextHop, Resolution, RouteQuery};

/// What a host's ports are on.
pub(super) enum Medium {
    /// Nothing but our own network. The first host follows the machine's addresses, where it can.
    Simulated(Option<Routing>),
    Udp(Kernel),
    /// RDMA ports, which can go and return.
    Umad(Kernel, UmadPorts),
}

impl Medium {
    pub(super) fn kernel(&mut self) -> Option<&mut Kernel> {
        match self {
            Self::Udp(kernel) | Self::Umad(kernel, _) => Some(kernel),
            Self::Simulated(_) => None,
        }
    }
}

/// A host's hardware.
pub(crate) struct Machine {
    pub(crate) number: u8,
    pub(crate) ports: BTreeMap<AdapterKey, Port>,
    /// Its software devices, by their numbers.
    pub(crate) devices: Vec<SoftDevice>,
    pub(super) medium: Medium,
}

/// A machine with what it shares with the others, for the length of one call.
pub(crate) struct CmHost<'a> {
    pub(crate) machine: &'a mut Machine,
    pub(crate) net: &'a Net,
    pub(crate) faults: &'a mut Faults,
    pub(crate) clock: Clock,
    pub(crate) is_strict: bool,
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

impl Machine {
    fn locate(&mut self, adapter: AdapterKey, route: &Route) -> Option<Location> {
        let port = self.ports.get_mut(&adapter)?;
        if port.is_soft {
            let has_socket = port.wire().is_none_or(|wire| wire.serves(route.local_gid.ip()));
            return self.devices[usize::from(port.key.site.device)]
                .locate(route.local_gid)
                .filter(|_| has_socket);
        }
        let wire = port.wire_mut()?;
        match wire.ca_guid() {
            Some(_) => wire.locate(route),
            None => wire.serves(route.local_gid.ip()).then(Location::default),
        }
    }

    /// A socket on one address sends from it, whichever source the routing table would choose.
    fn socket_source(&self, peer: IpAddr) -> Option<IpAddr> {
        let mut addresses = self.ports.values().filter_map(|port| Some(port.wire()?.local_ip()));
        let is_udp = matches!(self.medium, Medium::Udp(_));
        addresses.find(|ip| is_udp && !ip.is_unspecified() && ip.is_ipv4() == peer.is_ipv4())
    }

    fn kernel(&mut self) -> Result<&mut Kernel> {
        self.medium.kernel().ok_or(Errno::NETUNREACH)
    }

    fn kernel_route(&mut self, query: RouteQuery) -> Result<IpRoute> {
        let mut exit = self.kernel()?.routing.route(query)?;
        let is_served = self
            .ports
            .values()
            .any(|port| port.wire().is_some_and(|wire| wire.serves(exit.source)));
        if let Some(source) =
            self.socket_source(query.peer).filter(|_| !is_served && query.source.is_none())
        {
            exit = self.kernel()?.routing.route(RouteQuery { source: Some(source), ..query })?;
        }
        let mut route = Route::ip(exit.source, query.peer);
        if is_link_local(exit.source) {
            route.scope_id = if exit.is_local { query.interface } else { exit.interface };
        }
        // A route to this host is over loopback, but the QPs' packets go by the port that has the address.
        let adapters: Vec<_> = self.ports.keys().copied().collect();
        let own = adapters.into_iter().find_map(|adapter| self.locate(adapter, &route));
        let interface = own.map(|at| at.interface).filter(|&index| exit.is_local && index != 0);
        let kernel = self.kernel()?;
        let mtu = Mtu::for_ip_mtu(kernel.link(interface.unwrap_or(exit.interface))?.mtu);
        route.max_mtu = Some(mtu).filter(|mtu| *mtu < Mtu::BYTES_4096);
        Ok(match exit.is_local {
            true => IpRoute { route, interface: 0, next_hop: NextHop::Resolved(None) },
            false => IpRoute {
                route,
                interface: exit.interface,
                next_hop: kernel.routing.next_hop(&exit, query.peer),
            },
        })
    }
}

impl CmHost<'_> {
    /// A simulated host reaches the addresses of our own devices, and multicast groups.
    fn simulated_route(
        &self,
        RouteQuery { source, peer, interface }: RouteQuery,
    ) -> Result<IpRoute> {
        let (number, devices) = (self.machine.number, &self.machine.devices);
        let station = self.net.stations.get(&peer.into()).map(|it| it.port.site);
        // Each host has a loopback address, and only the first one's device has that too.
        let is_here =
            peer.is_unspecified() || (peer.is_loopback() && number > 1 && !is_of_cluster(peer));
        if station.is_none() && !is_here && !peer.is_multicast() {
            return Err(Errno::NETUNREACH);
        }
        // As on a machine with several rails, a peer is reached by the device on its own subnet.
        let device =
            devices.get(station.map_or(0, |site| site.device.into())).ok_or(Errno::NETUNREACH)?;
        let mut own =
            device.addresses().map(|it| it.ip).filter(|ip| ip.is_ipv4() == peer.is_ipv4());
        let chosen = match station.filter(|_| !is_here) {
            Some(site) if site.host == number => Some(peer),
            Some(_) => own.find(|ip| is_of_cluster(*ip)),
            None => own.next(),
        };
        let source = source.or(chosen).ok_or(Errno::NETUNREACH)?;
        let own_station = self.net.stations.get(&source.into()).ok_or(Errno::NETUNREACH)?;
        let mut route = Route::ip(source, if is_here { source } else { peer });
        route.scope_id = if is_link_local(source) { interface } else { 0 };
        route.max_mtu =
            self.machine.ports.get(&own_station.port.adapter).and_then(|port| port.max_mtu);
        // A peer whose port is down does not answer ARP.
        let is_cut = [Some(own_station.port.site), station]
            .iter()
            .flatten()
            .any(|site| self.net.down.contains(site));
        Ok(IpRoute {
            route,
            interface: 0,
            next_hop: if is_cut { NextHop::Unresolved } else { NextHop::Resolved(None) },
        })
    }
}

fn is_of_cluster(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V4(ip) if ip.octets().starts_with(&[127, 1]))
}

impl Host for CmHost<'_> {
    fn now(&self) -> Instant {
        Instant::ORIGIN + self.clock.now()
    }

    fn manager(&mut self, adapter: AdapterKey) -> (Instant, &mut Manager) {
        let port = self.machine.ports.get_mut(&adapter);
        port.expect("the device forgets an adapter before the machine does").manager_mut(self.clock)
    }

    fn locate(&mut self, adapter: AdapterKey, route: &Route) -> Option<Location> {
        self.machine.locate(adapter, route)
    }

    fn has_address(&mut self, ip: IpAddr) -> bool {
        let host = self.net.stations.get(&ip.into()).map(|station| station.port.site.host);
        host.is_none_or(|host| host == self.machine.number) && UdpSocket::bind((ip, 0)).is_ok()
    }

    fn is_of_another_host(&self, ip: IpAddr) -> bool {
        is_of_cluster(ip)
            && self
                .net
                .stations
                .get(&ip.into())
                .is_some_and(|it| it.port.site.host != self.machine.number)
    }

    fn route(&mut self, query: RouteQuery) -> Result<IpRoute> {
        let Some(kernel) = self.machine.medium.kernel() else { return self.simulated_route(query) };
        let now = time::Instant::now();
        if let Some((route, true)) = kernel.routes.get(now, query) {
            return Ok(route);
        }
        let route = self.machine.kernel_route(query)?;
        if route.next_hop != NextHop::Unresolved {
            self.machine.kernel()?.routes.insert(now, query, route);
        }
        Ok(route)
    }

    fn mac(&mut self, interface: u32) -> Option<Mac> {
        (interface != 0).then(|| self.machine.medium.kernel()?.link(interface).ok()?.mac)?
    }

    fn service_level(&mut self, interface: u32, tos: u8) -> ServiceLevel {
        let link = self.machine.kernel().and_then(|kernel| kernel.link(interface));
        link.map(|link| link.service_level(tos)).unwrap_or_default()
    }

    fn join_group(&mut self, interface: u32, group: Ipv4Addr) -> Result<()> {
        // The software devices' groups are their own.
        if self.machine.devices.is_empty() {
            self.machine.kernel()?.join_group(interface, group)
        } else {
            Ok(())
        }
    }

    fn leave_group(&mut self, interface: u32, group: Ipv4Addr) {
        if let Some(kernel) = self.machine.medium.kernel() {
            kernel.leave_group(interface, group);
        }
    }

    fn has_faults(&self) -> bool {
        self.faults.are_counted()
    }

    fn is_strict(&self) -> bool {
        self.is_strict
    }

    fn injects(&mut self, resolution: Resolution, adapter: Option<AdapterKey>) -> bool {
        let subject =
            if resolution == Resolution::Address { Subject::Address } else { Subject::Route };
        let site = adapter.and_then(|adapter| Some(self.machine.ports.get(&adapter)?.key.site));
        let site = site.unwrap_or(Site { host: self.machine.number, device: 0 });
        !self.faults.fire(subject, [Some(site), None]).is_empty()
    }
}
