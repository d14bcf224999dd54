//! A device with two programs that are only memory. They use their rings as the provider does.
#![allow(missing_docs, reason = "the names are those of verbs")]

use std::cell::Cell;
use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::time::Duration;

use rdma_cep::mad::roce::DataPacket;
use rdma_cep::mad::{Guid, Mtu, Route};
use rdma_qp::Outgoing;
use zerocopy::FromZeros;

use super::layouts::{
    AddressVector, CreateCq, CreateQp, ModifyQp, QpSizes, RegisterRegion, SrqSizes,
};
use super::{Attached, Command, Description, DeviceKey, Limits, Network, Options, Step, Verbs};
use crate::abi::codes::Errno;
use crate::abi::direct::{self, Carried, Direction};
use crate::abi::directory::Directory;
use crate::abi::protocol::Deed;
use crate::abi::ring::{Place, Ring};
use crate::abi::word::{Layout, Word, halves, joined};
use crate::abi::work::{Completion, Sge, flag, opcode};
use crate::allowance::{Allowance, Allowances, Owner};
use crate::memory::fake::{FakeEvents, FakeMemory, FakeRings, FakeSystem};
use crate::memory::{Memory, RingFile, ThreadState};
use crate::refusal::{Result, refusal};
use crate::ucma::abi::qp_type;
use crate::ucma::abi::response::mask::*;

/// How many bytes each program has.
pub const MEMORY_LEN: usize = 1 << 14;
const ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// A program that keeps a QP busy for ever does not keep the rig.
const MAX_TURNS: usize = 2000;

/// A program is known by its index, which is also its channel.
#[derive(Clone)]
pub struct Program {
    pub memory: Rc<FakeMemory>,
    pub rings: Rc<FakeRings>,
    pub events: Rc<FakeEvents>,
    /// The channel of all its CQs.
    pub channel: Rc<FakeEvents>,
}

#[derive(Debug, Clone, Copy)]
pub struct Qp {
    pub program: usize,
    pub handle: u32,
    pub qpn: u32,
    pub cq: u32,
    pub sends: Place,
    pub receives: Place,
}

#[derive(Debug, Clone, Default)]
pub struct Work {
    pub id: u64,
    pub opcode: u32,
    pub flags: u32,
    pub extra: u32,
    pub operands: [u64; 4],
    pub sges: Vec<Sge>,
}

/// Both programs, which is all that a thread of one needs.
#[derive(Clone)]
pub struct Programs(pub [Program; 2]);

#[derive(Default)]
struct Packets(VecDeque<Vec<u8>>);

impl Network for Packets {
    fn transmit(&mut self, _: DeviceKey, packet: &Outgoing<'_>) {
        let mut bytes = Vec::new();
        packet.write_to(&mut bytes);
        self.0.push_back(bytes);
    }

    fn injects(&mut self, _: DeviceKey, _: Step) -> bool {
        false
    }
}

pub struct Rig {
    pub verbs: Verbs,
    pub programs: Programs,
    /// What the device finds when it looks at a thread.
    pub threads: Rc<Cell<ThreadState>>,
    pub now: Duration,
    /// How many packets have been carried.
    pub packet_count: usize,
    packets: Packets,
}

impl Program {
    fn new(index: usize) -> Self {
        let (memory, rings) =
            (FakeMemory::new(10 + index as u64, MEMORY_LEN), FakeRings::new(20 + index as u64));
        let page = memory.page();
        page.life[0].put(joined([1, 0]));
        page.pid.put(index as u64);
        page.is_joined.put(1);
        Self {
            memory: memory.into(),
            rings: rings.into(),
            events: Rc::default(),
            channel: Rc::default(),
        }
    }

    pub fn directory(&self) -> &Directory {
        Directory::over(&self.rings.words).expect("the file has room for it")
    }

    pub fn ring(&self, place: Place) -> Ring<'_> {
        Ring::at(&self.rings.words, place).expect("the device has given this place")
    }

    /// The ring that a response says is at `offset`, by the shape in its header.
    fn place_at(&self, offset: u32) -> Place {
        let [log_len, mask] = halves(self.rings.words[offset as usize / 8].get());
        Place::new(offset.into(), (mask & 0xff) + 1, 1 << (log_len % 16))
    }

    /// Adds an entry to a work queue, unless that is full.
    fn push(&self, place: Place, head: &[u64], sges: &[Sge]) -> bool {
        let ring = self.ring(place);
        let words = head
            .iter()
            .copied()
            .chain(sges.iter().flat_map(|sge| [sge.address, joined([sge.len, sge.key])]));
        let has_room = !ring.is_full();
        if has_room {
            for (word, value) in ring.next_slot().iter().zip(words) {
                word.put(value);
            }
            ring.header.producer.set(ring.header.producer.mark().position.wrapping_add(1));
        }
        has_room
    }
}

