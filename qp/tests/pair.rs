//! Two QPs on a virtual clock, over a network that loses, reorders and repeats.

use std::time::Duration;

use rdma_mad::roce::DataPacket;
use rdma_mad::{Mtu, Psn, QKey, Qpn, RetryCount, RnrTimer, Route, TimeExponent};
use rdma_qp::{
    Attributes, Buffer, Data, Destination, Extra, Kind, Operation, Qp, Receive, Request, Service,
    Span, State, Status,
};

const KEY: u32 = 0x1234;
const MEMORY: usize = 1 << 20;

struct Side {
    qp: Qp,
    host: Buffer,
    route: Route,
}

struct Pair {
    sides: [Side; 2],
    now: Duration,
    random: fastrand::Rng,
    /// The chance of each of loss, delay and repetition, in percent.
    trouble: u8,
    in_flight: Vec<(Duration, usize, Vec<u8>)>,
    carried: usize,
}

impl Pair {
    /// The PSNs wrap after a few packets.
    fn new(service: Service, adjust: impl Fn(&mut Attributes)) -> Self {
        let sides = [0, 1].map(|own: u8| {
            let route = Route::ip([192, 0, 2, own + 1].into(), [192, 0, 2, 2 - own].into());
            let (mut qp, mut host) =
                (Qp::new(service, Qpn::masked(17 + u32::from(own))), Buffer::new(MEMORY, KEY));
            *qp.attributes_mut() = Attributes {
                path: route.path(),
                path_mtu: Mtu::BYTES_1024,
                dest_qp_num: Qpn::masked(18 - u32::from(own)),
                rq_psn: Psn::masked(0xff_fff0),
                sq_psn: Psn::masked(0xff_fff0),
                max_rd_atomic: 4,
                max_dest_rd_atomic: 4,
                min_rnr_timer: RnrTimer::masked(12),
                timeout: TimeExponent::masked(10),
                retry_cnt: RetryCount::MAX,
                rnr_retry: RetryCount::MAX,
                ..Attributes::default()
            };
            adjust(qp.attributes_mut());
            [State::Init, State::ReadyToReceive, State::ReadyToSend]
                .into_iter()
                .for_each(|state| qp.set_state(state, &mut host));
            Side { qp, host, route }
        });
        Self {
            sides,
            now: Duration::ZERO,
            random: fastrand::Rng::with_seed(0),
            trouble: 0,
            in_flight: Vec::new(),
            carried: 0,
        }
    }

    fn post(&mut self, operation: Operation, range: std::ops::Range<usize>) {
        let data = Data::Spans(vec![self.sides[0].host.span(range)]);
        self.sides[0].qp.post(Request::new(0, operation, data)).unwrap();
    }

    fn expect_message(&mut self, range: std::ops::Range<usize>) {
        let host = &mut self.sides[1].host;
        host.receives.push_back(Receive { id: 0, spans: vec![host.span(range)] });
    }

    /// Runs until nothing is left to do, or `limit` has passed.
    fn run_for(&mut self, limit: Duration) {
        let end = self.now + limit;
        loop {
            for (index, side) in self.sides.iter_mut().enumerate() {
                while side.qp.run(self.now, &mut side.host) {}
                for packet in side.host.packets.drain(..) {
                    self.carried += 1;
                    let [is_lost, is_late, is_repeated] =
                        [(); 3].map(|()| self.random.u8(..100) < self.trouble);
                    let delay =
                        Duration::from_micros(if is_late { self.random.u64(10..200) } else { 10 });
                    let copies =
                        usize::from(!is_lost) + usize::from(is_repeated && self.trouble < 100);
                    self.in_flight.extend(
                        (1..=copies).map(|copy| {
                            (self.now + delay * copy as u32, 1 - index, packet.clone())
                        }),
                    );
                }
            }
            self.in_flight.sort_by_key(|packet| packet.0);
            let timers = self.sides.iter().filter_map(|side| side.qp.deadline());
            let Some(next) = timers
                .chain(self.in_flight.first().map(|packet| packet.0))
                .min()
                .filter(|next| *next <= end)
            else {
                return;
            };
            self.now = next;
            for (_, to, bytes) in
                self.in_flight.drain(..self.in_flight.partition_point(|packet| packet.0 <= next))
            {
                let Side { qp, host, route } = &mut self.sides[to];
                qp.handle_packet(next, route, &DataPacket::parse(&bytes).unwrap(), host);
            }
        }
    }

    fn statuses(&mut self) -> [Vec<Status>; 2] {
        self.run_for(Duration::from_secs(10));
        self.sides
            .each_mut()
            .map(|side| side.host.completions.drain(..).map(|it| it.status).collect())
    }
}

