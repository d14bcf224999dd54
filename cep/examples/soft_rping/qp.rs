//! A reliable QP: the CM's attributes go in, and blocking verbs come out.
//!
//! To stay short, it has no immediate data and no atomics, trusts the peer to send a message's
//! opcodes in order, and takes an RNR NAK for a loss.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::Duration;

use rdma_cep::mad::roce::{DataPacket, Opcode, Reth};
use rdma_cep::mad::{Psn, Route};
use rdma_cep::transport::DataSender;
use rdma_cep::{Error, QpAttrs, QpStage, Qpn};

use crate::requester::{Requester, Work};
use crate::responder::Responder;
use crate::wire::{MAX_MESSAGE, Opcodes, Wire};

pub(crate) struct Qp {
    qpn: Qpn,
    sender: DataSender,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// `None` before the QP is brought up, and once it has stopped.
    wire: Option<Wire>,
    responder: Responder,
    requester: Option<Requester>,
    next_psn: Psn,
    timeout: Duration,
    retries: u8,
}

impl Qp {
    /// A QP with `memory_len` bytes for the peer to read and write.
    pub(crate) fn new(sender: DataSender, memory_len: usize) -> io::Result<Self> {
        let state = State {
            wire: None,
            responder: Responder::new(memory_len, getrandom::u32()? | 1),
            requester: None,
            next_psn: Psn::default(),
            timeout: Duration::ZERO,
            retries: 0,
        };
        // With a fixed number, a second run would be taken for a stale connection of the first.
        let qpn = Qpn::masked(getrandom::u32()? % 0x80_0000 + 2);
        Ok(Self { qpn, sender, state: Mutex::new(state), changed: Condvar::new() })
    }

    pub(crate) fn qpn(&self) -> Qpn {
        self.qpn
    }

    /// Takes all that a QP needs from the CM.
    pub(crate) fn bring_up(
        &self,
        attrs: impl Fn(QpStage) -> Result<QpAttrs, Error>,
    ) -> io::Result<()> {
        let (init, rtr) = (attrs(QpStage::Init)?, attrs(QpStage::ReadyToReceive)?);
        let rts = attrs(QpStage::ReadyToSend)?;
        let mut state = self.lock();
        let mut apply = || {
            state.responder.expected = rtr.rq_psn?;
            state.next_psn = rts.sq_psn?;
            (state.timeout, state.retries) = (rts.timeout?.duration(), rts.retry_cnt?.get());
            state.wire = Some(Wire {
                sender: self.sender.clone(),
                path: rtr.path?,
                pkey: init.pkey?,
                dest_qpn: rtr.dest_qp_num?,
                mtu: rtr.path_mtu?.bytes()?,
            });
            Some(())
        };
        apply().ok_or_else(|| io::Error::other("the peer wants no RC QP, or names no valid MTU"))
    }

    /// Fails whatever waits on the QP, and whatever is asked of it later.
    pub(crate) fn stop(&self) {
        self.lock().wire = None;
        self.changed.notify_all();
    }

    /// Runs on the endpoint's thread, for each packet that is not the CM's.
    pub(crate) fn on_packet(&self, route: &Route, packet: &DataPacket<'_>) {
        let State { wire: Some(wire), responder, requester, .. } = &mut *self.lock() else {
            return;
        };
        let opcode = packet.bth().opcode();
        if (packet.bth().dest_qpn(), route.remote_gid) != (self.qpn, wire.path.remote_gid()) {
            return;
        }
        wire.sender.set_scope_id(route.scope_id);
        if opcode == Opcode::ACKNOWLEDGE || Opcodes::READ_RESPONSE.contains(opcode) {
            requester.iter_mut().for_each(|requester| requester.on_response(wire, packet));
        } else {
            responder.on_request(wire, packet);
        }
        self.changed.notify_all();
    }

    pub(crate) fn with_memory<T>(&self, action: impl FnOnce(&mut [u8]) -> T) -> T {
        action(&mut self.lock().responder.memory)
    }

    pub(crate) fn offer(&self, range: &Range<usize>) -> Reth {
        self.lock().responder.offer(range)
    }

    /// Waits for the peer's next SEND.
    pub(crate) fn receive(&self) -> io::Result<Vec<u8>> {
        let is_idle = |state: &mut State| state.wire.is_some() && state.responder.inbox.is_empty();
        let mut state = self.changed.wait_while(self.lock(), is_idle).expect(NO_PANIC);
        state.responder.inbox.pop_front().ok_or_else(stopped)
    }

    pub(crate) fn send(&self, message: &[u8]) -> io::Result<()> {
        self.complete(Work::Send, message).map(drop)
    }

    /// Writes as much of `bytes` as fits the peer's buffer.
    pub(crate) fn write(&self, to: &Reth, bytes: &[u8]) -> io::Result<()> {
        let len = bytes.len().min(to.dma_len() as usize);
        let reth = Reth::new(to.address(), to.rkey(), len as u32);
        self.complete(Work::Write(reth), &bytes[..len]).map(drop)
    }

    pub(crate) fn read(&self, from: &Reth) -> io::Result<Vec<u8>> {
        if from.dma_len() as usize > MAX_MESSAGE {
            return Err(io::Error::other(format!("the peer's buffer is over {MAX_MESSAGE} bytes")));
        }
        self.complete(Work::Read(*from), &[])
    }

    /// Sends a request, and again each time that a whole timeout brings no progress.
    fn complete(&self, work: Work, bytes: &[u8]) -> io::Result<Vec<u8>> {
        let mut state = self.lock();
        let wire = state.wire.as_ref().ok_or_else(stopped)?;
        let request = Requester::new(wire, state.next_psn, work, bytes.to_vec());
        request.transmit(wire);
        (state.next_psn, state.requester) = (request.next_psn(), Some(request));

        let (mut done, mut tries) = (0, 0);
        loop {
            let is_waiting = |state: &mut State| {
                let is_unchanged =
                    |request: &Requester| request.done == done && request.refused.is_none();
                state.wire.is_some() && state.requester.as_ref().is_some_and(is_unchanged)
            };
            let timeout = state.timeout;
            state = self.changed.wait_timeout_while(state, timeout, is_waiting).expect(NO_PANIC).0;
            if let Some(request) = state.requester.take_if(|request| request.is_done()) {
                return Ok(request.bytes);
            }
            let (Some(wire), Some(request)) = (&state.wire, &state.requester) else {
                return Err(stopped());
            };
            if let Some(syndrome) = request.refused {
                return Err(io::Error::other(format!("the peer refused with NAK {syndrome:#x}")));
            } else if request.done != done {
                (done, tries) = (request.done, 0);
            } else if tries < state.retries {
                tries += 1;
                request.transmit(wire);
            } else {
                return Err(io::Error::new(ErrorKind::TimedOut, "the peer's QP does not answer"));
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect(NO_PANIC)
    }
}

const NO_PANIC: &str = "no thread panics while it holds the QP";

fn stopped() -> io::Error {
    io::Error::new(ErrorKind::NotConnected, "the connection has ended")
}
