//! Receiving a batch, splitting what GRO joined, and checking each frame.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::sync::{Mutex, PoisonError};

use rdma_mad::roce::{DataPacket, Flow, Frame, FrameError, SenderHabit};
use rdma_mad::{Gid, PKey, QKey, Route};

use super::icmp;
use super::options::UdpOptions;
use super::packet_log::PacketLog;
use super::sys::{self, Incoming};
use crate::mtu::{self, Mtus};
use crate::transport::Undelivered;
use crate::{Deliver, Stats};

/// The largest UDP payload, which GRO may fill.
const BUFFER_LEN: usize = 1 << 16;
const MIN_BUFFERS: usize = 2;
/// About how many packets to take in one call. With more, two hosts in a storm take turns: each
/// sits idle while the other works through its whole window.
const PACKETS_AT_ONCE: usize = 256;
/// Under a load that never lets up, ICMP is read once in this many calls.
const CALLS_PER_ICMP: u8 = 16;

type Handler = Box<dyn FnMut(&Route, u16, &DataPacket<'_>) + Send>;

pub(super) struct Receiver {
    memory: Box<[u8]>,
    /// How many buffers to offer next. It follows the load, since each costs time to set up.
    buffers: usize,
    calls_until_icmp: u8,
    pub(super) sorter: Sorter,
}

/// Gives each packet to the CM, to the data path or to a counter.
pub(super) struct Sorter {
    local: SocketAddr,
    verify_icrc: bool,
    flow: Option<([SocketAddr; 2], Flow)>,
    /// What is known of recent senders, by the last byte of their addresses.
    senders: Box<[Option<Sender>; 256]>,
    /// The mutex is never locked. It only lets a handler that is not `Sync` be in a `Udp`, which is.
    pub(super) handler: Mutex<Option<Handler>>,
    pub(super) mtus: Mtus,
    pub(super) packet_log: PacketLog,
}

/// A card's MADs and its data may come from different stacks, so each has a habit of its own.
#[derive(Clone, Copy)]
struct Sender {
    ip: Gid,
    mads: SenderHabit,
    data: SenderHabit,
}

impl Receiver {
    pub(super) fn new(local: SocketAddr, options: &UdpOptions) -> Self {
        let sorter = Sorter {
            local,
            verify_icrc: options.verify_icrc,
            flow: None,
            senders: Box::new([None; 256]),
            handler: Mutex::new(None),
            mtus: Mtus::new(options.max_mtu),
            packet_log: PacketLog::default(),
        };
        let memory = vec![0; sys::BATCH * BUFFER_LEN].into_boxed_slice();
        Self { memory, buffers: MIN_BUFFERS, calls_until_icmp: 0, sorter }
    }

    pub(super) fn receive(
        &mut self,
        socket: &UdpSocket,
        stats: &mut Stats,
        undelivered: &mut Undelivered,
        deliver: &mut Deliver<'_>,
    ) -> io::Result<usize> {
        let mut packets = 0;
        let memory = &mut self.memory[..self.buffers * BUFFER_LEN];
        let filled = icmp::despite_reports(|| {
            sys::receive(socket, memory, BUFFER_LEN, |incoming| {
                packets += self.sorter.sort(&incoming, stats, deliver);
            })
        });
        let mut has_more = false;
        match filled {
            Ok(filled) => {
                let for_one_batch = PACKETS_AT_ONCE * filled / packets.max(1);
                self.buffers = (filled * 2).min(for_one_batch).clamp(MIN_BUFFERS, sys::BATCH);
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) if icmp::may_be_report(&error) => has_more = true,
            Err(error) => return Err(error),
        }
        self.calls_until_icmp = self.calls_until_icmp.saturating_sub(1);
        if packets == 0 || self.calls_until_icmp == 0 {
            self.calls_until_icmp = CALLS_PER_ICMP;
            has_more |= icmp::read(socket, self.sorter.local.ip(), stats, undelivered);
        }
        // 0 would tell the caller to sleep.
        Ok(packets.max(has_more.into()))
    }
}

impl Sorter {
    /// Returns how many packets there were.
    fn sort(
        &mut self,
        incoming: &Incoming<'_>,
        stats: &mut Stats,
        deliver: &mut Deliver<'_>,
    ) -> usize {
        let to = SocketAddr::new(incoming.to.unwrap_or(self.local.ip()), self.local.port());
        let ends = [incoming.from, to];
        if self.flow.as_ref().is_none_or(|(known, _)| *known != ends) {
            self.flow = Flow::new(incoming.from, to).ok().map(|flow| (ends, flow));
        }
        let (Some((_, flow)), false) = (&self.flow, incoming.bytes.is_empty()) else {
            self.packet_log.note(
                ends,
                (incoming.traffic_class, Default::default()),
                incoming.bytes,
            );
            stats.malformed += 1;
            return 1;
        };
        let flow = self.verify_icrc.then_some(flow);
        let handler = self.handler.get_mut().unwrap_or_else(PoisonError::into_inner);
        let mut route =
            Route::answering(incoming.from, to.ip(), PKey::DEFAULT, incoming.traffic_class);
        let mut max_mtu = None;
        let ip = route.remote_gid;
        let known = &mut self.senders[usize::from(ip.octets()[15])];
        known.take_if(|sender| sender.ip != ip);
        let sender =
            known.get_or_insert(Sender { ip, mads: Default::default(), data: Default::default() });

        let segments = incoming.bytes.chunks(incoming.segment_len.max(1));
        for segment in segments.clone() {
            let refusal = match admit(segment, flow, &mut sender.mads) {
                Ok(frame) => {
                    route.pkey = frame.pkey();
                    route.max_mtu = match mtu::is_req(frame.mad()) {
                        true => *max_mtu.get_or_insert_with(|| self.mtus.along(&route)),
                        false => None,
                    };
                    deliver(&route, frame.mad());
                    None
                }
                Err(error) => match admit_data(segment, flow, &mut sender.data) {
                    Some(Ok(packet)) => {
                        stats.data_packets += 1;
                        (route.pkey, route.max_mtu) = (packet.bth().pkey(), None);
                        if let Some(handler) = handler {
                            handler(&route, incoming.from.port(), &packet);
                        }
                        continue;
                    }
                    Some(Err(error)) => Some(error),
                    None => Some(error),
                },
            };
            self.packet_log.note(ends, (incoming.traffic_class, Default::default()), segment);
            match refusal {
                None => {}
                Some(FrameError::Icrc { .. }) => stats.bad_icrc += 1,
                Some(_) => stats.malformed += 1,
            }
        }
        segments.len()
    }
}

fn admit<'a>(
    bytes: &'a [u8],
    flow: Option<&Flow>,
    habit: &mut SenderHabit,
) -> Result<&'a Frame, FrameError> {
    let frame = Frame::parse(bytes)?;
    match flow {
        Some(flow) => flow.verify_from(frame, habit).map(|()| frame),
        None if frame.qkey() == QKey::MANAGEMENT => Ok(frame),
        None => Err(FrameError::QKey(frame.qkey())),
    }
}

/// `None` if the bytes are not a packet for a QP of the application's.
fn admit_data<'a>(
    bytes: &'a [u8],
    flow: Option<&Flow>,
    habit: &mut SenderHabit,
) -> Option<Result<DataPacket<'a>, FrameError>> {
    let packet =
        DataPacket::parse(bytes).ok().filter(|packet| packet.bth().dest_qpn().get() > 1)?;
    Some(flow.map_or(Ok(()), |flow| flow.verify_data_from(&packet, habit)).map(|()| packet))
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver")
            .field("verify_icrc", &self.sorter.verify_icrc)
            .finish_non_exhaustive()
    }
}