const SEND: Operation = Operation::Send(Extra::None);

fn write(address: u64) -> Operation {
    Operation::Write { address, key: KEY, immediate: None }
}

#[test]
fn every_operation_happens_once_and_in_order_under_loss_reordering_and_duplication() {
    const SLOT: usize = 1 << 14;
    for seed in 0..300 {
        let mut pair = Pair::new(Service::Rc, |_| {});
        (pair.random, pair.trouble) =
            (fastrand::Rng::with_seed(seed), [0, 2, 10][seed as usize % 3]);
        pair.sides.iter_mut().for_each(|side| pair.random.fill(&mut side.host.memory[8..]));
        let [mut ours, mut theirs] = pair.sides.each_ref().map(|side| side.host.memory.clone());
        let (mut kinds, mut received, mut counter) = (Vec::new(), Vec::new(), 0u64);
        for at in (SLOT..MEMORY).step_by(SLOT) {
            let longest = [1, 1025, SLOT][pair.random.usize(..3)];
            let (mut range, address, key) =
                (at..at + pair.random.usize(..=longest), at as u64, KEY);
            let immediate = (at as u32).to_be_bytes();
            let (operation, kind) = match pair.random.u8(..6) {
                0 => (Operation::Send(Extra::Immediate(immediate)), Kind::Send),
                1 => (write(address), Kind::Write),
                2 => (Operation::Write { address, key, immediate: Some(immediate) }, Kind::Write),
                3 => (Operation::Read { address, key }, Kind::Read),
                4 => (Operation::FetchAdd { address: 0, key, add: 1 }, Kind::FetchAdd),
                _ => (
                    Operation::CompareSwap { address: 0, key, compare: counter, swap: counter + 1 },
                    Kind::CompareSwap,
                ),
            };
            match kind {
                Kind::Send | Kind::Write => {
                    theirs[range.clone()].copy_from_slice(&ours[range.clone()])
                }
                Kind::Read => ours[range.clone()].copy_from_slice(&theirs[range.clone()]),
                _ => {
                    range = at..at + 8;
                    ours[range.clone()].copy_from_slice(&counter.to_ne_bytes());
                    counter += 1;
                }
            }
            if matches!(operation, Operation::Send(_) | Operation::Write { immediate: Some(_), .. })
            {
                received.push((at, range.len() as u32, Extra::Immediate(immediate)));
            }
            kinds.push((kind, Status::Success));
            pair.post(operation, range);
        }
        // Each receive comes late, so that RNR NAKs are among the trouble.
        for &(at, ..) in &received {
            pair.run_for(Duration::from_millis(1));
            pair.expect_message(at..at + SLOT);
        }
        pair.run_for(Duration::from_secs(10));
        theirs[..8].copy_from_slice(&counter.to_ne_bytes());
        let [sender, recipient] = pair.sides.map(|side| side.host);
        assert_eq!(
            sender.completions.iter().map(|it| (it.kind, it.status)).collect::<Vec<_>>(),
            kinds,
            "seed {seed}"
        );
        assert!(
            recipient
                .completions
                .iter()
                .map(|it| (it.len, it.extra))
                .eq(received.iter().map(|it| (it.1, it.2))),
            "seed {seed}"
        );
        assert!(sender.memory == ours && recipient.memory == theirs, "seed {seed}");
    }
}

#[test]
fn a_message_longer_than_the_window_is_sent_once_on_a_clean_link() {
    for operation in [write(0), Operation::Read { address: 0, key: KEY }] {
        let mut pair = Pair::new(Service::Rc, |_| {});
        pair.post(operation, 0..MEMORY);
        assert_eq!(pair.statuses(), [vec![Status::Success], vec![]]);
        assert!((1025..=1024 + 64).contains(&pair.carried), "{}", pair.carried);
    }
}

#[test]
fn silence_uses_up_the_retries_and_flushes_the_rest() {
    let mut pair =
        Pair::new(Service::Rc, |attributes| attributes.retry_cnt = RetryCount::masked(2));
    pair.trouble = 100;
    (0..2).for_each(|_| pair.post(SEND, 0..1));
    assert_eq!(pair.statuses(), [vec![Status::RetriesExceeded, Status::Flushed], vec![]]);
    assert_eq!((pair.carried, pair.sides[0].qp.state()), (2 * 3, State::Error));
}

#[test]
fn a_missing_receive_uses_up_the_rnr_retries_at_the_responders_pace() {
    let mut pair =
        Pair::new(Service::Rc, |attributes| attributes.rnr_retry = RetryCount::masked(3));
    pair.post(SEND, 0..1);
    assert_eq!(pair.statuses(), [vec![Status::RnrRetriesExceeded], vec![]]);
    assert_eq!(pair.now, Duration::from_micros(3 * 640 + 8 * 10));
}

