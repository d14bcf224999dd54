//! The verbs that rping needs: one QP, one completion queue, and one registered buffer.
#![allow(unsafe_code)]

use std::net::IpAddr;
use std::ptr::{self, NonNull};
use std::time::Duration;
use std::{io, mem, thread};

use rdma_cep::mad::Gid;
use rdma_cep::verbs::QueuePair;
use rdma_mummy_sys::*;

const AREA_LEN: usize = 1 << 16;

/// A buffer's address, key and length, all big-endian, as rping sends them.
pub(crate) type Advert = [u8; 16];

/// The parts of the registered buffer.
#[derive(Clone, Copy)]
pub(crate) enum Area {
    Outgoing,
    Incoming,
    Source,
    Sink,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Stopped {
    #[error("the connection ended")]
    Flushed,
    #[error("a work request failed with status {0}")]
    Failed(u32),
    #[error("cannot post or poll a work request")]
    Refused,
}

/// Its verbs objects live until the process ends, which frees them.
pub(crate) struct Queue {
    qp: NonNull<ibv_qp>,
    cq: NonNull<ibv_cq>,
    port: u8,
    memory: *mut u8,
    lkey: u32,
    rkey: u32,
    /// A receive that completed while a send was awaited.
    received: bool,
}

fn created<T>(what: &str, object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| {
        io::Error::other(format!("cannot create {what}: {}", io::Error::last_os_error()))
    })
}

/// Opens the device and finds the port that has the address `ip`.
fn open_port(ip: IpAddr) -> io::Result<(*mut ibv_context, u8)> {
    // SAFETY: the list has `count` entries, and each context is used only if it opened.
    unsafe {
        let mut count = 0;
        let devices = ibv_get_device_list(&mut count);
        for context in (0..count as usize)
            .map(|index| ibv_open_device(*devices.add(index)))
            .filter(|open| !open.is_null())
        {
            let mut gid: ibv_gid = mem::zeroed();
            // Every port has a first entry, so the first port without one is past the last.
            let exists = |&port: &u8| ibv_query_gid(context, port, 0, &mut std::mem::zeroed()) == 0;
            let mut entries = (1..=u8::MAX)
                .take_while(exists)
                .flat_map(|port| (0..256).map(move |index| (port, index)));
            let has_ip = |&(port, index): &_| {
                ibv_query_gid(context, port, index, &mut gid) == 0
                    && gid.raw == Gid::from(ip).octets()
            };
            if let Some((port, _)) = entries.find(has_ip) {
                return Ok((context, port));
            }
        }
    }
    Err(io::Error::other(format!("no RDMA device has the address {ip}: see `rdma link`")))
}

impl Queue {
    pub(crate) fn new(ip: IpAddr) -> io::Result<Self> {
        let (context, port) = open_port(ip)?;
        let memory = vec![0u8; 4 * AREA_LEN].leak().as_mut_ptr();
        let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE
            | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE
            | ibv_access_flags::IBV_ACCESS_REMOTE_READ;
        // SAFETY: each object is checked before the next call uses it, and the memory is never freed.
        unsafe {
            let pd = created("a protection domain", ibv_alloc_pd(context))?.as_ptr();
            let cq = created(
                "a completion queue",
                ibv_create_cq(context, 8, ptr::null_mut(), ptr::null_mut(), 0),
            )?;
            let mr = created(
                "a memory region",
                ibv_reg_mr(pd, memory.cast(), 4 * AREA_LEN, access.0 as _),
            )?
            .as_ref();
            let mut wanted = ibv_qp_init_attr {
                send_cq: cq.as_ptr(),
                recv_cq: cq.as_ptr(),
                cap: ibv_qp_cap {
                    max_send_wr: 2,
                    max_recv_wr: 2,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: 0,
                },
                qp_type: ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 1,
                ..mem::zeroed()
            };
            let qp = created("a QP", ibv_create_qp(pd, &mut wanted))?;
            Ok(Self { qp, cq, port, memory, lkey: mr.lkey, rkey: mr.rkey, received: false })
        }
    }

    pub(crate) fn qp(&self) -> QueuePair {
        // SAFETY: the QP is never destroyed.
        unsafe { QueuePair::from_raw(self.qp.cast(), self.port) }
    }

    fn start(&self, area: Area) -> *mut u8 {
        self.memory.wrapping_add(area as usize * AREA_LEN)
    }

