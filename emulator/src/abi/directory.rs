//! The start of a context's file, which says where its queues and regions are. The server writes it
//! for the shim, and trusts nothing that it reads back.
#![allow(missing_docs, reason = "most fields are described in groups")]

use super::ring::{Arming, Holder, Place, Ring};
use super::word::{Layout, Word};
use super::work::{Completion, Sge};

/// QPs and CQs with a handle past this are left to the server.
pub const MAX_HANDLES: usize = 1 << 14;
/// A region whose row is taken is left to the server.
pub const REGION_ROWS: usize = 1 << 12;

/// In [`Directory::modes`]: the shim is to tell of posts that the provider refuses.
pub const EXPLAINS: u64 = 1;
/// The shim is also to tell of polls, and of blocks that are freed.
pub const STRICT: u64 = 2;

#[repr(C)]
pub struct Directory {
    pub modes: Word,
    /// Set once the program has been given `IBV_EVENT_DEVICE_FATAL`.
    pub is_told_of_end: Word,
    /// The process that opened the context, where it has mapped the file, and how many bytes of it.
    /// A peer writes completions through that mapping.
    pub mapped_by: Word,
    pub mapped_at: Word,
    pub mapped_len: Word,
    /// How many bytes the file has.
    pub file_len: Word,
    unused: [Word; 2],
    /// The place of each QP's send queue and of each CQ, by handle, or 0.
    pub qps: [Word; MAX_HANDLES],
    pub cqs: [Word; MAX_HANDLES],
    regions: [RegionRow; REGION_ROWS],
}

// SAFETY: it has C's layout, and each field consists of words.
#[allow(unsafe_code, reason = "it lies in shared memory")]
unsafe impl Layout for Directory {}

/// A region that the direct path may use.
#[repr(C)]
pub struct RegionRow {
    /// The region's key, or 0. The server writes it last, and clears it first.
    pub key: Word,
    /// Set by whoever uses the row. Removing a region that nobody has used waits for no loan.
    pub is_used: Word,
    pub domain: Word,
    /// The number of its process's page.
    pub process: Word,
    /// As in `rdma_qp::Grant`.
    pub first: Word,
    pub len: Word,
    pub access: Word,
    pub target: Word,
}

impl Directory {
    pub fn row_of(&self, key: u32) -> &RegionRow {
        &self.regions[(key >> 8) as usize % REGION_ROWS]
    }

    /// The process that has the bytes of `sge`, and their address there, if a QP of `domain` may use
    /// them with the rights `needs`.
    pub fn locate(&self, domain: u64, sge: Sge, needs: u64) -> Option<(u64, u64)> {
        let row = self.row_of(sge.key);
        if row.is_used.get() == 0 {
            row.is_used.swap(1);
        }
        if sge.key == 0 || row.key.get() != u64::from(sge.key) || row.domain.get() != domain {
            return None;
        }
        let offset = sge.address.checked_sub(row.first.get())?;
        let fits = offset.checked_add(sge.len.into())? <= row.len.get();
        (fits && row.access.get() & needs == needs)
            .then(|| (row.process.get(), row.target.get().wrapping_add(offset)))
    }

    /// Once the server has died: completes all that is posted as flushed, as far as the CQs have room.
    pub fn flush(&self, file: &[Word]) {
        let ring = |place: &Word| Ring::at(file, Place(place.get()));
        for sends in self.qps.iter().filter_map(ring) {
            let qp = &sends.header.qp;
            sends.loan.close();
            let sends = Some(sends).filter(|it| it.loan.borrower().is_none());
            for (queue, cq) in [(sends, &qp.send_cq), (ring(&qp.receives), &qp.receive_cq)] {
                if let (Some(queue), Some(cq)) =
                    (queue, self.cqs.get(cq.get() as usize).and_then(ring))
                {
                    while flush_one(queue, cq, qp.qpn.get() as u32) {}
                }
            }
        }
    }
}

fn flush_one(queue: Ring<'_>, cq: Ring<'_>, qpn: u32) -> bool {
    let holder = Holder::Server;
    if queue.count() == 0 || cq.header.producer.hold(holder).is_err() {
        return false;
    }
    let entry = queue.peek(0).and_then(<[Word]>::first).filter(|_| !cq.is_full());
    let Some(id) = entry.map(Word::get) else {
        cq.header.producer.release(holder);
        return false;
    };
    queue.discard(1);
    let flushed = Completion { id, status: Completion::FLUSHED, qpn, ..Completion::default() };
    cq.push(holder, &flushed.words(), Arming::Solicited).is_some()
}
