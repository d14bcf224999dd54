//! The stack, on simulated time.

use rdma_cep::mad::{Kind, QpType, RejectReason};
use rdma_cep::stack::{Access, Dropped, Event, Limits, Remote, Status, Work};
use rdma_cep::{AcceptParams, ConnectParams, DisconnectReason, Outcome, Qpn, RejectParams};

use crate::pair::{CLIENT, Pair, SERVER, target};

const ALL: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE).union(Access::REMOTE_ATOMIC);

fn is_message(packet: &[u8], kind: Kind) -> bool {
    packet[28] == 0x64 && packet[65] == kind as u8
}

#[test]
fn every_operation_gives_the_right_bytes_under_loss_on_many_links() {
    let (mut pair, mut random) = (Pair::new(), fastrand::Rng::with_seed(1));
    let mut losses = fastrand::Rng::with_seed(2);
    pair.loses = Box::new(move |_| losses.u8(..20) == 0);
    let links: Vec<_> = (0..8).map(|_| pair.connect(&ConnectParams::default())).collect();
    let mut model = vec![0; 20_000];
    let key = pair.stacks[SERVER].register(model.clone(), ALL).unwrap();
    for _ in 0..400 {
        let [link, far] = links[random.usize(..links.len())];
        let (start, len) = (8 * random.usize(..1000), random.usize(..9000));
        let (at, mut data) = (Remote { address: start as u64, key }, vec![0; len]);
        random.fill(&mut data);
        let old = u64::from_ne_bytes(*model[start..].first_chunk().unwrap());
        let (work, expected, stored) = match random.u8(..5) {
            0 => {
                (Work::Write { to: at, data: data.clone(), immediate: None }, vec![], data.clone())
            }
            1 => (Work::Read { from: at, len: len as u32 }, model[start..][..len].to_vec(), vec![]),
            2 => (
                Work::FetchAdd { at, add: 3 },
                old.to_ne_bytes().into(),
                old.wrapping_add(3).to_ne_bytes().into(),
            ),
            3 => (
                Work::CompareSwap { at, compare: old, swap: 7 },
                old.to_ne_bytes().into(),
                7u64.to_ne_bytes().into(),
            ),
            _ => (Work::Send { data: data.clone(), immediate: Some(9) }, vec![], vec![]),
        };
        let sent = matches!(work, Work::Send { .. }).then_some((data, Some(9)));
        assert_eq!(pair.carry_out(link, work), Ok(expected));
        model[start..][..stored.len()].copy_from_slice(&stored);
        assert_eq!(
            pair.stacks[SERVER].receive(far).unwrap().map(|it| (it.data, it.immediate)),
            sent
        );
    }
    assert_eq!(pair.stacks[SERVER].deregister(key), Ok(model));
}

#[test]
fn a_window_serves_one_link_until_either_side_invalidates_it() {
    let mut pair = Pair::new();
    let region = pair.stacks[SERVER].register(b"secret, public".to_vec(), Access::empty()).unwrap();
    let read = |key| Work::Read { from: Remote { address: 0, key }, len: 6 };
    let open = |pair: &mut Pair| {
        let [link, far] = pair.connect(&ConnectParams::default());
        let key = pair.stacks[SERVER].expose(far, region, 8..14, Access::REMOTE_READ).unwrap();
        assert_eq!(pair.carry_out(link, read(key)).unwrap(), b"public");
        (link, far, key)
    };
    let is_refused = |pair: &mut Pair, link, key| {
        pair.carry_out(link, read(key)).is_err_and(|it| it.status == Status::RemoteAccess)
    };

    let (link, far, key) = open(&mut pair);
    let (other, ..) = open(&mut pair);
    assert!(is_refused(&mut pair, other, key));
    pair.carry_out(link, Work::SendAndInvalidate { data: b"done".into(), key }).unwrap();
    assert_eq!(pair.stacks[SERVER].receive(far).unwrap().unwrap().invalidated, Some(key));
    assert!(is_refused(&mut pair, link, key));

    let (link, far, key) = open(&mut pair);
    pair.stacks[SERVER].invalidate(far, key).unwrap();
    assert!(is_refused(&mut pair, link, key));

    let (link, far, _) = open(&mut pair);
    assert!(is_refused(&mut pair, link, region));
    let cause = pair.stacks[SERVER].receive(far).unwrap_err().to_string();
    assert!(cause.contains("lacks IBV_ACCESS_REMOTE_READ"), "{cause}");

    let (link, far, key) = open(&mut pair);
    assert!(pair.stacks[SERVER].expose(far, region, 8..15, ALL).is_err());
    pair.stacks[SERVER].deregister(region).unwrap();
    assert!(is_refused(&mut pair, link, key));
}