    pub(crate) fn fill(&mut self, area: Area, bytes: &[u8]) {
        // SAFETY: it stays within the area, which the adapter is not using between requests.
        unsafe { self.start(area).copy_from(bytes.as_ptr(), bytes.len().min(AREA_LEN)) }
    }

    pub(crate) fn contents(&self, area: Area, len: usize) -> Vec<u8> {
        // SAFETY: as in `fill`.
        unsafe { std::slice::from_raw_parts(self.start(area), len.min(AREA_LEN)).to_vec() }
    }

    pub(crate) fn advertise(&self, area: Area, len: usize) -> Advert {
        ((self.start(area) as u128) << 64 | u128::from(self.rkey) << 32 | len as u128).to_be_bytes()
    }

    fn part(&self, area: Area, len: usize) -> ibv_sge {
        ibv_sge { addr: self.start(area) as u64, length: len.min(AREA_LEN) as u32, lkey: self.lkey }
    }

    pub(crate) fn post_receive(&mut self) -> Result<(), Stopped> {
        let mut part = self.part(Area::Incoming, size_of::<Advert>());
        let mut request =
            ibv_recv_wr { wr_id: 1, next: ptr::null_mut(), sg_list: &mut part, num_sge: 1 };
        // SAFETY: the request outlives the call, and names registered memory.
        let status = unsafe { ibv_post_recv(self.qp.as_ptr(), &mut request, &mut ptr::null_mut()) };
        if status == 0 { Ok(()) } else { Err(Stopped::Refused) }
    }

    pub(crate) fn receive(&mut self) -> Result<Advert, Stopped> {
        while !self.received {
            self.complete()?;
        }
        self.received = false;
        let advert = self
            .contents(Area::Incoming, size_of::<Advert>())
            .try_into()
            .expect("it has the length");
        self.post_receive().map(|()| advert)
    }

    pub(crate) fn send(&mut self, advert: Advert) -> Result<(), Stopped> {
        self.fill(Area::Outgoing, &advert);
        self.perform(ibv_wr_opcode::IBV_WR_SEND, self.part(Area::Outgoing, advert.len()), advert)
    }

    /// Reads the peer's buffer into the sink, and gives its length.
    pub(crate) fn read(&mut self, remote: Advert) -> Result<usize, Stopped> {
        let len = (u128::from_be_bytes(remote) as u32 as usize).min(AREA_LEN);
        self.perform(ibv_wr_opcode::IBV_WR_RDMA_READ, self.part(Area::Sink, len), remote)
            .map(|()| len)
    }

    pub(crate) fn write(&mut self, remote: Advert, len: usize) -> Result<(), Stopped> {
        self.perform(ibv_wr_opcode::IBV_WR_RDMA_WRITE, self.part(Area::Sink, len), remote)
    }

    fn perform(
        &mut self,
        opcode: ibv_wr_opcode::Type,
        mut part: ibv_sge,
        remote: Advert,
    ) -> Result<(), Stopped> {
        let remote = u128::from_be_bytes(remote);
        // SAFETY: the request is plain data that outlives the call, and names registered memory.
        let status = unsafe {
            let mut request =
                ibv_send_wr { opcode, sg_list: &mut part, num_sge: 1, ..mem::zeroed() };
            (request.wr.rdma.remote_addr, request.wr.rdma.rkey) =
                ((remote >> 64) as u64, (remote >> 32) as u32);
            ibv_post_send(self.qp.as_ptr(), &mut request, &mut ptr::null_mut())
        };
        if status != 0 {
            return Err(Stopped::Refused);
        }
        while !self.complete()? {}
        Ok(())
    }

    /// Waits for a completion, and says whether it was of the send queue.
    fn complete(&mut self) -> Result<bool, Stopped> {
        loop {
            // SAFETY: a completion is plain integers, and there is room for the one asked for.
            let (count, completion) = unsafe {
                let mut completion: ibv_wc = mem::zeroed();
                (ibv_poll_cq(self.cq.as_ptr(), 1, &mut completion), completion)
            };
            match (count, completion.status) {
                (0, _) => thread::sleep(Duration::from_micros(200)),
                (1, ibv_wc_status::IBV_WC_SUCCESS) => {
                    self.received |= completion.wr_id == 1;
                    return Ok(completion.wr_id == 0);
                }
                (1, ibv_wc_status::IBV_WC_WR_FLUSH_ERR) => return Err(Stopped::Flushed),
                (1, status) => return Err(Stopped::Failed(status)),
                _ => return Err(Stopped::Refused),
            }
        }
    }
}
