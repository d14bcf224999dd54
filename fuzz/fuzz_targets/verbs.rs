//! The verbs device under any commands, requests, packets and rubbish in the rings, from two programs.
//! The second program's last bytes are never registered, and nothing may change them.
#![no_main]

use std::time::Duration;

use rdma_cep::Qpn;
use rdma_cep_emulator::abi::protocol::{Deed, Queue};
use rdma_cep_emulator::abi::ring::{Arming, Place};
use rdma_cep_emulator::abi::work::Sge;
use rdma_cep_emulator::memory::{Memory, ThreadState};
use rdma_cep_emulator::strict::Strict;
use rdma_cep_emulator::verbs::layouts::ModifySrq;
use rdma_cep_emulator::verbs::rig::{MEMORY_LEN, Rig, Work};
use rdma_cep_emulator::verbs::{Command, Options};

const REGISTERED: u64 = MEMORY_LEN as u64 / 2;

/// An SGE whose key is that of a region, by its index.
#[derive(Debug, arbitrary::Arbitrary)]
struct Part(u16, u16, u8);

#[derive(Debug, arbitrary::Arbitrary)]
enum Act<'a> {
    /// Any bytes of the first program, after a command's code.
    Write(u8, bool, &'a [u8]),
    Register {
        second: bool,
        start: u16,
        len: u16,
        access: u8,
    },
    Window {
        second: bool,
        kind: u8,
    },
    /// Two QPs that are connected.
    Pair {
        kind: u8,
        shared: bool,
        cq_len: u8,
    },
    Modify {
        qp: u8,
        state: u8,
        mask: u32,
    },
    Post {
        qp: u8,
        opcode: u8,
        flags: u8,
        extra: u8,
        remote: Part,
        operands: Option<[u8; 3]>,
        parts: Vec<Part>,
    },
    Receive {
        qp: u8,
        parts: Vec<Part>,
    },
    Poll(u8),
    /// A well-formed command on one of the first objects.
    Call {
        second: bool,
        which: u8,
        handle: u8,
        size: u8,
    },
    Unmap {
        second: bool,
        start: u16,
        len: u16,
    },
    /// A word of one of a QP's rings, or of its CQ's.
    Scribble {
        qp: u8,
        ring: u8,
        at: u16,
        value: u64,
    },
    Packet {
        qp: u8,
        bytes: &'a [u8],
    },
    Wait(u16),
    KillThreads,
    Unplug,
}

