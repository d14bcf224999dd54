//! CRC-32 from a table of 64 bytes, for firmware. `crc32fast` needs 16 KiB.

const fn step_forward(register: u32) -> u32 {
    (register >> 1) ^ ((register & 1) * 0xedb8_8320)
}

static BY_NIBBLE: [u32; 16] = {
    let (mut table, mut nibble) = ([0; 16], 0);
    while nibble < table.len() {
        table[nibble] = step_forward(step_forward(step_forward(step_forward(nibble as u32))));
        nibble += 1;
    }
    table
};

#[derive(Clone)]
pub(super) struct Hasher(u32);

impl Hasher {
    pub(super) fn new() -> Self {
        Self(!0)
    }

    pub(super) fn update(&mut self, bytes: &[u8]) {
        let step = |register: u32| register >> 4 ^ BY_NIBBLE[register as usize & 15];
        self.0 =
            bytes.iter().fold(self.0, |register, &byte| step(step(register ^ u32::from(byte))));
    }

    pub(super) fn finalize(self) -> u32 {
        !self.0
    }
}

#[cfg(test)]
#[test]
fn it_is_the_same_crc() {
    let (mut crc, bytes) = (Hasher::new(), core::array::from_fn::<u8, 256, _>(|at| at as u8));
    bytes.chunks(100).for_each(|part| crc.update(part));
    assert_eq!(crc.finalize(), crc32fast::hash(&bytes));
}
