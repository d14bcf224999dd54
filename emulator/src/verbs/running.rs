//! Giving the QPs their packets and their turns.

use std::collections::VecDeque;
use std::time::Duration;

use rdma_cep::Qpn;
use rdma_cep::mad::Route;
use rdma_cep::mad::roce::DataPacket;
use rdma_qp::State;
use rustc_hash::FxHashMap;

use super::Verbs;
use super::happening::{CqKey, Happening};
use super::queues::{DeviceKey, Network, Pace, QpHost};

/// How often completions that wait for their CQ's ring are tried again.
const STALL_PAUSE: Duration = Duration::from_millis(2);
/// Packets that have had no answer for this long no longer count as in flight, so that QPs whose peers
/// have died do not hold up the others.
const FLIGHT_TIME: Duration = Duration::from_millis(100);
/// Under `--strict`, most work waits up to the first of these, and one batch in 64 up to the second.
const DELAYS: [Duration; 2] = [Duration::from_micros(30), Duration::from_millis(1)];
/// The opcodes of RC that answer a request.
const RESPONSES: std::ops::RangeInclusive<u8> = 0x0d..=0x12;

/// Bounds the packets that all QPs together have in flight, so that they do not flood the peer's socket.
#[derive(Default)]
pub(super) struct Window {
    size: Option<u64>,
    total: u64,
    /// Each QP's packets that count, and until when they do.
    flights: FxHashMap<Qpn, (u64, Duration)>,
    /// The QPs that wait for room, in order. Each is here once.
    waiting: VecDeque<Qpn>,
    is_waiting: rustc_hash::FxHashSet<Qpn>,
}

impl Window {
    pub(super) fn new(size: Option<u64>) -> Self {
        Self { size, ..Self::default() }
    }

    fn has_room(&self) -> bool {
        self.size.is_none_or(|size| self.total < size)
    }

    /// Counts the packets that a QP now has in flight.
    pub(super) fn note(&mut self, now: Duration, qpn: Qpn, packets: u64) {
        if self.size.is_none() {
            return;
        }
        let old = match packets {
            0 => self.flights.remove(&qpn),
            _ => self.flights.insert(qpn, (packets, now + FLIGHT_TIME)),
        };
        self.total = self.total + packets - old.map_or(0, |(packets, _)| packets);
    }

    /// When a QP that waits may have room.
    fn deadline(&self) -> Option<Duration> {
        self.waiting.front()?;
        if self.has_room() {
            Some(Duration::ZERO)
        } else {
            self.flights.values().map(|(_, end)| *end).min()
        }
    }

    fn next(&mut self, now: Duration) -> Option<Qpn> {
        if !self.waiting.is_empty() && !self.has_room() {
            self.flights.retain(|_, (_, end)| now < *end);
            self.total = self.flights.values().map(|(packets, _)| packets).sum();
        }
        let qpn = self.has_room().then(|| self.waiting.pop_front())??;
        self.is_waiting.remove(&qpn);
        Some(qpn)
    }
}

impl Verbs {
    pub(super) fn schedule(&mut self, qpn: Qpn, due: Option<Duration>) {
        let Some(pair) = self.qps.get_mut(&qpn) else { return };
        if let Some(old) = std::mem::replace(&mut pair.due, due) {
            self.due.remove(&(old, qpn));
        }
        self.due.extend(due.map(|due| (due, qpn)));
    }

    /// Makes a QP run soon. One that is already waiting for its turn keeps its place.
    pub(super) fn wake(&mut self, now: Duration, qpn: Qpn) {
        if self.qps.get(&qpn).is_some_and(|pair| pair.due.is_none_or(|due| now < due)) {
            self.schedule(qpn, Some(now));
        }
    }

    /// When [`run_next`](Self::run_next) has work.
    pub fn deadline(&self) -> Option<Duration> {
        let of_cqs = self.common.stalled.first().map(|_| self.last_flush + STALL_PAUSE);
        [self.due.first().map(|&(due, _)| due), self.window.deadline(), of_cqs]
            .into_iter()
            .flatten()
            .min()
    }

    /// A time scale shortens only the waits that are for the network, and never one for a program.
    pub(super) fn pace_of(&self, qpn: Qpn, may_send: bool) -> Pace {
        let (peer, scale) = (self.qps[&qpn].peer(), self.time_scale);
        let is_starting = |peer| self.qps.get(peer).is_some_and(|it| it.qp.state() == State::Init);
        let of_acks = if scale < 1.0 && is_starting(&peer) { 1.0 } else { scale };
        Pace { may_send, scales: [of_acks, scale.max(1.0)], peer }
    }

    /// Gives one QP that is due its turn. Gives `false` if none is.
    pub fn run_next(&mut self, now: Duration, network: &mut impl Network) -> bool {
        self.last_time = now;
        if !self.common.stalled.is_empty() && self.last_flush + STALL_PAUSE <= now {
            self.flush_stalled(now);
        }
        if let Some(qpn) = self.window.next(now) {
            self.run(now, qpn, true, network);
        } else if let Some(&(_, qpn)) = self.due.first().filter(|(due, _)| *due <= now) {
            self.run(now, qpn, self.window.has_room() && self.window.waiting.is_empty(), network);
        } else {
            return false;
        }
        true
    }