impl Programs {
    /// Puts a request in its ring, and rings no doorbell. Inline data is the SGEs' own bytes.
    pub fn write_send(&self, qp: Qp, work: &Work) -> bool {
        let mut head = [0; 26];
        head[..3].copy_from_slice(&[
            work.id,
            joined([0, work.opcode]),
            joined([work.flags, work.extra]),
        ]);
        head[3..7].copy_from_slice(&work.operands);
        (head[23], head[24]) =
            (joined([16 * work.sges.len() as u32, 0]), joined([0, work.sges.len() as u32]));
        self.0[qp.program].push(qp.sends, &head, &work.sges)
    }

    pub fn post_receive(&self, qp: Qp, id: u64, sges: &[Sge]) -> bool {
        self.0[qp.program].push(qp.receives, &[id, 0, 0, joined([0, sges.len() as u32]), 0], sges)
    }

    /// What the shim does at a doorbell.
    pub fn carry(&self, qp: Qp) -> Carried {
        let program = &self.0[qp.program];
        direct::carry(&program.rings.words, program.ring(qp.sends), &Poster { programs: self, qp })
    }

    /// Takes all the completions of a QP's CQ.
    pub fn poll(&self, qp: Qp) -> Vec<Completion> {
        let program = &self.0[qp.program];
        let Some(ring) =
            Ring::at(&program.rings.words, Place(program.directory().cqs[qp.cq as usize].get()))
        else {
            return Vec::new();
        };
        let take = || {
            let slot = ring.peek(0).filter(|slot| slot.len() >= 5)?;
            let [[status, opcode], [_, len], [extra, qpn], [source_qpn, flags]] =
                [1, 2, 3, 4].map(|at| halves(slot[at].get()));
            let completion = Completion {
                id: slot[0].get(),
                status,
                opcode,
                len,
                extra,
                qpn,
                source_qpn,
                flags,
            };
            ring.discard(1);
            Some(completion)
        };
        std::iter::from_fn(take).collect()
    }

    /// Reads a byte of a program, and writes `new` there. Its rings are at their real addresses.
    fn swap_byte(&self, program: usize, address: u64, new: Option<u8>) -> Option<u8> {
        let Program { memory, rings, .. } = &self.0[program];
        if let Some(byte) = memory.bytes.borrow_mut().get_mut(address as usize) {
            return Some(std::mem::replace(byte, new.unwrap_or(*byte)));
        }
        let offset = address.checked_sub(rings.words[0].address())? as usize;
        let word = rings.words.get(offset / 8)?;
        let mut bytes = word.get().to_ne_bytes();
        let old = bytes[offset % 8];
        bytes[offset % 8] = new.unwrap_or(old);
        word.put(u64::from_ne_bytes(bytes));
        Some(old)
    }
}

struct Poster<'a> {
    programs: &'a Programs,
    qp: Qp,
}

impl<'a> direct::Process for Poster<'a> {
    type Mapped = &'a [Word];

    fn number(&self) -> u64 {
        self.programs.0[self.qp.program].memory.number()
    }

    fn thread(&self) -> u32 {
        1
    }

    fn map(&self, number: u64, _: u64) -> Option<&'a [Word]> {
        let mut files = self.programs.0.iter().flat_map(|it| {
            [(it.memory.number(), &it.memory.page), (it.rings.number(), &it.rings.words)]
        });
        files.find(|(own, _)| *own == number).map(|(_, words)| &words[..])
    }

    fn copy(
        &self,
        pid: u64,
        direction: Direction,
        parts: [&[[Word; 2]]; 2],
    ) -> std::result::Result<u64, Errno> {
        // A thread is never stopped inside a system call.
        #[cfg(test)]
        let _whole = crate::abi::word::schedule::Unbroken::new();
        let [ours, theirs] =
            [(self.qp.program, parts[0]), (pid as usize % 2, parts[1])].map(|(program, parts)| {
                parts.iter().flat_map(move |[start, len]| {
                    (0..len.get()).map(move |at| (program, start.get().wrapping_add(at)))
                })
            });
        let moved = ours.zip(theirs).map_while(|(own, other)| {
            let [from, to] =
                if direction == Direction::ToPeer { [own, other] } else { [other, own] };
            self.programs.swap_byte(
                to.0,
                to.1,
                Some(self.programs.swap_byte(from.0, from.1, None)?),
            )
        });
        Ok(moved.count() as u64)
    }

    fn pause(&self) {}
}