#[test]
fn a_peer_waits_while_messages_are_unread_and_fails_with_one_that_is_too_long() {
    let (mut pair, mut limits) = (Pair::new(), Limits::default());
    (limits.max_unread, limits.max_message, limits.max_posted) = (2, 100, 3);
    pair.stacks.iter_mut().for_each(|stack| stack.set_limits(limits));
    let [link, far] = pair.connect(&ConnectParams::default());
    let works = [1, 2, 3].map(|byte| pair.stacks[CLIENT].post(link, Work::send([byte])).unwrap());
    assert!(
        pair.stacks[CLIENT]
            .post(link, Work::send([4]))
            .unwrap_err()
            .to_string()
            .contains("max_posted")
    );
    pair.settle();
    assert_eq!(pair.events[CLIENT].len(), 2);
    assert_eq!(pair.stacks[SERVER].receive(far).unwrap().unwrap().data, [1]);
    pair.result(CLIENT, works[2]).unwrap();
    for byte in [2, 3] {
        assert_eq!(pair.stacks[SERVER].receive(far).unwrap().unwrap().data, [byte]);
    }
    assert_eq!(
        pair.carry_out(link, Work::send([0; 101])).unwrap_err().status,
        Status::RemoteInvalidRequest
    );
    assert!(
        pair.stacks[SERVER]
            .receive(far)
            .unwrap_err()
            .to_string()
            .contains("longer than the 100 bytes")
    );
}

#[test]
fn data_stands_for_a_lost_rtu_and_messages_outlive_their_connection() {
    let mut pair = Pair::new();
    pair.loses = Box::new(|packet| is_message(packet, Kind::Rtu));
    let [link, far] = pair.request(&ConnectParams::default());
    pair.stacks[SERVER].accept(pair.now, far, &AcceptParams::default()).unwrap();
    pair.settle();
    assert!(pair.events[SERVER].is_empty());
    pair.carry_out(link, Work::send("bye")).unwrap();
    assert!(matches!(pair.events[SERVER][..], [Event::Established(_), Event::Readable(_)]));

    let unsent = pair.stacks[CLIENT].post(link, Work::send("never")).unwrap();
    pair.stacks[CLIENT].disconnect(pair.now, link).unwrap();
    assert_eq!(pair.result(CLIENT, unsent).unwrap_err().status, Status::Flushed);
    let server = &mut pair.stacks[SERVER];
    assert_eq!(server.link(far).unwrap().end.as_ref().unwrap().why, Some(DisconnectReason::ByPeer));
    assert_eq!(server.receive(far).unwrap().unwrap().data, b"bye");
    assert!(server.receive(far).unwrap_err().to_string().contains("disconnected by the peer"));
    server.release(pair.now, far).unwrap();
    assert!(server.link(far).is_err());
}

#[test]
fn no_two_links_have_one_qpn_and_none_has_a_reserved_one() {
    let mut pair = Pair::new();
    let with = |qpn| ConnectParams::new(Qpn::masked(qpn));
    let [link, _] = pair.connect(&ConnectParams::default());
    let first = pair.stacks[CLIENT].link(link).unwrap().qpn.unwrap().get();
    pair.connect(&with(first + 1));
    let [next, _] = pair.connect(&ConnectParams::default());
    assert_eq!(pair.stacks[CLIENT].link(next).unwrap().qpn.unwrap().get(), first + 2);
    for params in
        [with(first), with(1), with(0xff_ffff), ConnectParams::default().qp_type(QpType::Xrc)]
    {
        assert!(pair.stacks[CLIENT].connect(pair.now, &target(), &params).is_err());
    }
    pair.stacks[CLIENT].release(pair.now, link).unwrap();
    pair.settle();
    pair.connect(&with(first));
}

