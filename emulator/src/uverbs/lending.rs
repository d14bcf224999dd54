//! What a QP runs on: its program's memory and queues, and the network.

use std::io;
use std::rc::Rc;

use rdma_qp::{Bind, Completion, Denied, Host, Outgoing, Receive, Span, Status, Usage};

use super::Network;
use super::domain::flag_for;
use super::process_memory::ProcessMemory;
use super::queue_pair::Queues;
use crate::faults::Subject;

pub(super) struct Lending<'a, N> {
    pub(super) queues: &'a mut Queues,
    pub(super) network: &'a mut N,
}

fn unreachable_memory(span: Span, error: &io::Error) -> Denied {
    let Span { address, len, .. } = span;
    Denied(format!(
        "the {len} bytes at {address:#x} are registered, but the program has unmapped them or has ended ({error})"
    ))
}

impl<N: Network> Lending<'_, N> {
    fn reach(&self, span: Span, usage: Usage) -> Result<(Rc<ProcessMemory>, u64), Denied> {
        let Queues { qpn, domain, receives, access, .. } = &*self.queues;
        let (flag, name) = flag_for(usage);
        match usage {
            // A shared receive queue may be of another domain.
            Usage::LocalWrite if receives.is_shared() => receives
                .domain
                .reach(*qpn, span, usage)
                .or_else(|_| domain.reach(*qpn, span, usage)),
            Usage::RemoteRead | Usage::RemoteWrite | Usage::RemoteAtomic if access & flag == 0 => {
                Err(Denied(format!("the QP's qp_access_flags lack {name}")))
            }
            _ => domain.reach(*qpn, span, usage),
        }
    }

    fn inject_refusal(&mut self, is_request: bool) -> Result<(), Denied> {
        let is_refused = is_request && self.network.injects(Subject::Access);
        if is_refused { Err(Denied("a fault was asked for".into())) } else { Ok(()) }
    }
}

impl<N: Network> Host for Lending<'_, N> {
    fn check(&mut self, span: Span, usage: Usage) -> Result<(), Denied> {
        self.inject_refusal(matches!(usage, Usage::RemoteRead | Usage::RemoteWrite))?;
        self.reach(span, usage).map(drop)
    }

    fn read(&mut self, span: Span, usage: Usage) -> Result<Vec<u8>, Denied> {
        self.inject_refusal(usage == Usage::RemoteAtomic)?;
        let (memory, address) = self.reach(span, usage)?;
        memory.read(address, span.len as usize).map_err(|error| unreachable_memory(span, &error))
    }

    fn write(&mut self, span: Span, usage: Usage, bytes: &[u8]) -> Result<(), Denied> {
        let (memory, address) = self.reach(span, usage)?;
        memory.write(address, bytes).map_err(|error| unreachable_memory(span, &error))
    }

    fn invalidate(&mut self, key: u32) -> Result<(), Denied> {
        self.queues.domain.invalidate(key)
    }

    fn bind(&mut self, bind: &Bind) -> Result<(), Denied> {
        self.queues.domain.bind(self.queues.qpn, bind)
    }

    fn next_receive(&mut self) -> Option<Receive> {
        (!self.network.injects(Subject::Rnr)).then(|| self.queues.receives.pop())?
    }

    fn next_receive_to_flush(&mut self) -> Option<Receive> {
        // A program that kept posting could otherwise keep the server here.
        self.queues.flushes_left = self.queues.flushes_left.checked_sub(1)?;
        (!self.queues.receives.is_shared()).then(|| self.queues.receives.pop())?
    }

    fn complete(&mut self, completion: Completion) {
        let queues = &mut *self.queues;
        if !completion.is_receive() {
            // The slot is free by the time that the program sees the completion.
            queues.sends.release(1);
            queues.sends_taken -= 1;
        }
        if completion.is_wanted {
            (if completion.is_receive() { &queues.receive_cq } else { &queues.send_cq })
                .push(queues.qpn, &completion);
        }
    }

    fn transmit(&mut self, packet: &Outgoing<'_>) {
        self.network.transmit(packet);
    }

    fn explain(&mut self, status: Status, cause: &str) {
        tracing::warn!("QP {}: {status:?}: {cause}", self.queues.qpn);
    }
}
