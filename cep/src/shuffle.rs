//! Numbers that cannot be predicted, and do not repeat.

const ROUNDS: usize = 22;
/// Enough at once for the compiler to use vector instructions.
const BATCH: usize = 32;

/// A counter behind the 32-bit block cipher Speck32/64, so no number repeats within 2^32. A comm ID
/// that was merely random would now and then be taken for a duplicate of one in the peer's timewait.
pub(crate) struct Shuffle {
    round_keys: [u16; ROUNDS],
    counter: u32,
    batch: [u32; BATCH],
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
        Self { round_keys, counter: 0, batch: [0; BATCH] }
    }

    #[inline]
    pub(crate) fn next(&mut self) -> u32 {
        let index = self.counter as usize % BATCH;
        if index == 0 {
            self.encrypt_batch();
        }
        self.counter = self.counter.wrapping_add(1);
        self.batch[index]
    }

    fn encrypt_batch(&mut self) {
        let mut high = [(self.counter >> 16) as u16; BATCH];
        let mut low: [u16; BATCH] =
            core::array::from_fn(|index| self.counter as u16 + index as u16);
        for key in self.round_keys {
            for (x, y) in high.iter_mut().zip(&mut low) {
                (*x, *y) = round((*x, *y), key);
            }
        }
        self.batch =
            core::array::from_fn(|index| u32::from(high[index]) << 16 | u32::from(low[index]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cipher_gives_its_published_test_vector() {
        let mut shuffle = Shuffle { counter: 0x6574_6940, ..Shuffle::new(0x1918_1110_0908_0100) };
        assert_eq!(core::iter::repeat_with(|| shuffle.next()).nth(0xc), Some(0xa868_42f2));
    }
}
