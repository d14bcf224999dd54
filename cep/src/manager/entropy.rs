//! Randomness, drawn from the caller's seed.

use core::hash::Hasher;

use siphasher::sip::SipHasher13;

/// A stream of numbers that cannot be predicted without the seed.
#[derive(Debug, Clone)]
pub(crate) struct Entropy {
    hash: KeyedHash,
    draws: u64,
}

impl Entropy {
    pub(crate) fn new(seed: u128) -> Self {
        Self { hash: KeyedHash([seed as u64, (seed >> 64) as u64]), draws: 0 }
    }

    pub(crate) fn draw(&mut self) -> u64 {
        self.draws += 1;
        self.hash.of([self.draws])
    }

    /// A hash function with a new secret key.
    pub(crate) fn keyed_hash(&mut self) -> KeyedHash {
        KeyedHash([self.draw(), self.draw()])
    }
}

/// Hashes keys that a peer chose, so that the peer cannot aim them at one bucket.
#[derive(Debug, Clone, Copy)]
pub(crate) struct KeyedHash([u64; 2]);

impl KeyedHash {
    pub(crate) fn of<const N: usize>(self, words: [u64; N]) -> u64 {
        let mut hasher = SipHasher13::new_with_keys(self.0[0], self.0[1]);
        words.into_iter().for_each(|word| hasher.write_u64(word));
        hasher.finish()
    }
}