impl Work {
    /// A signaled request. `remote` is the address and the key of a READ or a WRITE.
    pub fn new(opcode: u32, sges: &[Sge], (address, key): (u64, u32)) -> Self {
        let key_at = if matches!(opcode, opcode::COMPARE_SWAP | opcode::FETCH_ADD) { 3 } else { 1 };
        let mut operands = [address, 1, 0, 0];
        operands[key_at] = joined([key, 0]);
        Self { opcode, flags: flag::SIGNALED, operands, sges: sges.into(), ..Self::default() }
    }
}

impl Rig {
    /// Each program has the device open, and the domain 0.
    pub fn new(options: Options, is_direct: bool) -> Self {
        let threads = Rc::new(Cell::new(ThreadState::Halted));
        let mut verbs = Verbs::new(
            options,
            Box::new(FakeSystem {
                random: fastrand::Rng::with_seed(1),
                threads: Rc::clone(&threads),
            }),
        );
        let gids = vec![Some(ADDRESS.into())];
        verbs.add_device(Description {
            guid: Guid::new(1),
            gids,
            mtu: Mtu::BYTES_1024,
            is_up: true,
            limits: Limits::default(),
        });
        verbs.allow_direct_path(is_direct);
        let programs = Programs([0, 1].map(Program::new));
        let mut rig = Self {
            verbs,
            programs,
            threads,
            now: Duration::ZERO,
            packet_count: 0,
            packets: Packets::default(),
        };
        for (index, program) in rig.programs.0.clone().into_iter().enumerate() {
            let allowances =
                Allowances::new(Allowance::new(9, refusal!(MFILE, "the rig has no descriptors")));
            rig.verbs
                .open(index as u64, (Owner::default(), allowances), 0, program.rings.clone())
                .expect("there is room");
            rig.verbs.attach_process(index as u64, program.memory.clone());
            program.directory().mapped_by.put(program.memory.number());
            program.directory().mapped_at.put(program.rings.words[0].address());
            program.directory().mapped_len.put(size_of_val(&program.rings.words[..]) as u64);
            for command in [Command::GetContext, Command::AllocDomain] {
                rig.call(index, command).expect("there is room");
            }
        }
        rig
    }

    /// Carries out a command and all the work that it gives. The response is in words.
    pub fn call(&mut self, program: usize, command: Command) -> Result<Vec<u32>> {
        let Program { memory, events, channel, .. } = &self.programs.0[program];
        let events =
            Rc::clone(if matches!(command, Command::GetContext) { events } else { channel });
        let attached = Attached { events: Some(events), process: memory.number() };
        let response =
            self.verbs.write(self.now, program as u64, &command, attached, &mut self.packets);
        self.wait(Duration::ZERO);
        Ok(response?.as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect())
    }

