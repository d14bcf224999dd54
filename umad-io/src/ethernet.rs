//! RoCEv2 in whole Ethernet frames, for an address that the host does not have.

mod batch;
mod card;
mod discovery;
mod groups;
mod interface;
mod station;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use rdma_mad::roce::{FrameError, Packet};
use rdma_mad::{Datagram, Guid, Mtu, Route};

pub use self::card::{Card, Mac};
use self::interface::Interface;
pub use self::station::{Ignored, Station};
use crate::{Deliver, Stats, Transport};

/// The most frames that one `receive` takes.
const BATCH: usize = 256;
/// Room for the longest IP packet, which a batch may be, and its frame.
const MAX_FRAME: usize = (1 << 16) + 64;

/// The transport that speaks for a [`Card`], such as an FPGA or a switch, whose CM runs on a host.
///
/// It answers ARP and neighbour discovery for the card, and takes only the packets for QP 1. A VLAN
/// tag has the priority of the route's service level, and the UDP source port follows its flow label.
#[derive(Debug)]
pub struct Ethernet {
    interface: Interface,
    card: Card,
    station: Neighbours,
    began: Instant,
    stats: Stats,
    /// Once a recording has asked for them.
    packets: Option<Vec<Vec<u8>>>,
    buffer: Vec<u8>,
}

/// What an [`Ethernet`] knows of its peers, for use beside whatever owns it.
#[derive(Debug, Clone)]
pub struct Neighbours(Arc<Mutex<Station>>);

impl Neighbours {
    /// The MAC to which the frames for `peer` go, which is a router's if the peer is behind one.
    pub fn mac_of(&self, peer: IpAddr) -> Option<Mac> {
        self.lock().mac_of(peer)
    }

    fn lock(&self) -> MutexGuard<'_, Station> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ethernet {
    /// Attaches to `interface` if it is a TAP that no other program holds. On any other interface it
    /// opens a packet socket, which takes `CAP_NET_RAW`.
    pub fn open(interface: &str, card: Card) -> io::Result<Self> {
        let mut ethernet = Self {
            interface: Interface::open(interface, card.mac)?,
            card,
            station: Neighbours(Arc::new(Mutex::new(Station::new(card)))),
            began: Instant::now(),
            stats: Stats::default(),
            packets: None,
            buffer: vec![0; MAX_FRAME],
        };
        ethernet.station.lock().join_groups();
        ethernet.flush();
        Ok(ethernet)
    }

    /// A way to learn a peer's MAC, which a card's QP needs.
    pub fn neighbours(&self) -> Neighbours {
        self.station.clone()
    }

    fn flush(&mut self) {
        let mut station = self.station.lock();
        while let Some(frame) = station.poll_frame() {
            self.stats.send_errors += u64::from(!self.interface.send(&frame));
        }
    }

    fn max_mtu(&self) -> Option<Mtu> {
        Some(Mtu::for_ip_mtu(self.interface.mtu)).filter(|mtu| *mtu < Mtu::BYTES_4096)
    }
}

impl AsFd for Ethernet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.interface.as_fd()
    }
}

impl Transport for Ethernet {
    fn send(&mut self, batch: &[Datagram]) -> io::Result<()> {
        let now = self.began.elapsed();
        for datagram in batch {
            let priority = datagram.route().service_level;
            match datagram.packet() {
                Ok(packet) if self.station.lock().send(now, packet.as_bytes(), priority) => {
                    self.packets.iter_mut().for_each(|log| log.push(packet.as_bytes().into()))
                }
                _ => self.stats.send_errors += 1,
            }
            self.flush();
        }
        Ok(())
    }

    fn receive(&mut self, deliver: &mut Deliver<'_>) -> io::Result<usize> {
        let (now, max_mtu, mut taken) = (self.began.elapsed(), self.max_mtu(), 0);
        while taken < BATCH
            && let Some(frame) = self.interface.receive(&mut self.buffer)?
        {
            taken += 1;
            let Ok(Some(bytes)) = self.station.lock().handle_frame(now, frame) else { continue };
            let mut take = |bytes: &[u8]| {
                match Packet::receive(bytes) {
                    Ok(packet) => {
                        let mut route = packet.route();
                        route.max_mtu = max_mtu;
                        deliver(&route, packet.frame().mad());
                    }
                    Err(FrameError::Icrc { .. }) => self.stats.bad_icrc += 1,
                    // These are the card's own.
                    Err(FrameError::NotUdp | FrameError::Port(_)) => return,
                    Err(FrameError::Opcode(_) | FrameError::DestinationQp(_)) => return,
                    Err(_) => self.stats.malformed += 1,
                }
                if let Some(log) = &mut self.packets {
                    log.push(bytes.into());
                }
            };
            match batch::split(bytes) {
                Some(packets) => {
                    taken += packets.len() - 1;
                    packets.iter().for_each(|packet| take(packet));
                }
                None => take(bytes),
            }
        }
        self.flush();
        Ok(taken)
    }

    fn route(&mut self, peer: IpAddr) -> io::Result<Route> {
        let (own, peer) = (self.card.ip, peer.to_canonical());
        if peer.is_ipv4() != own.is_ipv4() || peer == own {
            let why =
                format!("{own} cannot reach {peer}: give another host of the same IP version");
            return Err(io::Error::new(io::ErrorKind::NetworkUnreachable, why));
        }
        let mut route = Route::ip(own, peer);
        route.max_mtu = self.max_mtu();
        Ok(route)
    }

    fn local_ip(&self) -> IpAddr {
        self.card.ip
    }

    fn ca_guid(&self) -> Option<Guid> {
        Some(self.card.mac.guid())
    }

    fn take_packets(&mut self) -> Option<Vec<Vec<u8>>> {
        Some(self.packets.replace(Vec::new()).unwrap_or_default())
    }

    fn stats(&self) -> Stats {
        self.stats
    }
}