#[test]
fn a_refused_request_fails_in_its_turn_and_touches_no_memory() {
    let cases = [
        (write(MEMORY as u64 - 1), Status::RemoteAccess),
        (Operation::Read { address: 0, key: KEY + 1 }, Status::RemoteAccess),
        (Operation::FetchAdd { address: 4, key: KEY, add: 1 }, Status::RemoteInvalidRequest),
        (Operation::Malformed, Status::LocalOperation),
    ];
    for (operation, status) in cases {
        let mut pair = Pair::new(Service::Rc, |_| {});
        pair.sides[0].host.memory.fill(1);
        pair.post(Operation::Read { address: 0, key: KEY }, 8..200_000);
        pair.post(operation, 0..8);
        pair.post(write(0), 0..8);
        assert_eq!(pair.statuses()[0], [Status::Success, status, Status::Flushed]);
        assert!(pair.sides[1].host.memory.iter().all(|byte| *byte == 0));
    }
}

#[test]
fn more_reads_than_the_responder_allows_break_the_connection() {
    let mut pair = Pair::new(Service::Rc, |attributes| attributes.max_dest_rd_atomic = 1);
    (0..2).for_each(|_| pair.post(Operation::Read { address: 0, key: KEY }, 0..8));
    assert_eq!(pair.statuses()[0], [Status::Success, Status::RemoteInvalidRequest]);
}

#[test]
fn a_connected_qp_takes_packets_only_from_its_peer() {
    let mut pair = Pair::new(Service::Uc, |_| {});
    pair.sides[1].route.remote_gid = std::net::IpAddr::from([192, 0, 2, 9]).into();
    pair.expect_message(0..8);
    pair.post(SEND, 0..8);
    assert_eq!(pair.statuses(), [vec![Status::Success], vec![]]);
}

#[test]
fn an_unreliable_message_arrives_whole_or_not_at_all() {
    let mut pair = Pair::new(Service::Uc, |_| {});
    pair.trouble = 5;
    for number in 0..200 {
        let range = number * 4000..(number + 1) * 4000;
        pair.sides[0].host.memory[range.clone()].fill(number as u8);
        pair.post(SEND, range.clone());
        pair.expect_message(range);
    }
    let [sent, received] = pair.statuses();
    assert!(sent == [Status::Success; 200] && (50..200).contains(&received.len()));
    assert!(
        pair.sides[1].host.memory.chunks(4000).take(received.len()).all(|it| it == [it[0]; 4000])
    );
}

#[test]
fn a_datagram_needs_the_key_and_follows_its_ip_header() {
    let mut pair = Pair::new(Service::Ud, |attributes| attributes.qkey = QKey::new(5));
    pair.expect_message(0..100);
    for (qkey, text) in [(6, b"wrong"), (5, b"right")] {
        let destination = Some(Destination {
            path: pair.sides[0].route.path(),
            qpn: Qpn::masked(18),
            qkey: QKey::new(qkey),
        });
        pair.sides[0]
            .qp
            .post(Request { destination, ..Request::new(0, SEND, Data::Inline(text.into())) })
            .unwrap();
    }
    pair.run_for(Duration::from_secs(1));
    let Buffer { memory, completions, .. } = &pair.sides[1].host;
    assert_eq!((completions[0].len, completions[0].source), (45, Some(Qpn::masked(17))));
    assert_eq!(&memory[32..45], b"\xc0\x00\x02\x01\xc0\x00\x02\x02right");
}

#[test]
fn a_draining_qp_begins_nothing_until_it_is_ready_again() {
    let mut pair = Pair::new(Service::Rc, |_| {});
    for (state, done) in [(State::SendQueueDrain, 0), (State::ReadyToSend, 2)] {
        let Side { qp, host, .. } = &mut pair.sides[0];
        qp.set_state(state, host);
        qp.post(Request::new(0, write(0), Data::Spans(vec![Span::default()]))).unwrap();
        assert_eq!(pair.statuses()[0].len(), done);
    }
}

impl Pair {
    /// Gives one side's packets to the other at once, which does not run.
    fn pass_on(&mut self, from: usize) {
        for bytes in std::mem::take(&mut self.sides[from].host.packets) {
            let Side { qp, host, route } = &mut self.sides[1 - from];
            qp.handle_packet(self.now, route, &DataPacket::parse(&bytes).unwrap(), host);
        }
    }

    fn run_once(&mut self, index: usize) {
        let Side { qp, host, .. } = &mut self.sides[index];
        qp.run(self.now, host);
    }
}

