//! The kernel's routes, links and neighbours, over netlink.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::OwnedFd;

use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::link::{
    InfoData, InfoVlan, LinkAttribute, LinkEvent, LinkFlags, LinkInfo, LinkMessage, VlanQosMapping,
};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteType};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use rdma_cep::mad::ServiceLevel;
use rustix::io::{Errno, Result};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use crate::ucma::host::{Mac, NextHop, RouteQuery};

/// `RTMGRP_LINK` and `RTMGRP_NEIGH`; and `RTMGRP_IPV4_IFADDR` and `RTMGRP_IPV6_IFADDR`.
pub(super) const LINKS_AND_NEIGHBOURS: u32 = 1 | 4;
pub(super) const ADDRESSES: u32 = 0x10 | 0x100;
const DISCARD_PORT: u16 = 9;

/// How packets leave for a peer.
pub(super) struct Exit {
    pub(super) source: IpAddr,
    pub(super) interface: u32,
    gateway: Option<IpAddr>,
    /// Whether the peer is this host, or a group. Neither has a neighbour to be found.
    pub(super) is_local: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Link {
    pub(super) mtu: usize,
    pub(super) mac: Option<Mac>,
    /// Whether it is up, and has its carrier.
    pub(super) is_running: bool,
    /// For a VLAN, the tag's priority for each priority of a socket.
    egress: [u8; 8],
}

impl Link {
    pub(super) fn service_level(&self, tos: u8) -> ServiceLevel {
        ServiceLevel::masked(self.egress[usize::from(ServiceLevel::of_traffic_class(tos).get())])
    }
}

/// A change that the kernel has announced.
pub(crate) enum Notice {
    Neighbour {
        interface: u32,
        ip: IpAddr,
        mac: Mac,
    },
    Failover {
        interface: u32,
    },
    /// A link or an address has changed.
    Interface,
    Other,
}

pub(crate) struct Routing {
    questions: OwnedFd,
    /// It is readable while [`next_notice`](Self::next_notice) has one.
    pub(crate) notices: OwnedFd,
    buffer: Vec<u8>,
}

fn family_of(ip: IpAddr) -> (AddressFamily, u8) {
    if ip.is_ipv4() { (AddressFamily::Inet, 32) } else { (AddressFamily::Inet6, 128) }
}

fn ip_of(address: RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(ip) => Some(ip.into()),
        RouteAddress::Inet6(ip) => Some(ip.into()),
        _ => None,
    }
}

/// A neighbour's two addresses, if packets can be sent to it. A link may have no Ethernet addresses.
fn usable(neighbour: &NeighbourMessage) -> Option<(IpAddr, Option<Mac>)> {
    let (mut ip, mut mac) = (None, None);
    for attribute in &neighbour.attributes {
        match attribute {
            NeighbourAttribute::Destination(NeighbourAddress::Inet(it)) => {
                ip = Some(IpAddr::from(*it))
            }
            NeighbourAttribute::Destination(NeighbourAddress::Inet6(it)) => {
                ip = Some(IpAddr::from(*it))
            }
            NeighbourAttribute::LinkLayerAddress(bytes) => mac = bytes[..].try_into().ok(),
            _ => {}
        }
    }
    let is_absent = matches!(
        neighbour.header.state,
        NeighbourState::Incomplete | NeighbourState::Failed | NeighbourState::None
    );
    Some((ip.filter(|_| !is_absent)?, mac))
}

