//! Everything random, drawn from the caller's seed.

use core::hash::Hasher;

use rdma_mad::CommId;
use siphasher::sip::SipHasher13;

/// What a value is for. Each purpose has a stream of its own.
#[derive(Clone, Copy)]
enum Purpose {
    Draw = 1,
    CommId,
}

/// A keyed hash, and the random streams made from it.
#[derive(Debug, Clone)]
pub(crate) struct Entropy {
    keyed: SipHasher13,
    draws: u64,
    comm_ids: u32,
}

impl Entropy {
    pub(crate) fn new(seed: u128) -> Self {
        let keyed = SipHasher13::new_with_keys(seed as u64, (seed >> 64) as u64);
        Self { keyed, draws: 0, comm_ids: 0 }
    }

    /// Hashes a key that a peer chose, so that the peer cannot aim at one bucket.
    #[inline]
    pub(crate) fn hash(&self, key: u128) -> u32 {
        let mut hasher = self.keyed;
        hasher.write_u64(key as u64);
        hasher.write_u64((key >> 64) as u64);
        hasher.finish() as u32
    }

    #[inline]
    fn stream(&self, purpose: Purpose, position: u64) -> u64 {
        let mut hasher = self.keyed;
        hasher.write_u64(position << 8 | purpose as u64);
        hasher.finish()
    }

    #[inline]
    pub(crate) fn draw(&mut self) -> u64 {
        self.draws += 1;
        self.stream(Purpose::Draw, self.draws)
    }

    /// A counter behind a Feistel cipher: unpredictable, yet no ID repeats within 2^32. A merely
    /// random ID would now and then be taken for a duplicate of one in the peer's timewait.
    #[inline]
    pub(crate) fn comm_id(&mut self) -> CommId {
        self.comm_ids = self.comm_ids.wrapping_add(1);
        let (mut left, mut right) = ((self.comm_ids >> 16) as u16, self.comm_ids as u16);
        for round in 0..4 {
            let mask = self.stream(Purpose::CommId, u64::from(right) << 2 | round) as u16;
            (left, right) = (right, left ^ mask);
        }
        CommId::new(u32::from(left) << 16 | u32::from(right))
    }
}
