//! Turning the send queue into packets.

use alloc::borrow::Cow;
use core::time::Duration;

use rdma_mad::roce::Reth;

use super::{Requester, Timer, Work};
use crate::attributes::{Broken, Setting};
use crate::packet::{Extension, Sequence, Shape, Verb};
use crate::transfer::{BURST, gather};
use crate::work::Failure;
use crate::{Data, Destination, Extra, Host, Operation, Service, Status, Usage, Wait};

/// The most packets that are unacknowledged, and the most that one run sends.
const WINDOW: Sequence = 64;
/// A long message asks for an ACK this often, so that the window keeps moving.
const PACKETS_PER_ACK: Sequence = 16;

impl Requester {
    /// Gives `true` if it stopped only because it has sent enough for one run.
    pub(crate) fn run(
        &mut self,
        setting: &Setting,
        now: Duration,
        may_begin: bool,
        host: &mut impl Host,
    ) -> Result<bool, Broken> {
        match self.timer {
            Timer::Rnr(due) if now < due => return Ok(false),
            Timer::Rnr(_) => self.timer = Timer::Idle,
            Timer::Ack(due) if due <= now => self.retry(setting, host)?,
            _ => {}
        }
        let start = self.next;
        while self.next < self.unacknowledged + WINDOW
            && self.may_send(setting, may_begin)
            && host.may_send()
        {
            let work = &mut self.queue[self.cursor];
            match send(setting, work, self.next, self.unacknowledged + WINDOW, host) {
                Ok(next) => self.next = next,
                Err(failure) => work.failure = Some(failure),
            }
            self.cursor += usize::from(work.failure.is_none() && self.next == work.end);
        }
        self.unsent = self.unsent.max(self.next);
        let timeout = setting.attributes.timeout;
        if setting.service != Service::Rc {
            self.unacknowledged = self.next;
        } else if self.timer == Timer::Idle && self.unacknowledged < self.next && timeout.get() != 0
        {
            self.timer = Timer::Ack(now + host.patience(Wait::Ack, timeout.duration()));
        }
        self.retire(host)?;
        Ok(setting.service != Service::Rc && self.next >= start + WINDOW)
    }

    fn may_send(&self, setting: &Setting, may_begin: bool) -> bool {
        let Some(work) = self.queue.get(self.cursor).filter(|work| work.failure.is_none()) else {
            return false;
        };
        let awaited = || {
            self.queue
                .range(..self.cursor)
                .filter(|work| work.request.operation.has_response())
                .count()
        };
        (work.is_begun || may_begin)
            && (!work.request.is_fenced || awaited() == 0)
            && (!work.request.operation.has_response()
                || awaited() < setting.attributes.max_rd_atomic.into())
    }
}

/// Sends some packets of `work`, from `next` up to `limit`. Gives the number that follows them.
fn send(
    setting: &Setting,
    work: &mut Work,
    next: Sequence,
    limit: Sequence,
    host: &mut impl Host,
) -> Result<Sequence, Failure> {
    if !core::mem::replace(&mut work.is_begun, true) {
        begin(work, host)?;
    }
    let offset = (next - work.first) as u32 * setting.mtu;
    let mut extension = Extension::default();
    let mut atomic = |address: u64, key: u32, swap_or_add: u64, compare: u64| {
        extension
            .push(&address.to_be_bytes())
            .push(&key.to_be_bytes())
            .push(&swap_or_add.to_be_bytes())
            .push(&compare.to_be_bytes());
    };
    let (verb, data) = match work.request.operation {
        _ if next == work.end => return Ok(next),
        Operation::CompareSwap { address, key, compare, swap } => {
            atomic(address, key, swap, compare);
            (Verb::CompareSwap, Cow::default())
        }
        Operation::FetchAdd { address, key, add } => {
            atomic(address, key, add, 0);
            (Verb::FetchAdd, Cow::default())
        }
        // A retry asks only for what is still missing.
        Operation::Read { address, key } => {
            extension.push(
                Reth::new(address.wrapping_add(offset.into()), key, work.len - offset).as_bytes(),
            );
            (Verb::Read, Cow::default())
        }
        Operation::AtomicWrite { address, key } => {
            extension.push(Reth::new(address, key, work.len).as_bytes());
            (Verb::AtomicWrite, bytes_of(work, 0, work.len, host)?)
        }
        _ => return send_data(setting, work, next, limit, host),
    };
    let attributes = &setting.attributes;
    let mut bth = Shape::only(verb).bth(setting.service, attributes.dest_qp_num, next);
    bth.set_ack_requested(true);
    host.transmit(&extension.packet(attributes, &attributes.path, bth, &data));
    Ok(work.end)
}

