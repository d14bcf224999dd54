//! Following one side's PSNs: what was acknowledged, what was sent again, and what that cost.
//!
//! Nothing here takes a packet that the capture lacks for a fault. Only a repeat or a NAK shows one.

use std::time::Duration;

use rdma_cep::mad::Psn;
use rdma_cep::mad::roce::Aeth;

use crate::capture::Item;

/// A PSN that never wraps.
type Sequence = u64;

/// Where and when a packet was captured.
#[derive(Clone, Copy, Default)]
pub(in crate::explain) struct Moment {
    pub(in crate::explain) frame: u64,
    pub(in crate::explain) time: Duration,
}

impl Moment {
    pub(in crate::explain) fn of(item: &Item<'_>) -> Self {
        Self { frame: item.number, time: item.time.unwrap_or_default() }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) psn: Psn,
    /// How many PSNs it uses, which is more than one only for a READ.
    pub(super) span: u32,
    /// The data of the largest packet that it or its response takes.
    pub(super) size: u32,
    pub(super) has_response: bool,
}

/// The wait for one packet, which has been repeated or refused.
#[derive(Clone, Copy)]
pub(super) struct Stall {
    pub(super) frame: u64,
    sequence: Sequence,
    since: Duration,
    /// As far as the capture shows.
    pub(super) time: Duration,
    pub(super) tries: u32,
    /// The NAK that it last drew.
    pub(super) syndrome: Option<u8>,
    pub(super) request: Option<Request>,
}

impl Stall {
    pub(super) fn psn(&self) -> Psn {
        Psn::masked(self.sequence as u32)
    }

    pub(super) fn is_rnr(&self) -> bool {
        self.syndrome.is_some_and(|syndrome| syndrome < 0x40)
    }
}

/// How often something happened, from which frame on, and the time that it cost.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub(super) count: u32,
    pub(super) frame: u64,
    pub(super) cost: Duration,
}

impl Tally {
    fn add(&mut self, frame: u64) {
        if self.count == 0 {
            self.frame = frame;
        }
        self.count = self.count.saturating_add(1);
    }
}

#[derive(Default)]
pub(super) struct Progress {
    /// One past the highest PSN that was sent, or 0 before the first.
    end: Sequence,
    /// All before this is acknowledged.
    pub(super) acknowledged: Sequence,
    /// Bit `n` says that the capture has not had the PSN `end - 1 - n`.
    missing: u128,
    /// An RNR NAK has asked for all before this again.
    asked_again: Sequence,
    last_time: Duration,
    largest_sent: (Sequence, u32),
    pub(super) largest_acknowledged: Option<u32>,
    pub(super) stall: Option<Stall>,
    pub(super) resent: Tally,
    /// Of those, the packets that the capture had seen acknowledged.
    pub(super) needless: u32,
    pub(super) gaps: Tally,
    pub(super) rnr: Tally,
    pub(super) out_of_order: u32,
}

impl Progress {
    fn sequence_of(&self, psn: Psn) -> Sequence {
        match self.end {
            0 => 1 << 32 | Sequence::from(psn.get()),
            end => end.wrapping_add_signed(
                ((psn.get().wrapping_sub(end as u32) << 8) as i32 >> 8).into(),
            ),
        }
    }

    /// Whether `psn` is one that a response could be for.
    pub(super) fn awaits(&self, psn: Psn) -> bool {
        self.end != 0 && self.sequence_of(psn).abs_diff(self.end) <= 1 << 12
    }

    /// Notes that all before `end` has been sent, of which the capture had the last `seen`.
    fn reach(&mut self, end: Sequence, seen: u32) {
        let low_bits = |count: Sequence| {
            u128::MAX.checked_shl(count.min(128) as u32).map_or(u128::MAX, |it| !it)
        };
        let step = if self.end == 0 { 0 } else { end - self.end };
        let kept = self.missing.checked_shl(step.min(128) as u32).unwrap_or(0);
        (self.missing, self.end) = (kept | low_bits(step) & !low_bits(seen.into()), end);
    }