#[test]
fn a_refusal_keeps_its_reason_and_its_private_data() {
    let mut pair = Pair::new();
    let [link, far] = pair.request(&ConnectParams::default().pdata(b"me"));
    assert!(pair.stacks[SERVER].link(far).unwrap().pdata.unwrap().data().starts_with(b"me\0"));
    let refusal = RejectParams::new().reason(RejectReason::NO_RESOURCES).pdata(b"full");
    pair.stacks[SERVER].reject(pair.now, far, &refusal).unwrap();
    pair.settle();
    let end = pair.stacks[CLIENT].link(link).unwrap().end.clone().unwrap();
    assert_eq!(end.outcome, Outcome::Refused(RejectReason::NO_RESOURCES));
    assert!(end.pdata.unwrap().data().starts_with(b"full\0"));
}

#[test]
fn data_from_another_host_is_dropped() {
    let mut pair = Pair::new();
    let [link, far] = pair.connect(&ConnectParams::default());
    pair.stacks[CLIENT].post(link, Work::send("forged")).unwrap();
    let mut packet = pair.stacks[CLIENT].packets(pair.now).remove(0);
    packet[15] = 9;
    rdma_cep::mad::roce::seal(&mut packet).unwrap();
    pair.stacks[SERVER].handle_packet(pair.now, &packet);
    assert!(matches!(pair.stacks[SERVER].poll_dropped(), Some(Dropped::NoQp(_))));
    assert_eq!(pair.stacks[SERVER].receive(far).unwrap(), None);
}

#[test]
fn calls_in_any_order_complete_all_work_once_and_leave_nothing_behind() {
    for seed in 0..200 {
        let (mut pair, mut random) = (Pair::new(), fastrand::Rng::with_seed(seed));
        let mut losses = random.fork();
        pair.loses = Box::new(move |_| losses.u8(..10) == 0);
        let (mut posted, mut keys) = ([0, 0], vec![0]);
        for _ in 0..300 {
            let (side, now) = (random.usize(..2), pair.now);
            let (link, key) =
                (rdma_cep::stack::LinkId(random.u64(1..5)), keys[random.usize(..keys.len())]);
            let (stack, at) = (&mut pair.stacks[side], Remote { address: 0, key });
            let mut post = |work| posted[side] += usize::from(stack.post(link, work).is_ok());
            match random.u8(..40) {
                0..4 => post(Work::send(vec![1; random.usize(..3000)])),
                4 => post(Work::Read { from: at, len: 8 }),
                5 => post(Work::SendAndInvalidate { data: vec![], key }),
                6 | 7 => _ = stack.connect(now, &target(), &ConnectParams::default()),
                8..16 => _ = stack.accept(now, link, &AcceptParams::default()),
                16 => _ = stack.reject(now, link, &RejectParams::new()),
                17 => _ = stack.disconnect(now, link),
                18 => _ = stack.release(now, link),
                19 | 20 => _ = stack.receive(link),
                21 => keys.extend(stack.register(vec![0; 8], ALL)),
                22 | 23 => keys.extend(stack.expose(link, key, 0..8, ALL)),
                24 => _ = stack.deregister(key),
                25 => _ = stack.invalidate(link, key),
                26 => pair.now = now + std::time::Duration::from_secs(1),
                _ => pair.settle(),
            }
        }
        for _ in 0..100 {
            pair.stacks.iter_mut().for_each(|stack| stack.end_all(pair.now));
            pair.settle();
            pair.now = pair.now + std::time::Duration::from_secs(60);
        }
        for side in [CLIENT, SERVER] {
            let completed =
                pair.events[side].iter().filter(|it| matches!(it, Event::Completed { .. }));
            assert_eq!(completed.count(), posted[side], "seed {seed}");
            assert!(
                pair.stacks[side].manager().is_idle() && pair.stacks[side].poll_timeout().is_none(),
                "seed {seed}"
            );
        }
    }
}