    /// Lets `time` pass, and carries packets until no QP is due.
    pub fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        for _ in 0..MAX_TURNS {
            if let Some(bytes) = self.packets.0.pop_front() {
                self.packet_count += 1;
                self.deliver(&bytes);
            } else if let Some(due) = self.verbs.deadline().filter(|due| *due <= end) {
                self.now = self.now.max(due);
                self.verbs.run_next(self.now, &mut self.packets);
            } else {
                self.verbs.lend_idle_qps();
                break;
            }
        }
        self.now = end;
    }

    /// Gives the device a packet from the network.
    pub fn deliver(&mut self, bytes: &[u8]) {
        if let Ok(packet) = DataPacket::parse(bytes) {
            self.verbs.handle_packet(
                self.now,
                Some(0),
                &Route::ip(ADDRESS, ADDRESS),
                &packet,
                &mut self.packets,
            );
        }
    }

    /// Gives the region's handle and its key.
    pub fn register(
        &mut self,
        program: usize,
        start: u64,
        len: u64,
        access: u32,
    ) -> Result<(u32, u32)> {
        let response = self.call(
            program,
            Command::Register(RegisterRegion { start, len, address: start, domain: 0, access }),
        )?;
        Ok((response[0], response[1]))
    }

    pub fn cq(&mut self, program: usize, capacity: u32) -> Result<u32> {
        let command = CreateCq { name: 0xc0, capacity, ..CreateCq::new_zeroed() };
        Ok(self.call(program, Command::CreateCq { command, is_extended: false })?[0])
    }

    pub fn srq(&mut self, program: usize, capacity: u32) -> Result<(u32, Place)> {
        let response = self.call(
            program,
            Command::CreateSrq {
                name: 0x50,
                sizes: SrqSizes { domain: 0, capacity, sges: 3, limit: 0 },
            },
        )?;
        Ok((response[0], self.programs.0[program].place_at(response[4])))
    }

    /// A QP of `qp_type`, whose queues have 7 entries of 3 SGEs.
    pub fn qp(
        &mut self,
        program: usize,
        qp_type: u8,
        cq: u32,
        srq: Option<(u32, Place)>,
    ) -> Result<Qp> {
        let sizes = QpSizes { send_wr: 7, receive_wr: 7, send_sge: 3, receive_sge: 3, inline: 0 };
        let (has_srq, shared) = (srq.is_some().into(), srq.map_or(0, |(handle, _)| handle));
        let command = CreateQp {
            name: 0x90,
            send_cq: cq,
            receive_cq: cq,
            srq: shared,
            has_srq,
            sizes,
            qp_type,
            ..CreateQp::new_zeroed()
        };
        let response = self.call(program, Command::CreateQp { command, is_extended: false })?;
        let place = |index: usize| self.programs.0[program].place_at(response[index]);
        let receives = srq.map_or_else(|| place(8), |(_, place)| place);
        Ok(Qp { program, handle: response[0], qpn: response[1], cq, sends: place(12), receives })
    }

    /// Moves a QP to the state with this number, giving the attributes of `mask` their usual values.
    pub fn modify(&mut self, qp: Qp, state: u8, mask: u32, peer: u32) -> Result<()> {
        let vector = AddressVector {
            dgid: ADDRESS.into(),
            is_global: 1,
            port: 1,
            ..AddressVector::new_zeroed()
        };
        let command = ModifyQp {
            vector,
            qp: qp.handle,
            mask: STATE | mask,
            state,
            dest_qp_num: peer,
            access: 15,
            path_mtu: 1,
            port: 1,
            max_rd_atomic: 2,
            max_dest_rd_atomic: 2,
            min_rnr_timer: 12,
            timeout: 10,
            retry_cnt: 2,
            rnr_retry: 2,
            ..ModifyQp::new_zeroed()
        };
        self.call(qp.program, Command::ModifyQp(command)).map(drop)
    }

    /// Takes a QP of `kind` from RESET to RTS.
    pub fn aim(&mut self, qp: Qp, kind: u8, peer: u32) -> Result<()> {
        let connected = AV | PATH_MTU | DEST_QPN | RQ_PSN;
        let masks = match kind {
            qp_type::UD => [QKEY, 0, 0],
            qp_type::UC => [ACCESS_FLAGS, connected, 0],
            _ => [
                ACCESS_FLAGS,
                connected | MAX_DEST_RD_ATOMIC | MIN_RNR_TIMER,
                TIMEOUT | RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC,
            ],
        };
        self.modify(qp, 1, PKEY_INDEX | PORT | masks[0], peer)?;
        self.modify(qp, 2, masks[1], peer)?;
        self.modify(qp, 3, SQ_PSN | masks[2], peer)
    }

    /// Does what is left after a doorbell.
    pub fn finish(&mut self, qp: Qp, carried: Carried) -> Result<()> {
        if carried.needs_server {
            self.call(qp.program, Command::PostSend(qp.handle))?;
        } else if carried.owes_event {
            self.verbs.tell(qp.program as u64, Deed::SetsOff { qp: qp.handle })?;
        }
        Ok(())
    }

    /// `ibv_post_send`.
    pub fn post(&mut self, qp: Qp, work: &Work) -> Result<()> {
        if !self.programs.write_send(qp, work) {
            return Err(refusal!(NOMEM, "the queue is full"));
        }
        self.finish(qp, self.programs.carry(qp))
    }
}
