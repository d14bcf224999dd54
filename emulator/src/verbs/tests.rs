//! The devices under programs that are only memory.

mod both_ways;
mod schedules;

use std::time::Duration;

use rdma_qp::Status;
use rustix::io::Errno;

use super::rig::{MEMORY_LEN, Qp, Rig, Work};
use super::{Command, Event, Happening, Likeness, Limit, Options};
use crate::abi::protocol::Deed;
use crate::abi::ring::Arming;
use crate::abi::work::{Sge, opcode};
use crate::memory::{EventQueue, Memory};
use crate::ucma::abi::qp_type::RC;
use crate::ucma::abi::response::mask::{ACCESS_FLAGS, PKEY_INDEX, PORT};

const ALL: u32 = 15;
const ERROR_STATE: u8 = 6;

/// Two connected QPs, each of whose programs has registered all of its memory.
struct Link {
    rig: Rig,
    qps: [Qp; 2],
    keys: [u32; 2],
}

impl Link {
    fn with(options: Options, is_direct: bool, cq_len: u32) -> Self {
        let mut rig = Rig::new(options, is_direct);
        let keys =
            [0, 1].map(|program| rig.register(program, 0, MEMORY_LEN as u64, ALL).unwrap().1);
        let qps = [(0, 63), (1, cq_len)].map(|(program, cq_len)| {
            let cq = rig.cq(program, cq_len).unwrap();
            rig.qp(program, RC, cq, None).unwrap()
        });
        for [own, other] in [qps, [qps[1], qps[0]]] {
            rig.aim(own, RC, other.qpn).unwrap();
        }
        rig.programs.0[0].memory.bytes.borrow_mut().fill(b'x');
        let mut link = Self { rig, qps, keys };
        // The first message goes as packets, after which the QP is lent.
        link.transfer(opcode::WRITE, 0, 0);
        link.rig.packet_count = 0;
        link
    }

    fn new(is_direct: bool) -> Self {
        Self::with(Options::default(), is_direct, 63)
    }

    fn sge(&self, program: usize, address: u64, len: u32) -> Sge {
        Sge { address, len, key: self.keys[program] }
    }

    /// A request of the first QP, on the same addresses of both programs.
    fn work(&self, opcode: u32, address: u64, len: u32) -> Work {
        Work::new(opcode, &[self.sge(0, address, len)], (address, self.keys[1]))
    }

    fn transfer(&mut self, opcode: u32, address: u64, len: u32) -> Vec<u32> {
        self.rig.post(self.qps[0], &self.work(opcode, address, len)).unwrap();
        self.statuses(0)
    }

    fn statuses(&self, program: usize) -> Vec<u32> {
        self.rig
            .programs
            .poll(self.qps[program])
            .iter()
            .map(|completion| completion.status)
            .collect()
    }

    fn receive(&self, address: u64, len: u32) {
        assert!(self.rig.programs.post_receive(self.qps[1], address, &[self.sge(1, address, len)]));
    }

    /// How many of the second program's bytes the first has written.
    fn written(&self) -> usize {
        self.rig.programs.0[1].memory.bytes.borrow().iter().filter(|byte| **byte != 0).count()
    }

    fn events(&self, program: usize) -> Vec<u8> {
        self.rig.programs.0[program]
            .events
            .take_unread()
            .chunks(16)
            .map(|record| record[8])
            .collect()
    }
}

#[test]
fn a_lent_qp_moves_its_messages_with_no_packet_and_goes_on_with_packets_when_recalled() {
    let mut link = Link::new(true);
    link.receive(4000, 3000);
    assert_eq!(
        [link.transfer(opcode::WRITE, 0, 3000), link.transfer(opcode::SEND, 0, 3000)],
        [[0], [0]]
    );
    assert_eq!((link.rig.packet_count, link.written(), link.statuses(1)), (0, 6000, vec![0]));
    link.rig.verbs.allow_direct_path(false);
    assert_eq!(link.transfer(opcode::WRITE, 8000, 100), [0]);
    assert_eq!((link.rig.packet_count, link.written()), (2, 6100));
    assert_eq!(link.rig.verbs.traffic(0).requests.bytes, 6100);
}

#[test]
fn an_unmapping_that_is_told_late_spares_the_regions_that_came_after_it() {
    let mut link = Link::new(false);
    let process = link.rig.programs.0[1].memory.number();
    let before_any_region = Deed::Unmaps { process, start: 0, len: 8192, registrations: 0 };
    link.rig.verbs.tell(1, before_any_region).unwrap();
    assert_eq!(link.transfer(opcode::WRITE, 0, 100), [0]);
}

#[test]
fn work_fails_on_the_unmapped_part_of_a_region_and_succeeds_on_the_rest() {
    for is_direct in [false, true] {
        let mut link = Link::new(is_direct);
        let process = link.rig.programs.0[1].memory.number();
        link.rig
            .verbs
            .tell(1, Deed::Unmaps { process, start: 4096, len: 4096, registrations: u64::MAX })
            .unwrap();
        assert_eq!(link.transfer(opcode::WRITE, 4000, 96), [0]);
        assert_eq!(link.transfer(opcode::WRITE, 8191, 10), [Status::RemoteAccess as u32]);
        assert_eq!((link.written(), link.events(1)), (96, vec![Event::QpAccessError as u8]));
        assert!(
            link.rig
                .verbs
                .take_happenings()
                .iter()
                .any(|it| matches!(it, Happening::RegionGone { .. }))
        );
    }
}