#[test]
fn a_message_is_acknowledged_even_if_its_recipient_then_ends_the_qp_at_once() {
    let mut pair = Pair::new(Service::Rc, |_| {});
    pair.expect_message(0..8);
    pair.post(SEND, 0..8);
    pair.run_once(0);
    pair.pass_on(0);
    let Side { qp, host, .. } = &mut pair.sides[1];
    qp.set_state(State::Error, host);
    assert_eq!(pair.statuses(), [[Status::Success], [Status::Success]]);
}

#[test]
fn a_refusal_does_not_send_all_of_an_earlier_read_at_once() {
    let mut pair = Pair::new(Service::Rc, |_| {});
    pair.post(Operation::Read { address: 0, key: KEY }, 0..MEMORY);
    pair.run_once(0);
    pair.pass_on(0);
    // This requester has no window, and so it already sends what follows the READ.
    let mut eager = Pair::new(Service::Rc, |attributes| attributes.sq_psn = Psn::masked(0x3f0));
    eager.post(write(MEMORY as u64), 0..8);
    eager.run_once(0);
    pair.sides[0].host.packets = std::mem::take(&mut eager.sides[0].host.packets);
    pair.pass_on(0);
    assert!(pair.sides[1].host.packets.len() < 1024 / 4);
    assert_eq!(pair.statuses()[0], [Status::Success]);
    assert_eq!(pair.sides[1].qp.state(), State::Error);
}

#[test]
fn failures_have_the_statuses_that_adapters_give() {
    let mut pair = Pair::new(Service::Rc, |_| {});
    pair.expect_message(0..7);
    pair.post(SEND, 0..8);
    assert_eq!(pair.statuses(), [[Status::RemoteInvalidRequest], [Status::LocalLength]]);

    let mut pair = Pair::new(Service::Rc, |_| {});
    pair.expect_message(MEMORY - 4..MEMORY + 4);
    pair.post(SEND, 0..8);
    assert_eq!(pair.statuses(), [[Status::RemoteOperation], [Status::LocalProtection]]);

    let mut pair = Pair::new(Service::Rc, |_| {});
    pair.post(Operation::FetchAdd { address: 0, key: KEY, add: 1 }, 0..9);
    assert_eq!(pair.statuses()[0], [Status::LocalLength]);
}

#[test]
fn an_atomic_with_a_bad_local_key_fails_after_the_peer_has_acted() {
    let mut pair = Pair::new(Service::Rc, |_| {});
    pair.post(Operation::FetchAdd { address: 0, key: KEY, add: 1 }, MEMORY..MEMORY + 8);
    assert_eq!(pair.statuses()[0], [Status::LocalProtection]);
    assert_eq!(pair.sides[1].host.memory[..8], 1u64.to_ne_bytes());
}

#[test]
fn retries_run_out_after_the_nominal_time() {
    let mut pair = Pair::new(Service::Rc, |_| {});
    pair.trouble = 100;
    pair.post(SEND, 0..1);
    assert_eq!(pair.statuses()[0], [Status::RetriesExceeded]);
    assert_eq!(pair.now, TimeExponent::masked(10).duration() * 8);
}

#[test]
fn an_opcode_that_the_responder_lacks_draws_a_nak() {
    const FLUSH: u8 = 0x1c;
    let mut pair = Pair::new(Service::Rc, |_| {});
    pair.post(write(0), 0..8);
    pair.run_once(0);
    pair.sides[0].host.packets[0][0] = FLUSH;
    assert_eq!(pair.statuses()[0], [Status::RemoteInvalidRequest]);
}

#[test]
fn a_late_copy_of_a_read_whose_region_has_gone_leaves_the_connection_alone() {
    let mut pair = Pair::new(Service::Rc, |_| {});
    pair.post(Operation::Read { address: 64, key: KEY }, 0..8);
    pair.run_once(0);
    let copy = pair.sides[0].host.packets[0].clone();
    assert_eq!(pair.statuses()[0], [Status::Success]);
    pair.sides[1].host.memory.truncate(64);
    pair.sides[0].host.packets.push_back(copy);
    pair.post(write(0), 0..8);
    assert_eq!(pair.statuses()[0], [Status::Success]);
}

#[test]
fn a_datagram_that_is_too_long_costs_only_its_receive() {
    let mut pair = Pair::new(Service::Ud, |_| {});
    let (path, qpn) = (pair.sides[0].route.path(), Qpn::masked(18));
    for room in [44, 45] {
        pair.expect_message(0..room);
        let destination = Some(Destination { path, qpn, qkey: QKey::default() });
        let request = Request::new(0, SEND, Data::Inline(b"hello".into()));
        pair.sides[0].qp.post(Request { destination, ..request }).unwrap();
    }
    assert_eq!(pair.statuses()[1], [Status::LocalLength, Status::Success]);
}