libfuzzer_sys::fuzz_target!(|input: (bool, bool, Vec<Act<'_>>)| {
    let (is_strict, has_window, acts) = input;
    let options = Options {
        strict: is_strict.then_some(0),
        window: has_window.then_some(4),
        ..Options::default()
    };
    let (mut rig, mut strict) = (Rig::new(options, !is_strict), Strict::default());
    let (mut qps, mut keys) = (Vec::new(), vec![0]);
    rig.programs.0[0].memory.bytes.borrow_mut().fill(1);
    for act in acts {
        let key = |index: u8| keys[usize::from(index) % keys.len()];
        let sge = |&Part(address, len, index): &Part| Sge {
            address: address.into(),
            len: len.into(),
            key: key(index),
        };
        let pick = |index: u8| qps.get(usize::from(index) % qps.len().max(1)).copied();
        match act {
            Act::Write(code, is_extended, body) => {
                let code = u32::from(code % 64) | u32::from(is_extended) << 31;
                if let Ok(command) = Command::parse(&[&code.to_ne_bytes(), body].concat()) {
                    let _ = rig.call(0, command);
                }
            }
            Act::Register { second, start, len, access } => {
                let start = u64::from(start) % REGISTERED;
                keys.extend(
                    rig.register(
                        second.into(),
                        start,
                        u64::from(len).min(REGISTERED - start),
                        access.into(),
                    )
                    .map(|(_, key)| key),
                );
            }
            Act::Window { second, kind } => keys.extend(
                rig.call(second.into(), Command::AllocWindow { domain: 0, kind })
                    .map(|words| words[1]),
            ),
            Act::Pair { kind, shared, cq_len } => {
                let kind = 2 + kind % 3;
                let pair = [0, 1].map(|program| {
                    let (cq, srq) = (
                        rig.cq(program, cq_len.into())?,
                        shared.then(|| rig.srq(program, 3)).transpose()?,
                    );
                    rig.qp(program, kind, cq, srq)
                });
                if let [Ok(one), Ok(other)] = pair {
                    let _ = (rig.aim(one, kind, other.qpn), rig.aim(other, kind, one.qpn));
                    qps.extend([one, other]);
                }
            }
            Act::Modify { qp, state, mask } => {
                _ = pick(qp).map(|qp| rig.modify(qp, state % 8, mask, qp.qpn ^ 1))
            }
            Act::Post { qp, opcode, flags, extra, remote, operands, parts } => {
                let (sges, remote): (Vec<_>, _) = (parts.iter().map(sge).collect(), sge(&remote));
                let mut work = Work {
                    flags: flags.into(),
                    extra: key(extra),
                    ..Work::new((opcode % 17).into(), &sges, (remote.address, remote.key))
                };
                if let Some([region, window, access]) = operands {
                    let pair = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
                    work.operands = [
                        remote.address,
                        remote.len.into(),
                        pair(key(region), key(window)),
                        pair(key(window), access.into()),
                    ];
                }
                let _ = pick(qp).map(|qp| rig.post(qp, &work));
            }
            Act::Receive { qp, parts } => {
                _ = pick(qp).map(|qp| {
                    rig.programs.post_receive(qp, 0, &parts.iter().map(sge).collect::<Vec<_>>())
                })
            }
            Act::Poll(qp) => {
                if let Some(qp) = pick(qp) {
                    let count = rig.programs.poll(qp).len() as u32;
                    let _ = rig.verbs.tell(qp.program as u64, Deed::Polls { cq: qp.cq, count });
                    let _ = rig.verbs.tell(
                        qp.program as u64,
                        Deed::FailsToPost { queue: Queue::Send, handle: qp.handle, errno: 12 },
                    );
                }
            }
            Act::Call { second, which, handle, size } => {
                let (handle, capacity) = (u32::from(handle % 4), size.into());
                let commands = [
                    Command::Deregister(handle),
                    Command::FreeWindow(handle),
                    Command::DestroyQp(handle),
                    Command::DestroyCq(handle),
                    Command::DestroySrq(handle),
                    Command::PostSend(handle),
                    Command::QueryQp(handle),
                    Command::ArmCq(handle, Arming::requested(capacity)),
                    Command::ResizeCq { cq: handle, capacity },
                    Command::ModifySrq(ModifySrq {
                        srq: handle,
                        mask: capacity >> 6,
                        capacity: capacity & 7,
                        limit: capacity >> 3 & 7,
                    }),
                ];
                let _ = rig.call(second.into(), commands[usize::from(which) % commands.len()]);
            }
            Act::Unmap { second, start, len } => {
                let process = rig.programs.0[usize::from(second)].memory.number();
                let _ = rig.verbs.tell(
                    second.into(),
                    Deed::Unmaps {
                        process,
                        start: start.into(),
                        len: len.into(),
                        registrations: u64::MAX,
                    },
                );
            }
            Act::Scribble { qp, ring, at, value } => {
                if let Some(qp) = pick(qp) {
                    let program = &rig.programs.0[qp.program];
                    let cq = Place(program.directory().cqs[qp.cq as usize].get());
                    let place = [qp.sends, qp.receives, cq][usize::from(ring % 3)];
                    if place.0 != 0 {
                        program.rings.words
                            [(place.offset() + u64::from(at) * 8 % place.size()) as usize / 8]
                            .put(value);
                    }
                }
            }
            Act::Packet { qp, bytes } => {
                let mut bytes = bytes.to_vec();
                if let Some((field, qp)) = bytes.get_mut(4..8).zip(pick(qp)) {
                    field.copy_from_slice(&qp.qpn.to_be_bytes());
                }
                rig.deliver(&bytes);
            }
            Act::Wait(milliseconds) => rig.wait(Duration::from_millis(milliseconds.into())),
            Act::KillThreads => rig.threads.set(ThreadState::Gone),
            Act::Unplug => rig.verbs.remove_device(0),
        }
        for happening in rig.verbs.take_happenings().into_iter().filter(|_| is_strict) {
            strict.watch(rig.now, happening);
        }
        rig.verbs.traffic(0);
    }
    assert!(
        rig.programs.0[1].memory.bytes.borrow()[REGISTERED as usize..]
            .iter()
            .all(|byte| *byte == 0)
    );
    for program in [0, 1] {
        rig.verbs.close(program);
    }
    rig.wait(Duration::from_secs(1));
    assert!(rig.verbs.qps(Qpn::default()).next().is_none() && rig.verbs.deadline().is_none());
});
