//! Storing the packets of SENDs, WRITEs and datagrams.

use alloc::format;
use alloc::vec::Vec;

use rdma_mad::roce::{self, DataPacket, Flow};
use rdma_mad::{QKey, Qpn, Route};

use super::{Refusal, Responder, check};
use crate::attributes::Setting;
use crate::packet::{Shape, Verb, field, remote_span};
use crate::transfer::Sink;
use crate::work::Failure;
use crate::{Completion, Extra, Host, Kind, MAX_MESSAGE, Notice, Span, Status, Usage};

/// A receive of a datagram begins with this much room for its network header.
const GRH_LEN: usize = 40;

#[derive(Debug, Default)]
pub(super) struct Message {
    /// Where a WRITE goes. A SEND has none.
    target: Option<Span>,
    sink: Sink,
}

impl Responder {
    pub(super) fn take_data(
        &mut self,
        setting: &Setting,
        shape: Shape,
        packet: &DataPacket<'_>,
        host: &mut impl Host,
    ) -> Result<(), Refusal> {
        let (is_write, len) = (shape.verb == Verb::Write, packet.data().len() as u32);
        let invalid = |cause| Err(Status::RemoteInvalidRequest.because(cause).into());
        if self.message.as_ref().map(|message| message.target.is_some())
            != (!shape.is_first).then_some(is_write)
        {
            return invalid("a packet's opcode does not follow from the one before".into());
        }
        if len > setting.mtu || (len < setting.mtu && !shape.is_last) {
            return invalid(format!(
                "a packet has {len} bytes, and the path MTU is {}",
                setting.mtu
            ));
        }
        let target = (is_write && shape.is_first).then(|| remote_span(packet));
        let takes_receive = !is_write || shape.extra != Extra::None;
        if takes_receive {
            self.hold_receive(host)?;
        }
        target.map_or(Ok(()), |span| check(host, span, Usage::RemoteWrite))?;
        let mut message = self.message.take().unwrap_or(Message { target, sink: Sink::default() });
        match message.target {
            Some(span) => {
                let total = message.sink.len() + len;
                if total > span.len || (shape.is_last && total < span.len) {
                    return invalid(format!("a WRITE of {} bytes has brought {total}", span.len));
                }
                message
                    .sink
                    .push(host, &[span], Usage::RemoteWrite, packet.data(), shape.is_last)
                    .map_err(Status::RemoteAccess.denied())?;
            }
            None => self.fill_receive(&mut message.sink, packet.data(), shape.is_last, host)?,
        }
        if !shape.is_last {
            self.message = Some(message);
            return Ok(());
        }
        if let Extra::Invalidate(key) = shape.extra {
            host.invalidate(key).map_err(Status::WindowBind.denied())?;
        }
        if takes_receive {
            self.complete_receive(shape, packet, message.sink.len(), None, host)?;
        }
        host.notice(Notice::Served(message.sink.len()));
        Ok(())
    }

    pub(super) fn take_datagram(
        &mut self,
        setting: &Setting,
        route: &Route,
        shape: Shape,
        packet: &DataPacket<'_>,
        host: &mut impl Host,
    ) -> Result<(), Refusal> {
        let [qkey, source] = [0, 4].map(|at| u32::from_be_bytes(field(packet, at)));
        let (qkey, own) = (QKey::new(qkey), setting.attributes.qkey);
        if qkey != own {
            return Err(Status::RemoteInvalidRequest
                .because(format!("its Q_Key is {qkey}, and the QP's is {own}"))
                .into());
        }
        self.hold_receive(host)?;
        let (mut sink, len, room) = (Sink::default(), GRH_LEN + packet.data().len(), self.room());
        if len as u64 > room {
            let cause = format!(
                "with its {GRH_LEN} bytes of header it has {len}, and its receive has room for {room}"
            );
            return Err(Status::LocalLength.because(cause).into());
        }
        self.fill_receive(
            &mut sink,
            &[&network_header(route, packet), packet.data()].concat(),
            true,
            host,
        )?;
        self.complete_receive(shape, packet, sink.len(), Some(Qpn::masked(source)), host)?;
        host.notice(Notice::Served(packet.data().len() as u32));
        Ok(())
    }

    fn hold_receive(&mut self, host: &mut impl Host) -> Result<(), Refusal> {
        self.receive =
            Some(self.receive.take().or_else(|| host.next_receive()).ok_or(Refusal::NotReady)?);
        Ok(())
    }

    /// How many bytes the receive that is held can take.
    fn room(&self) -> u64 {
        let spans = self.receive.iter().flat_map(|receive| &receive.spans);
        spans.map(|span| u64::from(span.len)).sum::<u64>().min(MAX_MESSAGE.into())
    }

    fn fill_receive(
        &mut self,
        sink: &mut Sink,
        bytes: &[u8],
        is_last: bool,
        host: &mut impl Host,
    ) -> Result<(), Failure> {
        let (spans, room) =
            (&self.receive.as_ref().expect("a receive is held first").spans, self.room());
        if u64::from(sink.len()) + bytes.len() as u64 > room {
            return Err(Status::LocalLength
                .because(format!("the message is longer than the {room} bytes of its receive")));
        }
        sink.push(host, spans, Usage::LocalWrite, bytes, is_last)
            .map_err(Status::LocalProtection.denied())
    }

    fn complete_receive(
        &mut self,
        shape: Shape,
        packet: &DataPacket<'_>,
        len: u32,
        source: Option<Qpn>,
        host: &mut impl Host,
    ) -> Result<(), Failure> {
        if !host.has_room_for_receive() {
            return Err(Status::LocalOperation.because("the receive's CQ is full"));
        }
        let id = self.receive.take().expect("a receive is held first").id;
        let kind = if shape.verb == Verb::Write { Kind::ReceiveOfWrite } else { Kind::Receive };
        let is_solicited = packet.bth().solicited();
        host.complete(Completion {
            len,
            extra: shape.extra,
            source,
            is_solicited,
            ..Completion::new(id, kind, Status::Success)
        });
        Ok(())
    }
}

/// The packet's IP header, at the end of 40 bytes. Programs make an address handle for their answer from it.
fn network_header(route: &Route, packet: &DataPacket<'_>) -> [u8; GRH_LEN] {
    let (mut header, mut whole) = ([0; GRH_LEN], Vec::new());
    if let Ok(flow) = Flow::along(&route.reversed(), roce::PORT, roce::PORT) {
        flow.write_packet(packet.as_bytes(), 0, &mut whole);
        let len = if route.local_gid.ip().is_ipv4() { 20 } else { GRH_LEN };
        header[GRH_LEN - len..].copy_from_slice(&whole[..len]);
    }
    header
}
