//! Random programs, with mistakes among their steps, give the same results by either path.

use std::time::Duration;

use fastrand::Rng;

use super::{ALL, ERROR_STATE};
use crate::abi::protocol::Deed;
use crate::abi::ring::Arming;
use crate::abi::work::{Completion, Sge, flag, opcode};
use crate::memory::{EventQueue, Memory};
use crate::ucma::abi::qp_type::{RC, UC};
use crate::verbs::rig::{MEMORY_LEN, Qp, Rig, Work};
use crate::verbs::{Command, Options};

/// The first half of a program's memory is only sent, and the second only written. Where the two
/// overlap, an adapter's result depends on its timing too.
const HALF: u64 = MEMORY_LEN as u64 / 2;

/// All that a program can see after a step.
#[derive(Debug, PartialEq)]
struct Seen {
    completions: Vec<Completion>,
    events: [Vec<u8>; 2],
    checksum: u32,
}

struct Player {
    rig: Rig,
    random: Rng,
    kind: u8,
    /// Each QP's peer is its neighbour.
    qps: Vec<Qp>,
    /// Each program's handles and keys: one with all rights, one with none, and one that comes and goes.
    regions: [Vec<(u32, u32)>; 2],
}

impl Player {
    fn new(seed: u64, is_direct: bool) -> Self {
        let (mut rig, mut random) = (Rig::new(Options::default(), is_direct), Rng::with_seed(seed));
        let (kind, is_shared) = (if seed.is_multiple_of(5) { UC } else { RC }, random.bool());
        let regions = [0, 1].map(|program| {
            [ALL, 0, ALL].map(|access| rig.register(program, 0, 2 * HALF, access).unwrap()).into()
        });
        let queues = [0, 1].map(|program| {
            (rig.cq(program, 15).unwrap(), rig.srq(program, 7).ok().filter(|_| is_shared))
        });
        let qps = [0, 1, 0, 1]
            .map(|program| rig.qp(program, kind, queues[program].0, queues[program].1).unwrap())
            .into();
        for program in &rig.programs.0 {
            random.fill(&mut program.memory.bytes.borrow_mut());
        }
        let mut player = Self { rig, random, kind, qps, regions };
        player.reconnect(0);
        player.reconnect(2);
        player
    }

    fn reconnect(&mut self, index: usize) {
        let (one, other) = (self.qps[index], self.qps[index ^ 1]);
        for qp in [one, other] {
            self.rig.modify(qp, 0, 0, 0).unwrap();
        }
        self.rig
            .aim(one, self.kind, other.qpn)
            .and_then(|()| self.rig.aim(other, self.kind, one.qpn))
            .unwrap();
    }

    fn sge(&mut self, program: usize, is_written: bool, len: u32) -> Sge {
        let address = self.random.u64(..HALF / 2) + if is_written { HALF } else { 0 };
        let [all, none, passing] = [0, 1, 2].map(|index| self.regions[program][index].1);
        match self.random.u8(..120) {
            0 => Sge { address, len, key: all ^ 1 },
            1 => Sge { address, len, key: none },
            2 => Sge { address: 2 * HALF - 1, len: len + 2, key: all },
            3..20 => Sge { address, len, key: passing },
            _ => Sge { address, len, key: all },
        }
    }

    fn post(&mut self, qp: Qp, id: u64) {
        use opcode::*;
        let opcode = self
            .random
            .choice([
                WRITE,
                WRITE,
                WRITE_WITH_IMMEDIATE,
                SEND,
                SEND,
                SEND_WITH_IMMEDIATE,
                READ,
                FETCH_ADD,
            ])
            .unwrap();
        let opcode = if self.kind == UC && opcode >= READ { SEND } else { opcode };
        let lens = match opcode {
            FETCH_ADD => vec![8],
            _ => (0..self.random.u8(..4))
                .map(|_| self.random.choice([0, 1, 8, 9, 200, 256, 300]).unwrap())
                .collect(),
        };
        let sges: Vec<_> =
            lens.iter().map(|len| self.sge(qp.program, opcode >= READ, *len)).collect();
        let target = self.sge(qp.program ^ 1, opcode != READ, 0);
        let flags = self.random.u32(..8)
            | if opcode < READ && self.random.u8(..5) == 0 { flag::INLINE } else { 0 };
        let work = Work {
            id,
            flags,
            extra: id as u32,
            ..Work::new(opcode, &sges, (target.address & !7, target.key))
        };
        let _ = self.rig.post(qp, &work);
    }

    fn step(&mut self, id: u64) -> [Seen; 2] {
        let index = self.random.usize(..4);
        let (qp, program) = (self.qps[index], index % 2);
        match self.random.u8(..100) {
            0 => self.rig.modify(qp, ERROR_STATE, 0, 0).unwrap(),
            1..8 => self.reconnect(index),
            8 => {
                let process = self.rig.programs.0[program].memory.number();
                self.rig
                    .verbs
                    .tell(
                        program as u64,
                        Deed::Unmaps {
                            process,
                            start: 2 * HALF - 4200,
                            len: 100,
                            registrations: u64::MAX,
                        },
                    )
                    .unwrap();
                self.regions[program][0] = self.rig.register(program, 0, 2 * HALF, ALL).unwrap();
            }
            9..12 => {
                self.rig.call(program, Command::Deregister(self.regions[program][2].0)).unwrap();
                self.regions[program][2] = self.rig.register(program, 0, 2 * HALF, ALL).unwrap();
            }
            12..20 => {
                _ = self
                    .rig
                    .call(program, Command::ArmCq(qp.cq, Arming::requested(self.random.u32(..2))))
                    .unwrap()
            }
            20..55 => {
                let lens = if self.random.u8(..20) == 0 { [0, 5, 5] } else { [100, 7, 800] };
                let sges = lens.map(|len| self.sge(program, true, len));
                self.rig.programs.post_receive(qp, id, &sges);
            }
            _ => self.post(qp, id),
        }
        // A QP that has failed looks for new receives once a second.
        self.rig.wait(Duration::from_secs(1));
        let is_polled = self.random.u8(..8) == 0;
        [0, 1].map(|program| {
            let own = &self.rig.programs.0[program];
            Seen {
                completions: if is_polled {
                    self.rig.programs.poll(self.qps[program])
                } else {
                    Vec::new()
                },
                events: [own.events.take_unread(), own.channel.take_unread()],
                checksum: crc32fast::hash(&own.memory.bytes.borrow()),
            }
        })
    }
}

#[test]
fn both_paths_give_the_same_completions_events_and_bytes() {
    let (mut packets, mut statuses) = ([0, 0], std::collections::BTreeSet::new());
    for seed in 0..150 {
        let mut players = [false, true].map(|is_direct| Player::new(seed, is_direct));
        for id in 0..200 {
            let [by_packets, direct] = players.each_mut().map(|player| player.step(id));
            assert_eq!(by_packets, direct, "seed {seed}, step {id}");
            statuses.extend(
                direct
                    .iter()
                    .flat_map(|seen| &seen.completions)
                    .map(|completion| completion.status),
            );
        }
        packets = [0, 1].map(|way| packets[way] + players[way].rig.packet_count);
    }
    assert!(packets[1] < packets[0] * 4 / 5, "the direct path carried too little: {packets:?}");
    assert!(statuses.len() >= 8, "the programs made too few kinds of mistake: {statuses:?}");
}