    pub(super) fn on_request(&mut self, at: Moment, request: Request) {
        // The parts of a ring buffer may have been joined in the wrong order.
        if at.time + Duration::from_secs(1) < self.last_time {
            (self.end, self.acknowledged, self.missing, self.stall) = (0, 0, 0, None);
        }
        let (sequence, before) =
            (self.sequence_of(request.psn), std::mem::replace(&mut self.last_time, at.time));
        if sequence >= self.end {
            self.reach(sequence + Sequence::from(request.span), request.span);
            if request.size > self.largest_sent.1 || self.largest_sent.0 < self.acknowledged.max(1)
            {
                self.largest_sent = (sequence, request.size);
            }
            return;
        }
        let bit = 1u128.checked_shl((self.end - 1 - sequence).min(128) as u32).unwrap_or(0);
        let is_first_sight = self.missing & bit != 0;
        self.missing &= !bit;
        let is_resent = !is_first_sight && sequence >= self.asked_again;
        self.out_of_order += u32::from(is_first_sight && self.stall.is_none());
        if is_resent {
            self.resent.add(at.frame);
        }
        match &mut self.stall {
            _ if sequence < self.acknowledged => self.needless += u32::from(is_resent),
            Some(stall) if stall.sequence == sequence => {
                (stall.tries, stall.request) = (stall.tries.saturating_add(1), Some(request));
                stall.time = at.time.saturating_sub(stall.since);
            }
            None if is_resent => {
                let (time, request) = (at.time.saturating_sub(before), Some(request));
                self.stall = Some(Stall {
                    frame: at.frame,
                    sequence,
                    since: before,
                    time,
                    tries: 2,
                    syndrome: None,
                    request,
                });
            }
            _ => {}
        }
    }

    /// Takes an ACK or a response, or a NAK that the sender can recover from.
    pub(super) fn on_response(&mut self, at: Moment, psn: Psn, nak: Option<u8>) {
        if self.end == 0 {
            return;
        }
        let sequence = self.sequence_of(psn);
        // A NAK acknowledges what came before its packet.
        self.acknowledge(at, sequence + Sequence::from(nak.is_none()));
        let Some(syndrome) = nak.filter(|_| sequence >= self.acknowledged) else { return };
        if syndrome == Aeth::NAK_SEQUENCE {
            self.gaps.add(at.frame);
        } else {
            self.rnr.add(at.frame);
            self.asked_again = self.end;
        }
        let new = Stall {
            frame: at.frame,
            sequence,
            since: at.time,
            time: Duration::ZERO,
            tries: 1,
            syndrome: nak,
            request: None,
        };
        let old = self.stall.filter(|stall| stall.sequence == sequence).unwrap_or(new);
        self.stall = Some(Stall {
            frame: at.frame,
            syndrome: nak,
            time: at.time.saturating_sub(old.since),
            ..old
        });
    }

    fn acknowledge(&mut self, at: Moment, end: Sequence) {
        if end > self.end {
            self.reach(end, 0);
        }
        self.acknowledged = self.acknowledged.max(end);
        if (1..self.acknowledged).contains(&self.largest_sent.0) {
            self.largest_acknowledged = self.largest_acknowledged.max(Some(self.largest_sent.1));
        }
        if let Some(stall) = self.stall.take_if(|stall| stall.sequence < end) {
            let tally = if stall.is_rnr() { &mut self.rnr } else { &mut self.resent };
            tally.cost = tally.cost.saturating_add(at.time.saturating_sub(stall.since));
        }
    }

    /// Whether the request that began at `psn` has been acknowledged.
    pub(super) fn has_passed(&self, psn: Psn) -> bool {
        self.sequence_of(psn) < self.acknowledged
    }
}
