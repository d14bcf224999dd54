//! Blocking verbs over a QP of the crate `rdma-qp`: the CM's attributes go in, and its packets share
//! the CM's socket.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::{Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use rdma_cep::mad::Route;
use rdma_cep::mad::roce::{DataPacket, Reth};
use rdma_cep::transport::DataSender;
use rdma_cep::{Error, QpAttrs, QpStage, Qpn};
use rdma_qp::{
    Attributes, Buffer, Completion, Data, Extra, Operation, Receive, Request, Service, State,
    Status,
};

/// The longest message. The memory has room for two, and then for one that is received.
const MAX_MESSAGE: usize = 1 << 16;
const INBOX: Range<usize> = 2 * MAX_MESSAGE..3 * MAX_MESSAGE;
const NO_PANIC: &str = "no thread panics while it holds the QP";

pub(crate) struct Qp {
    shared: Mutex<Shared>,
    changed: Condvar,
}

struct Shared {
    qp: rdma_qp::Qp,
    buffer: Buffer,
    sender: DataSender,
    began: Instant,
}

impl Shared {
    /// Lets the QP do what is due, and sends its packets. One that the socket refuses counts as lost.
    fn run(&mut self) {
        while self.qp.run(self.began.elapsed(), &mut self.buffer) {}
        for bytes in self.buffer.packets.drain(..) {
            let packet = DataPacket::parse(&bytes).expect("the QP made it");
            let _ = self.sender.send(
                &self.qp.attributes().path,
                packet.bth(),
                packet.extension(),
                packet.data(),
            );
        }
    }

    fn post_receive(&mut self) {
        self.buffer.receives.push_back(Receive { id: 0, spans: vec![self.buffer.span(INBOX)] });
    }
}

impl Qp {
    pub(crate) fn new(sender: DataSender) -> io::Result<Self> {
        // With a fixed number, a second run would be taken for a stale connection of the first.
        let qp = rdma_qp::Qp::new(Service::Rc, Qpn::masked(getrandom::u32()? % 0x80_0000 + 2));
        let mut shared = Shared {
            qp,
            buffer: Buffer::new(INBOX.end, getrandom::u32()?),
            sender,
            began: Instant::now(),
        };
        shared.post_receive();
        Ok(Self { shared: Mutex::new(shared), changed: Condvar::new() })
    }

    pub(crate) fn qpn(&self) -> Qpn {
        self.lock().qp.qpn()
    }

    /// Takes all that a QP needs from the CM.
    pub(crate) fn bring_up(
        &self,
        attrs: impl Fn(QpStage) -> Result<QpAttrs, Error>,
    ) -> io::Result<()> {
        let (init, rtr, rts) =
            (attrs(QpStage::Init)?, attrs(QpStage::ReadyToReceive)?, attrs(QpStage::ReadyToSend)?);
        let attributes = || {
            Some(Attributes {
                pkey: init.pkey?,
                path: rtr.path?,
                path_mtu: rtr.path_mtu?,
                dest_qp_num: rtr.dest_qp_num?,
                rq_psn: rtr.rq_psn?,
                max_dest_rd_atomic: rtr.max_dest_rd_atomic?,
                min_rnr_timer: rtr.min_rnr_timer?,
                sq_psn: rts.sq_psn?,
                max_rd_atomic: rts.max_rd_atomic?,
                timeout: rts.timeout?,
                retry_cnt: rts.retry_cnt?,
                rnr_retry: rts.rnr_retry?,
                ..Attributes::default()
            })
        };
        let Shared { qp, buffer, .. } = &mut *self.lock();
        *qp.attributes_mut() =
            attributes().ok_or_else(|| io::Error::other("the peer wants no RC QP"))?;
        [State::Init, State::ReadyToReceive, State::ReadyToSend]
            .into_iter()
            .for_each(|state| qp.set_state(state, buffer));
        Ok(())
    }

