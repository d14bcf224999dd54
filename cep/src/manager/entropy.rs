//! Randomness, drawn from the caller's seed.

use core::hash::Hasher;

use siphasher::sip::SipHasher13;

/// A stream of numbers that cannot be predicted without the seed.
#[derive(Debug, Clone)]
pub(crate) struct Entropy {
    secret: [u64; 2],
    draws: u64,
    /// What is left of the last draw, if only half of it was used.
    spare: Option<u32>,
}

impl Entropy {
    pub(crate) fn new(seed: u128) -> Self {
        Self { secret: [seed as u64, (seed >> 64) as u64], draws: 0, spare: None }
    }

    pub(crate) fn draw(&mut self) -> u64 {
        self.draws += 1;
        siphash(self.secret, [self.draws])
    }

    /// One hash serves two of these draws, which halves the cost of the most frequent ones.
    pub(crate) fn draw_half(&mut self) -> u32 {
        self.spare.take().unwrap_or_else(|| {
            let both = self.draw();
            self.spare = Some((both >> 32) as u32);
            both as u32
        })
    }

    /// Another source, whose numbers tell nothing of this one's, and which changes none of them.
    #[cfg(feature = "stack")]
    pub(crate) fn split(&self) -> Self {
        // The count of draws never reaches these.
        let secret = [u64::MAX, u64::MAX - 1].map(|count| siphash(self.secret, [count]));
        Self { secret, draws: 0, spare: None }
    }

    /// A hash function with a new secret.
    pub(crate) fn keyed_hash(&mut self) -> KeyedHash {
        KeyedHash { secret: [self.draw(), self.draw()], last: None }
    }
}

/// Hashes keys that a peer chose, so that the peer cannot aim them at one bucket.
#[derive(Clone)]
pub(crate) struct KeyedHash {
    secret: [u64; 2],
    /// Traffic comes in runs, and a key that is looked up is often inserted next. So remembering the
    /// last key and its hash spares most of the hashing.
    last: Option<((u64, u64), u32)>,
}

impl KeyedHash {
    #[inline]
    pub(crate) fn of(&mut self, key: (u64, u64)) -> u32 {
        match self.last {
            Some((last, hash)) if last == key => hash,
            _ => self.of_new(key),
        }
    }

    #[inline(never)]
    fn of_new(&mut self, key: (u64, u64)) -> u32 {
        self.last.insert((key, siphash(self.secret, [key.0, key.1]) as u32)).1
    }
}

fn siphash<const N: usize>(secret: [u64; 2], words: [u64; N]) -> u64 {
    let mut hasher = SipHasher13::new_with_keys(secret[0], secret[1]);
    words.into_iter().for_each(|word| hasher.write_u64(word));
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_depends_on_its_key_and_not_on_the_key_before() {
        let mut hash = Entropy::new(1).keyed_hash();
        let [a, a_again, b, a_later] = [(1, 2), (1, 2), (1, 3), (1, 2)].map(|key| hash.of(key));
        assert_eq!([a_again, a_later], [a; 2]);
        assert_ne!(a, b);
    }
}
