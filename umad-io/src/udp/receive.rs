//! Receiving a batch, splitting what GRO joined, and checking each frame.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};

use rdma_mad::roce::{Flow, Frame, FrameError};
use rdma_mad::{QKey, Route};

use super::sys;
use crate::{Deliver, Stats};

/// The largest UDP payload, which GRO may fill.
const BUFFER_LEN: usize = 1 << 16;
const MIN_BUFFERS: usize = 2;
/// About how many packets to take in one call. With more, two hosts in a storm take turns: each
/// sits idle while the other works through its whole window.
const PACKETS_AT_ONCE: usize = 256;

pub(super) struct Receiver {
    local: SocketAddr,
    verify_icrc: bool,
    memory: Box<[u8]>,
    /// How many buffers to offer next. It follows the load, since each costs time to set up.
    buffers: usize,
    flow: Option<([SocketAddr; 2], Flow)>,
}

impl Receiver {
    pub(super) fn new(local: SocketAddr, verify_icrc: bool) -> Self {
        let memory = vec![0; sys::BATCH * BUFFER_LEN].into_boxed_slice();
        Self { local, verify_icrc, memory, buffers: MIN_BUFFERS, flow: None }
    }

    pub(super) fn receive(
        &mut self,
        socket: &UdpSocket,
        stats: &mut Stats,
        deliver: &mut Deliver<'_>,
    ) -> io::Result<usize> {
        let mut packets = 0;
        let memory = &mut self.memory[..self.buffers * BUFFER_LEN];
        let filled = sys::receive(socket, memory, BUFFER_LEN, |incoming| {
            let to = SocketAddr::new(incoming.to.unwrap_or(self.local.ip()), self.local.port());
            let ends = [incoming.from, to];

            if self.flow.as_ref().is_none_or(|(known, _)| *known != ends) {
                self.flow = Flow::new(incoming.from, to).ok().map(|flow| (ends, flow));
            }
            let (Some((_, flow)), false) = (&self.flow, incoming.bytes.is_empty()) else {
                packets += 1;
                stats.malformed += 1;
                return;
            };
            let mut route = Route::ip(to.ip(), incoming.from.ip());
            if let SocketAddr::V6(from) = incoming.from {
                route.scope_id = from.scope_id();
            }
            for segment in incoming.bytes.chunks(incoming.segment_len.max(1)) {
                packets += 1;
                match admit(segment, self.verify_icrc.then_some(flow)) {
                    Ok(frame) => {
                        route.pkey = frame.pkey();
                        deliver(&route, frame.mad());
                    }
                    Err(FrameError::Icrc { .. }) => stats.bad_icrc += 1,
                    Err(_) => stats.malformed += 1,
                }
            }
        });
        match filled {
            Ok(filled) => {
                let for_one_batch = PACKETS_AT_ONCE * filled / packets.max(1);
                self.buffers = (filled * 2).min(for_one_batch).clamp(MIN_BUFFERS, sys::BATCH);
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error),
        }
        Ok(packets)
    }
}

fn admit<'a>(bytes: &'a [u8], flow: Option<&Flow>) -> Result<&'a Frame, FrameError> {
    let frame = Frame::parse(bytes)?;
    match flow {
        Some(flow) => flow.verify(frame).map(|()| frame),
        None if frame.qkey() == QKey::MANAGEMENT => Ok(frame),
        None => Err(FrameError::QKey(frame.qkey())),
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").field("verify_icrc", &self.verify_icrc).finish_non_exhaustive()
    }
}
