//! Randomness, drawn from the caller's seed.

use core::hash::Hasher;

use siphasher::sip::SipHasher13;

/// A keyed hash, and the random stream made from it.
#[derive(Debug, Clone)]
pub(crate) struct Entropy {
    keys: [u64; 2],
    draws: u64,
}

impl Entropy {
    pub(crate) fn new(seed: u128) -> Self {
        Self { keys: [seed as u64, (seed >> 64) as u64], draws: 0 }
    }

    #[inline(always)]
    fn hasher(&self) -> SipHasher13 {
        SipHasher13::new_with_keys(self.keys[0], self.keys[1])
    }

    /// Hashes a key that a peer chose, so that the peer cannot aim at one bucket.
    #[inline(always)]
    pub(crate) fn hash(&self, key: [u64; 2]) -> u32 {
        let mut hasher = self.hasher();
        hasher.write_u64(key[0]);
        hasher.write_u64(key[1]);
        hasher.finish() as u32
    }

    pub(crate) fn draw(&mut self) -> u64 {
        self.draws += 1;
        let mut hasher = self.hasher();
        hasher.write_u64(self.draws);
        hasher.finish()
    }
}
