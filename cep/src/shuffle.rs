//! Numbers that cannot be predicted, and do not repeat.

const ROUNDS: usize = 22;
/// Enough at once for the compiler to use vector instructions.
pub(crate) const BATCH: usize = 32;

/// A counter behind the 32-bit block cipher Speck32/64, so no number repeats within 2^32. A comm ID
/// that was merely random would now and then be taken for a duplicate of one in the peer's timewait.
pub(crate) struct Shuffle {
    round_keys: [u16; ROUNDS],
    counter: u32,
}

#[inline]
fn round((x, y): (u16, u16), key: u16) -> (u16, u16) {
    let x = x.rotate_right(7).wrapping_add(y) ^ key;
    (x, y.rotate_left(2) ^ x)
}

impl Shuffle {
    pub(crate) fn new(key: u64) -> Self {
        let (mut key, mut words) = (key as u16, [16, 32, 48].map(|shift| (key >> shift) as u16));
        let round_keys = core::array::from_fn(|index| {
            let own = key;
            (words[index % 3], key) = round((words[index % 3], key), index as u16);
            own
        });
        Self { round_keys, counter: 0 }
    }

    pub(crate) fn next_batch(&mut self) -> [u32; BATCH] {
        let mut high = [(self.counter >> 16) as u16; BATCH];
        let mut low: [u16; BATCH] =
            core::array::from_fn(|index| self.counter as u16 + index as u16);
        for key in self.round_keys {
            for (x, y) in high.iter_mut().zip(&mut low) {
                (*x, *y) = round((*x, *y), key);
            }
        }
        self.counter = self.counter.wrapping_add(BATCH as u32);
        core::array::from_fn(|index| u32::from(high[index]) << 16 | u32::from(low[index]))
    }
}

/// The numbers of a [`Shuffle`], one at a time.
pub(crate) struct Draws {
    shuffle: Shuffle,
    batch: [u32; BATCH],
    left: usize,
}

impl Draws {
    pub(crate) fn new(key: u64) -> Self {
        Self { shuffle: Shuffle::new(key), batch: [0; BATCH], left: 0 }
    }

    #[inline]
    pub(crate) fn next(&mut self) -> u32 {
        if self.left == 0 {
            (self.batch, self.left) = (self.shuffle.next_batch(), BATCH);
        }
        self.left -= 1;
        self.batch[self.left]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cipher_gives_its_published_test_vector() {
        let mut shuffle = Shuffle { counter: 0x6574_6940, ..Shuffle::new(0x1918_1110_0908_0100) };
        assert_eq!(shuffle.next_batch()[0xc], 0xa868_42f2);
    }
}