    /// Fails whatever waits on the QP, and whatever is asked of it later.
    pub(crate) fn stop(&self) {
        let Shared { qp, buffer, .. } = &mut *self.lock();
        qp.set_state(State::Error, buffer);
        self.changed.notify_all();
    }

    /// Runs on the endpoint's thread, for each packet that is not the CM's.
    pub(crate) fn on_packet(&self, route: &Route, packet: &DataPacket<'_>) {
        let shared = &mut *self.lock();
        if packet.bth().dest_qpn() == shared.qp.qpn() {
            shared.sender.set_scope_id(route.scope_id);
            shared.qp.handle_packet(shared.began.elapsed(), route, packet, &mut shared.buffer);
            shared.run();
            self.changed.notify_all();
        }
    }

    pub(crate) fn with_memory<T>(&self, action: impl FnOnce(&mut [u8]) -> T) -> T {
        action(&mut self.lock().buffer.memory)
    }

    /// What the peer needs to read or write some of our memory.
    pub(crate) fn offer(&self, range: &Range<usize>) -> Reth {
        let span = self.lock().buffer.span(range.clone());
        Reth::new(span.address, span.key, span.len)
    }

    /// Waits for the peer's next SEND.
    pub(crate) fn receive(&self) -> io::Result<Vec<u8>> {
        let (mut shared, completion) = self.wait_for(Completion::is_receive)?;
        shared.post_receive();
        Ok(shared.buffer.memory[INBOX][..completion.len as usize].to_vec())
    }

    pub(crate) fn send(&self, message: &[u8]) -> io::Result<()> {
        self.complete(Operation::Send(Extra::None), Data::Inline(message.into()))
    }

    /// Writes as much of `bytes` as fits the peer's buffer.
    pub(crate) fn write(&self, to: &Reth, bytes: &[u8]) -> io::Result<()> {
        let bytes = &bytes[..bytes.len().min(to.dma_len() as usize)];
        self.complete(
            Operation::Write { address: to.address(), key: to.rkey(), immediate: None },
            Data::Inline(bytes.into()),
        )
    }

    pub(crate) fn read(&self, from: &Reth) -> io::Result<Vec<u8>> {
        let range = 0..from.dma_len() as usize;
        if range.end > MAX_MESSAGE {
            return Err(io::Error::other(format!("the peer's buffer is over {MAX_MESSAGE} bytes")));
        }
        let span = self.lock().buffer.span(range.clone());
        self.complete(
            Operation::Read { address: from.address(), key: from.rkey() },
            Data::Spans(vec![span]),
        )?;
        Ok(self.with_memory(|memory| memory[range].to_vec()))
    }

    fn complete(&self, operation: Operation, data: Data) -> io::Result<()> {
        self.lock()
            .qp
            .post(Request::new(0, operation, data))
            .map_err(|denied| io::Error::other(denied.0))?;
        self.wait_for(|completion| !completion.is_receive()).map(drop)
    }

    /// The waiting thread also serves the QP's timer.
    fn wait_for(
        &self,
        is_it: impl Fn(&Completion) -> bool,
    ) -> io::Result<(MutexGuard<'_, Shared>, Completion)> {
        let mut shared = self.lock();
        loop {
            shared.run();
            let completions = &mut shared.buffer.completions;
            match completions.iter().position(&is_it).and_then(|at| completions.remove(at)) {
                Some(completion @ Completion { status: Status::Success, .. }) => {
                    return Ok((shared, completion));
                }
                Some(Completion { status: Status::Flushed, .. }) => {
                    return Err(io::Error::new(
                        ErrorKind::NotConnected,
                        "the connection has ended",
                    ));
                }
                Some(Completion { status, .. }) => {
                    return Err(io::Error::other(format!("the work failed with {status:?}")));
                }
                None => {}
            }
            let left = shared
                .qp
                .deadline()
                .map_or(Duration::MAX, |due| due.saturating_sub(shared.began.elapsed()));
            shared = self.changed.wait_timeout(shared, left).expect(NO_PANIC).0;
        }
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().expect(NO_PANIC)
    }
}