/// Carries out local work, and checks a message's memory before any of it is sent. As on an adapter,
/// the memory of a READ or an atomic is first touched when the peer has answered.
fn begin(work: &Work, host: &mut impl Host) -> Result<(), Failure> {
    match work.request.operation {
        Operation::Invalidate { key } => host.invalidate(key).map_err(Status::WindowBind.denied()),
        Operation::Bind(bind) => host.bind(&bind).map_err(Status::WindowBind.denied()),
        Operation::Send(_) | Operation::Write { .. } | Operation::AtomicWrite { .. } => {
            let mut spans = work.request.data.spans().iter().filter(|span| span.len > 0);
            spans
                .try_for_each(|span| host.check(*span, Usage::LocalRead))
                .map_err(Status::LocalProtection.denied())
        }
        _ => Ok(()),
    }
}

fn bytes_of<'a>(
    work: &'a Work,
    offset: u32,
    len: u32,
    host: &mut impl Host,
) -> Result<Cow<'a, [u8]>, Failure> {
    match &work.request.data {
        Data::Inline(bytes) => Ok(bytes[offset as usize..][..len as usize].into()),
        Data::Spans(spans) => gather(host, spans, Usage::LocalRead, offset, len)
            .map(Cow::Owned)
            .map_err(Status::LocalProtection.denied()),
    }
}

/// As [`send`], for a SEND or a WRITE.
fn send_data(
    setting: &Setting,
    work: &Work,
    next: Sequence,
    limit: Sequence,
    host: &mut impl Host,
) -> Result<Sequence, Failure> {
    let Setting { service, qpn, mtu, attributes } = setting;
    let end = work.end.min(limit).min(next + Sequence::from(BURST / mtu));
    let offset = (next - work.first) as u32 * mtu;
    let bytes = bytes_of(work, offset, ((end - next) as u32 * mtu).min(work.len - offset), host)?;
    let (verb, extra, reth) = match work.request.operation {
        Operation::Write { address, key, immediate } => (
            Verb::Write,
            immediate.map_or(Extra::None, Extra::Immediate),
            Some(Reth::new(address, key, work.len)),
        ),
        Operation::Send(extra) => (Verb::Send, extra, None),
        _ => unreachable!("other work has one packet, or none"),
    };
    let connected =
        Destination { path: attributes.path, qpn: attributes.dest_qp_num, qkey: attributes.qkey };
    let to = work.request.destination.filter(|_| *service == Service::Ud).unwrap_or(connected);
    let mut chunks = bytes.chunks(*mtu as usize);
    for sequence in next..end {
        let (is_first, is_last) = (sequence == work.first, sequence + 1 == work.end);
        let shape =
            Shape { verb, is_first, is_last, extra: if is_last { extra } else { Extra::None } };
        let mut extension = Extension::default();
        if *service == Service::Ud {
            let qkey = if to.qkey.get() >> 31 == 1 { attributes.qkey } else { to.qkey };
            extension.push(&qkey.get().to_be_bytes()).push(&qpn.get().to_be_bytes());
        }
        if let Some(reth) = reth.filter(|_| is_first) {
            extension.push(reth.as_bytes());
        }
        let mut bth = shape.bth(*service, to.qpn, sequence);
        bth.set_solicited(
            is_last && work.request.is_solicited && (verb == Verb::Send || extra != Extra::None),
        )
        .set_ack_requested(
            *service == Service::Rc
                && (is_last || (sequence + 1 - work.first).is_multiple_of(PACKETS_PER_ACK)),
        );
        let data = chunks.next().unwrap_or_default();
        host.transmit(&extension.push_extra(shape.extra).packet(attributes, &to.path, bth, data));
    }
    Ok(end)
}
