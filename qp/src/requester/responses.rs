//! What ACKs, NAKs and responses mean for the send queue.

use alloc::format;
use core::time::Duration;

use rdma_mad::RetryCount;
use rdma_mad::roce::{Aeth, DataPacket};

use super::{Requester, Timer};
use crate::attributes::{Broken, Setting};
use crate::packet::{RNR_NAK, Sequence, Shape, Verb, field, rnr_delay, sequence_near};
use crate::work::Failure;
use crate::{Host, Notice, Operation, Status, Usage, Wait};

impl Requester {
    pub(crate) fn on_response(
        &mut self,
        setting: &Setting,
        now: Duration,
        shape: Shape,
        packet: &DataPacket<'_>,
        host: &mut impl Host,
    ) -> Result<(), Broken> {
        let sequence = sequence_near(self.unacknowledged, packet.bth().psn());
        if !(self.unacknowledged..self.unsent).contains(&sequence) {
            return Ok(());
        }
        let syndrome = packet.aeth().map_or(Aeth::ACK, Aeth::syndrome);
        // Any answer acknowledges what came before its packet, and an ACK that packet too.
        let is_ack = shape.verb == Verb::Ack && syndrome <= Aeth::ACK;
        let end = sequence + Sequence::from(is_ack);
        self.acknowledge_until(end, host)?;
        let is_fatal = syndrome > Aeth::NAK_SEQUENCE;
        if self.unacknowledged < end && !is_fatal {
            // The response to an earlier READ or atomic is missing.
            return self.note_gap(setting, host);
        }
        let refusal = |status: Status, why| {
            status.because(format!("the peer's QP {} {why}", setting.attributes.dest_qp_num))
        };
        let failure = match syndrome {
            _ if is_ack => return Ok(()),
            ..=Aeth::ACK => match self.take_response(setting, shape.verb, packet, host) {
                Ok(()) => return self.advance(sequence + 1, host),
                Err(failure) => failure,
            },
            RNR_NAK..0x40 if matches!(self.timer, Timer::Rnr(_)) => return Ok(()),
            RNR_NAK..0x40 if self.rnr_retries < setting.attributes.rnr_retry.get() => {
                self.rnr_retries += u8::from(setting.attributes.rnr_retry != RetryCount::MAX);
                self.go_back();
                // The peer is there, so earlier timeouts no longer count.
                self.retries = 0;
                self.timer = Timer::Rnr(now + host.patience(Wait::Receive, rnr_delay(syndrome)));
                host.notice(Notice::PeerNotReady);
                return Ok(());
            }
            RNR_NAK..0x40 => refusal(Status::RnrRetriesExceeded, "had no receive posted"),
            Aeth::NAK_SEQUENCE => return self.note_gap(setting, host),
            Aeth::NAK_INVALID => refusal(Status::RemoteInvalidRequest, "found the request invalid"),
            Aeth::NAK_ACCESS => refusal(Status::RemoteAccess, "refused access to its memory"),
            _ => refusal(Status::RemoteOperation, "could not carry out the request"),
        };
        self.fail(failure, host)
    }

    /// Only its own response acknowledges a READ or an atomic, so this stops at one.
    fn acknowledge_until(&mut self, end: Sequence, host: &mut impl Host) -> Result<(), Broken> {
        while self.unacknowledged < end
            && let Some(work) =
                self.queue.front().filter(|work| !work.request.operation.has_response())
        {
            self.advance(work.end.min(end), host)?;
        }
        Ok(())
    }

    fn advance(&mut self, unacknowledged: Sequence, host: &mut impl Host) -> Result<(), Broken> {
        (self.unacknowledged, self.timer) = (unacknowledged, Timer::Idle);
        (self.retries, self.rnr_retries, self.has_gone_back) = (0, 0, false);
        self.retire(host)?;
        if self.next <= unacknowledged {
            (self.next, self.cursor) = (unacknowledged, 0);
        }
        Ok(())
    }

    fn note_gap(&mut self, setting: &Setting, host: &mut impl Host) -> Result<(), Broken> {
        if self.has_gone_back { Ok(()) } else { self.retry(setting, host) }
    }

    /// Stores a response to the oldest work, whose next packet it is.
    fn take_response(
        &mut self,
        setting: &Setting,
        verb: Verb,
        packet: &DataPacket<'_>,
        host: &mut impl Host,
    ) -> Result<(), Failure> {
        let work = self.queue.front().expect("an unacknowledged packet has its work");
        let (left, result) = (work.len - self.response.len(), |at| {
            u64::from_be_bytes(field(packet, at)).to_ne_bytes()
        });
        let (bytes, is_last) = match (work.request.operation, verb) {
            (Operation::Read { .. }, Verb::ReadResponse)
                if packet.data().len() == left.min(setting.mtu) as usize =>
            {
                (packet.data(), left <= setting.mtu)
            }
            (Operation::CompareSwap { .. } | Operation::FetchAdd { .. }, Verb::AtomicAck) => {
                (&result(4)[..], true)
            }
            (Operation::AtomicWrite { .. }, Verb::ReadResponse) => return Ok(()),
            _ => {
                return Err(Status::BadResponse
                    .because("the response does not fit the request: compare the two path MTUs"));
            }
        };
        self.response
            .push(host, work.request.data.spans(), Usage::LocalWrite, bytes, is_last)
            .map_err(Status::LocalProtection.denied())
    }
}