    fn run(&mut self, now: Duration, qpn: Qpn, has_room: bool, network: &mut impl Network) {
        let Some(pair) = self.qps.get_mut(&qpn) else { return };
        pair.delayed_until.take_if(|until| *until <= now);
        let is_delayed = pair.delayed_until.is_some();
        let pace = self.pace_of(qpn, has_room && !is_delayed);
        let pair = self.qps.get_mut(&qpn).expect("it has just been found");
        if !self.common.loans.all.contains_key(&qpn) {
            pair.take_requests(&self.devices[pair.queues.device].description, &mut self.common);
        }
        let in_flight = pair.qp.packets_in_flight();
        let (has_more, was_held) = pair.run(now, pace, &mut self.common, network);
        // A QP with more to send is queued again at `now`, so that runnable QPs take turns.
        let due = if has_more { Some(now) } else { pair.deadline(now) };
        if pair.qp.packets_in_flight() != in_flight {
            self.window.note(now, qpn, pair.qp.packets_in_flight());
        }
        if was_held && !is_delayed && self.window.is_waiting.insert(qpn) {
            self.window.waiting.push_back(qpn);
        }
        let (has_failed, is_idle) = (pair.qp.state() == State::Error, pair.qp.has_no_work());
        self.schedule(qpn, due);
        if has_failed {
            self.recall_both_ways(qpn);
        } else if self.lends && is_idle {
            self.candidates.push(qpn);
        }
        self.settle_evictions();
    }

    fn flush_stalled(&mut self, now: Duration) {
        self.last_flush = now;
        let loans = &mut self.common.loans;
        self.common.stalled.retain(|cq| {
            cq.upgrade().is_some_and(|cq| {
                cq.flush(loans);
                cq.has_waiting()
            })
        });
        self.settle_evictions();
    }

    /// Gives a packet to its QP on `device`, or with no device to each member of its multicast group.
    pub fn handle_packet(
        &mut self,
        now: Duration,
        device: Option<DeviceKey>,
        route: &Route,
        packet: &DataPacket<'_>,
        network: &mut impl Network,
    ) {
        self.last_time = now;
        let qpn = packet.bth().dest_qpn();
        if qpn != Qpn::MAX {
            return self.deliver(now, qpn, |own| Some(own) == device, route, packet, network);
        }
        let group = route.local_gid.octets();
        let members = self.groups.range((group, Qpn::default())..=(group, Qpn::MAX));
        for (_, qpn) in members.copied().collect::<Vec<_>>() {
            self.deliver(now, qpn, |_| true, route, packet, network);
        }
    }

    fn deliver(
        &mut self,
        now: Duration,
        qpn: Qpn,
        is_on: impl Fn(DeviceKey) -> bool,
        route: &Route,
        packet: &DataPacket<'_>,
        network: &mut impl Network,
    ) {
        let device = self.qps.get(&qpn).map(|pair| pair.queues.device);
        if !device.is_some_and(|key| is_on(key) && self.devices[key].description.is_up) {
            return;
        }
        let pace = self.pace_of(qpn, true);
        let pair = self.qps.get_mut(&qpn).expect("it has just been found");
        let mut host = QpHost::new(&mut pair.queues, &mut self.common, network, pace);
        let takes_request = !RESPONSES.contains(&packet.bth().opcode().get());
        host.takes_request = takes_request;
        pair.qp.handle_packet(now, route, packet, &mut host);
        if !takes_request {
            self.window.note(now, qpn, pair.qp.packets_in_flight());
        }
        if pair.qp.state() == State::Error {
            self.recall_both_ways(qpn);
        }
        self.wake(now, qpn);
        self.settle_evictions();
    }

    /// Under `--strict`: lets what has been posted to a QP wait for a moment that the seed decides.
    pub(super) fn delay_if_strict(&mut self, now: Duration, qpn: Qpn) {
        let Some(random) = &mut self.delays else { return };
        let longest = DELAYS[usize::from(random.u8(..64) == 0)];
        let pair = self.qps.get_mut(&qpn).expect("a context lists only QPs that exist");
        pair.delayed_until.get_or_insert(now + longest.mul_f64(random.f64()));
        self.delayed.insert(qpn);
    }

    /// Under `--strict`: makes all work that waits for its moment due. This comes just before a CQ is
    /// armed, since a completion then raises no event.
    pub fn hurry(&mut self, now: Duration) {
        for qpn in std::mem::take(&mut self.delayed) {
            if self.qps.get_mut(&qpn).is_some_and(|pair| pair.delayed_until.take().is_some()) {
                self.wake(now, qpn);
            }
        }
    }

    /// Under `--strict`: frees the slots whose completions have been polled.
    pub(super) fn take_polled(&mut self, (channel, handle): CqKey, told: u32) {
        let Some(cq) = self.contexts.get(&channel).and_then(|it| it.cqs.get(handle as usize))
        else {
            return;
        };
        for slots in cq.take_polled(told) {
            if let Some(pair) =
                self.qps.get_mut(&slots.qpn).filter(|it| it.queues.resets == slots.resets)
            {
                pair.queues.sends.work().discard(slots.count);
                pair.queues.sends_taken -= slots.count;
                self.common
                    .happenings
                    .push(Happening::Reaped { qpn: slots.qpn, count: slots.count });
            }
        }
    }
}
