//! The packets of one read of the socket, in the order of their arrival.
//!
//! The transport lends MADs to its caller, but data to a handler that cannot borrow the stack. So both are
//! copied here first, which costs little beside the system call.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::vec::Vec;

use rdma_mad::Route;
use rdma_mad::roce::DataPacket;

use crate::Instant;
use crate::stack::Stack;

#[derive(Debug, Clone, Copy)]
pub(super) enum Kind {
    Mad,
    Data,
}

#[derive(Default)]
struct Packets {
    all: Vec<(Kind, Route, Range<usize>)>,
    bytes: Vec<u8>,
}

/// Its lock is only ever taken under the device's, so nobody waits for it.
#[derive(Clone, Default)]
pub(super) struct Inbox(Arc<Mutex<Packets>>);

impl Inbox {
    fn lock(&self) -> MutexGuard<'_, Packets> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn push(&self, kind: Kind, route: &Route, packet: &[u8]) {
        let Packets { all, bytes } = &mut *self.lock();
        all.push((kind, *route, bytes.len()..bytes.len() + packet.len()));
        bytes.extend_from_slice(packet);
    }

    pub(super) fn give(&self, stack: &mut Stack, now: Instant) {
        let Packets { all, bytes } = &mut *self.lock();
        for (kind, route, range) in all.drain(..) {
            match kind {
                Kind::Mad => stack.handle_mad(now, &route, &bytes[range]),
                Kind::Data => {
                    let packet =
                        DataPacket::parse(&bytes[range]).expect("the transport has parsed it");
                    stack.handle_data(now, &route, &packet);
                }
            }
        }
        bytes.clear();
    }
}