#[test]
fn a_message_whose_completion_has_no_room_is_not_acknowledged() {
    for is_direct in [false, true] {
        let mut link = Link::with(Options::default(), is_direct, 1);
        link.receive(0, 8);
        link.receive(8, 8);
        assert_eq!(link.transfer(opcode::SEND, 0, 8), [0]);
        link.rig.post(link.qps[0], &link.work(opcode::SEND, 0, 8)).unwrap();
        link.rig.wait(Duration::from_secs(1));
        assert!(matches!(link.statuses(0)[..], [status] if status != 0));
        assert_eq!(
            (link.statuses(1), link.events(1)),
            (vec![0], vec![Event::CqError as u8, Event::QpFatal as u8])
        );
    }
}

#[test]
fn a_removed_device_keeps_its_completions_and_refuses_every_call() {
    let mut link = Link::new(true);
    link.rig.post(link.qps[0], &link.work(opcode::WRITE, 0, 8)).unwrap();
    link.rig.verbs.remove_device(0);
    assert_eq!((link.statuses(0), link.events(0)), (vec![0], vec![Event::DeviceFatal as u8]));
    assert_eq!(
        link.rig.post(link.qps[0], &link.work(opcode::WRITE, 8, 8)).unwrap_err().errno,
        Errno::IO
    );
    assert_eq!(link.written(), 8);
}

#[test]
fn an_armed_cq_raises_one_event_by_either_path() {
    for is_direct in [false, true] {
        let mut link = Link::new(is_direct);
        link.rig.call(1, Command::ArmCq(link.qps[1].cq, Arming::Any)).unwrap();
        for address in [0, 8] {
            link.receive(address, 8);
            link.transfer(opcode::SEND, 0, 8);
        }
        assert_eq!(link.rig.programs.0[1].channel.take_unread(), 0xc0u64.to_ne_bytes());
    }
}

#[test]
fn a_post_before_rts_is_refused_and_never_sent() {
    let mut link = Link::new(false);
    let [own, other] = link.qps;
    link.rig.modify(own, 0, 0, 0).unwrap();
    let refusal = link.rig.post(own, &link.work(opcode::WRITE, 0, 8)).unwrap_err();
    assert_eq!(refusal.to_string(), "EINVAL, since the QP is in RESET, and sends only from RTS on");
    link.rig.aim(own, RC, other.qpn).unwrap();
    assert_eq!(link.rig.packet_count, 0);
}

#[test]
fn a_refusal_names_its_field_and_what_would_be_right() {
    let Link { mut rig, qps: [qp, _], .. } = Link::new(false);
    let new = rig.qp(0, RC, qp.cq, None).unwrap();
    let refusals = [
        (
            rig.modify(new, 1, PKEY_INDEX | PORT, 0),
            "the mask lacks IBV_QP_ACCESS_FLAGS, which the move from RESET to INIT needs",
        ),
        (rig.modify(new, 3, ACCESS_FLAGS, 0), "a QP goes from RESET through INIT and RTR to RTS"),
        (rig.register(0, 0, 8, 2).map(drop), "which needs IBV_ACCESS_LOCAL_WRITE too"),
        (rig.cq(0, 1 << 23).map(drop), "cqe is 8388608, and the device's max_cqe is 4194303"),
        (rig.call(0, Command::DestroyCq(qp.cq)).map(drop), "it still has QPs"),
    ];
    for (result, words) in refusals {
        let why = result.unwrap_err().why;
        assert!(why.contains(words), "{why}");
    }
}

#[test]
fn under_strict_a_slot_comes_free_only_when_its_completion_is_polled() {
    let mut link = Link::with(Options { strict: Some(1), ..Options::default() }, false, 63);
    link.rig.wait(Duration::from_secs(1));
    let (qp, work) = (link.qps[0], link.work(opcode::WRITE, 0, 8));
    assert_eq!((0..9).filter(|_| link.rig.post(qp, &work).is_ok()).count(), 6);
    link.rig.wait(Duration::from_secs(1));
    assert_eq!(link.rig.post(qp, &work).unwrap_err().errno, Errno::NOMEM);
    link.rig
        .verbs
        .tell(0, Deed::Polls { cq: qp.cq, count: link.statuses(0).len() as u32 })
        .unwrap();
    assert_eq!((0..9).filter(|_| link.rig.post(qp, &work).is_ok()).count(), 7);
}

#[test]
fn once_the_server_has_died_the_shim_flushes_what_is_posted() {
    let link = Link::new(true);
    link.receive(0, 8);
    assert!(link.rig.programs.write_send(link.qps[1], &link.work(opcode::WRITE, 0, 8)));
    let program = &link.rig.programs.0[1];
    program.directory().flush(&program.rings.words);
    assert_eq!(link.statuses(1), [Status::Flushed as u32; 2]);
}

#[test]
fn an_adapters_limits_are_read_from_a_pasted_report() {
    let text = "```\n$ ibv_devinfo -v\n> hca_id: mlx5_0\n> max\\_sge:\u{a0}30\r\n link_layer: InfiniBand\nactive_mtu: 1024 (3)\nhca_id:\tmlx5_1\nmax_qp: 9\n```";
    let likeness = Likeness::read(text).unwrap();
    assert_eq!(
        [Limit::Sges, Limit::Qps].map(|limit| likeness.limits[limit]),
        [30, Limit::Qps.most()]
    );
    assert_eq!(likeness.mtu.and_then(|mtu| mtu.bytes()), Some(1024));
    assert_eq!(
        likeness.remarks,
        [
            "there are 2 adapters, and this takes the first, mlx5_0",
            "link_layer is InfiniBand, and this device's stays Ethernet"
        ]
    );
    assert!(Likeness::read("max_sge: many").unwrap_err().contains("max_sge is \"many\""));
    assert!(Likeness::read("hca_id: mlx5_0").unwrap_err().contains("ibv_devinfo -v"));
}