impl Routing {
    /// `groups` are the kinds of change to be told of.
    pub(super) fn open(groups: u32) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let open = || net::socket_with(net::AddressFamily::NETLINK, SocketType::RAW, flags, None);
        let notices = open()?;
        net::bind(&notices, &SocketAddrNetlink::new(0, groups))?;
        Ok(Self { questions: open()?, notices, buffer: vec![0; 1 << 16] })
    }

    /// The kernel has answered by the time that the question is sent.
    fn ask(&mut self, question: Message) -> Result<Message> {
        let mut message = NetlinkMessage::from(question);
        message.header.flags = NLM_F_REQUEST;
        message.finalize();
        let bytes = &mut self.buffer[..message.buffer_len()];
        bytes.fill(0);
        message.serialize(bytes);
        net::send(&self.questions, bytes, SendFlags::empty())?;
        receive(&self.questions, &mut self.buffer)?.ok_or(Errno::PROTO)
    }

    pub(super) fn route(
        &mut self,
        RouteQuery { source, peer, interface }: RouteQuery,
    ) -> Result<Exit> {
        let mut question = RouteMessage::default();
        let (family, bits) = family_of(peer);
        (question.header.address_family, question.header.destination_prefix_length) =
            (family, bits);
        question.header.source_prefix_length = source.map_or(0, |_| bits);
        question.attributes.push(RouteAttribute::Destination(peer.into()));
        question.attributes.extend(source.map(|ip| RouteAttribute::Source(ip.into())));
        question.attributes.extend((interface != 0).then_some(RouteAttribute::Oif(interface)));
        let Message::NewRoute(answer) = self.ask(Message::GetRoute(question))? else {
            return Err(Errno::PROTO);
        };
        let (mut preferred, mut interface, mut gateway) = (None, 0, None);
        for attribute in answer.attributes {
            match attribute {
                RouteAttribute::PrefSource(address) => preferred = ip_of(address),
                RouteAttribute::Gateway(address) => gateway = ip_of(address),
                RouteAttribute::Oif(index) => interface = index,
                _ => {}
            }
        }
        let is_local = matches!(answer.header.kind, RouteType::Local | RouteType::Multicast);
        Ok(Exit {
            source: source.or(preferred).ok_or(Errno::ADDRNOTAVAIL)?,
            interface,
            gateway,
            is_local,
        })
    }

    pub(super) fn link(&mut self, interface: u32) -> Result<Link> {
        let mut question = LinkMessage::default();
        question.header.index = interface;
        let Message::NewLink(answer) = self.ask(Message::GetLink(question))? else {
            return Err(Errno::PROTO);
        };
        let mut link = Link {
            is_running: answer.header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp),
            ..Link::default()
        };
        for attribute in answer.attributes {
            match attribute {
                LinkAttribute::Mtu(mtu) => link.mtu = mtu as usize,
                LinkAttribute::Address(bytes) => link.mac = bytes.try_into().ok(),
                LinkAttribute::LinkInfo(infos) => link.egress = egress_map(infos),
                _ => {}
            }
        }
        Ok(link)
    }

    /// If the neighbour is not known, an empty datagram to the discard port makes the kernel ask for it.
    pub(super) fn next_hop(&mut self, exit: &Exit, peer: IpAddr) -> NextHop {
        let hop = exit.gateway.unwrap_or(peer);
        let known = self.neighbour(exit.interface, hop).or_else(|| {
            let at = |ip, port| match ip {
                IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, exit.interface).into(),
                ip => SocketAddr::new(ip, port),
            };
            UdpSocket::bind(at(exit.source, 0)).ok()?.send_to(&[], at(peer, DISCARD_PORT)).ok()?;
            // A link that needs no ARP has its entry now.
            self.neighbour(exit.interface, hop)
                .or_else(|| self.neighbour(exit.interface, Ipv4Addr::UNSPECIFIED.into()))
        });
        known.map_or(NextHop::Unresolved, |mac| NextHop::Resolved(mac.filter(|_| hop == peer)))
    }

    fn neighbour(&mut self, interface: u32, ip: IpAddr) -> Option<Option<Mac>> {
        let mut question = NeighbourMessage::default();
        (question.header.family, question.header.ifindex) = (family_of(ip).0, interface);
        question.attributes.push(NeighbourAttribute::Destination(ip.into()));
        let Ok(Message::NewNeighbour(answer)) = self.ask(Message::GetNeighbour(question)) else {
            return None;
        };
        usable(&answer).map(|(_, mac)| mac)
    }

    pub(crate) fn next_notice(&mut self) -> Option<Notice> {
        let failover = LinkAttribute::Event(LinkEvent::BondingFailover);
        let message = match receive(&self.notices, &mut self.buffer) {
            Err(Errno::NOBUFS) => None,
            received => received.ok()?,
        };
        Some(match message {
            Some(Message::NewNeighbour(neighbour)) => match usable(&neighbour) {
                Some((ip, Some(mac))) => {
                    Notice::Neighbour { interface: neighbour.header.ifindex, ip, mac }
                }
                _ => Notice::Other,
            },
            Some(Message::NewLink(link)) if link.attributes.contains(&failover) => {
                Notice::Failover { interface: link.header.index }
            }
            Some(Message::DelNeighbour(_) | Message::GetNeighbour(_)) => Notice::Other,
            // What we cannot read, or have lost, may have been such a change too.
            _ => Notice::Interface,
        })
    }
}

/// `None` for a message that we cannot read.
fn receive(socket: &OwnedFd, buffer: &mut [u8]) -> Result<Option<Message>> {
    let (len, _) = net::recv(socket, &mut *buffer, RecvFlags::empty())?;
    match NetlinkMessage::deserialize(&buffer[..len]).map(|message| message.payload) {
        Ok(NetlinkPayload::InnerMessage(message)) => Ok(Some(message)),
        Ok(NetlinkPayload::Error(error)) => {
            Err(Errno::from_io_error(&error.to_io()).unwrap_or(Errno::PROTO))
        }
        _ => Ok(None),
    }
}

fn egress_map(infos: Vec<LinkInfo>) -> [u8; 8] {
    let mut egress = [0; 8];
    let vlan = infos.into_iter().filter_map(|it| {
        if let LinkInfo::Data(InfoData::Vlan(vlan)) = it { Some(vlan) } else { None }
    });
    let maps = vlan
        .flatten()
        .filter_map(|it| if let InfoVlan::EgressQos(map) = it { Some(map) } else { None });
    for mapping in maps.flatten() {
        if let VlanQosMapping::Mapping(from @ ..8, to) = mapping {
            egress[from as usize] = to as u8;
        }
    }
    egress
}

/// A socket that keeps an interface in a group, so that the kernel sends the IGMP reports.
pub(super) fn member_of(interface: u32, group: Ipv4Addr) -> Result<UdpSocket> {
    let socket =
        net::socket_with(net::AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_ip_add_membership_with_ifindex(
        &socket,
        &group,
        &Ipv4Addr::UNSPECIFIED,
        interface,
    )?;
    Ok(socket.into())
}
