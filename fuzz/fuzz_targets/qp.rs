//! A QP that is connected to itself, under any work, packets and changes of state. Each piece of work
//! is completed once, in its order.
#![no_main]

use std::time::Duration;

use rdma_mad::roce::{Bth, DataPacket, Opcode};
use rdma_mad::{Psn, Qpn, RetryCount, Route, TimeExponent};
use rdma_qp::{
    Attributes, Buffer, Data, Destination, Extra, Operation, Qp, Receive, Request, Service, State,
};

#[derive(Debug, arbitrary::Arbitrary)]
enum Act<'a> {
    Post {
        operation: u8,
        start: u16,
        len: u16,
        remote: u16,
        is_fenced: bool,
        is_inline: bool,
    },
    Receive {
        start: u16,
        len: u16,
    },
    /// A packet that is near one of the QP's own PSNs.
    Packet {
        opcode: u8,
        is_response: bool,
        ahead: i8,
        rest: &'a [u8],
    },
    /// Delivers one of the QP's packets, with one byte changed if `flip` is not 0.
    Carry {
        index: u8,
        at: u8,
        flip: u8,
        keeps_a_copy: bool,
    },
    CarryAll,
    Lose,
    Wait(u8),
    Drain(bool),
}

fn operation(number: u8, address: u64) -> Operation {
    match number % 9 {
        0 => Operation::Send(Extra::None),
        1 => Operation::Send(Extra::Immediate([1; 4])),
        2 => Operation::Write { address, key: 0, immediate: None },
        3 => Operation::Write { address, key: 0, immediate: Some([1; 4]) },
        4 => Operation::Read { address, key: 0 },
        5 => Operation::FetchAdd { address, key: 0, add: 1 },
        6 => Operation::AtomicWrite { address, key: 0 },
        7 => Operation::Send(Extra::Invalidate(0)),
        _ => Operation::Invalidate { key: 0 },
    }
}

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<Act<'_>>)| {
    let (route, qpn) = (Route::ip([192, 0, 2, 1].into(), [192, 0, 2, 1].into()), Qpn::masked(17));
    let mut qp = Qp::new(
        [Service::Rc, Service::Rc, Service::Uc, Service::Ud][usize::from(input.0 % 4)],
        qpn,
    );
    let (mut host, mut now, mut posted) = (Buffer::new(1 << 16, 0), Duration::ZERO, [0; 2]);
    *qp.attributes_mut() = Attributes {
        path: route.path(),
        dest_qp_num: qpn,
        rq_psn: Psn::MAX,
        sq_psn: Psn::MAX,
        max_rd_atomic: 2,
        max_dest_rd_atomic: 2,
        timeout: TimeExponent::masked(10),
        retry_cnt: RetryCount::MAX,
        rnr_retry: RetryCount::masked(3),
        ..Attributes::default()
    };
    [State::Init, State::ReadyToReceive, State::ReadyToSend]
        .into_iter()
        .for_each(|state| qp.set_state(state, &mut host));
    let range = |start: u16, len: u16| usize::from(start)..usize::from(start) + usize::from(len);
    for act in input.1 {
        let mut packets = Vec::new();
        match act {
            Act::Post { operation: number, start, len, remote, is_fenced, is_inline } => {
                let data = if is_inline {
                    Data::Inline(vec![0; len.into()])
                } else {
                    Data::Spans(vec![host.span(range(start, len))])
                };
                let destination =
                    Some(Destination { path: route.path(), qpn, qkey: Default::default() });
                qp.post(Request {
                    is_fenced,
                    destination,
                    ..Request::new(posted[0], operation(number, remote.into()), data)
                })
                .unwrap();
                posted[0] += 1;
            }
            Act::Receive { start, len } => {
                host.receives.push_back(Receive {
                    id: posted[1],
                    spans: vec![host.span(range(start, len))],
                });
                posted[1] += 1;
            }
            Act::Packet { opcode, is_response, ahead, rest } => {
                let psn =
                    qp.psns()[usize::from(!is_response)].get().wrapping_add_signed(ahead.into());
                packets.push(
                    [Bth::new(Opcode::masked(opcode), qpn, Psn::masked(psn)).as_bytes(), rest]
                        .concat(),
                );
            }
            Act::Carry { index, at, flip, keeps_a_copy } => {
                packets.extend(host.packets.remove(index.into()));
                host.packets.extend(packets.iter().filter(|_| keeps_a_copy).cloned());
                packets
                    .iter_mut()
                    .filter_map(|packet| packet.get_mut(usize::from(at)))
                    .for_each(|byte| *byte ^= flip);
            }
            Act::CarryAll => packets.extend(host.packets.drain(..)),
            Act::Lose => host.packets.clear(),
            Act::Wait(milliseconds) => now += Duration::from_millis(milliseconds.into()),
            Act::Drain(_) if qp.state() == State::Error => {}
            Act::Drain(drains) => qp.set_state(
                if drains { State::SendQueueDrain } else { State::ReadyToSend },
                &mut host,
            ),
        }
        packets
            .iter()
            .flat_map(|bytes| DataPacket::parse(bytes))
            .for_each(|packet| qp.handle_packet(now, &route, &packet, &mut host));
        while qp.run(now, &mut host) {}
        assert!(qp.deadline().is_none_or(|due| now < due));
    }
    qp.set_state(State::Error, &mut host);
    for (is_receive, count) in [false, true].into_iter().zip(posted) {
        assert!(
            host.completions
                .iter()
                .filter(|it| it.is_receive() == is_receive)
                .map(|it| it.id)
                .eq(0..count)
        );
    }
});
