//! Our comm IDs.

use rdma_mad::CommId;
use speck_cipher::Speck32_64;
use speck_cipher::cipher::{BlockCipherDecrypt, BlockCipherEncrypt, KeyInit};

/// A counter behind a 32-bit block cipher, so that IDs cannot be predicted and none comes twice
/// within 2^32. One that was merely random would now and then be taken for a duplicate of one in
/// the peer's timewait.
pub(crate) struct CommIds {
    cipher: Speck32_64,
    counter: u32,
}

impl CommIds {
    pub(crate) fn new(key: u64) -> Self {
        Self { cipher: Speck32_64::new(&key.to_be_bytes().into()), counter: 0 }
    }

    #[inline(never)]
    pub(crate) fn next(&mut self) -> CommId {
        self.counter = self.counter.wrapping_add(1);
        let mut block = self.counter.to_be_bytes().into();
        self.cipher.encrypt_block(&mut block);
        CommId::new(u32::from_be_bytes(block.into()))
    }

    /// The count that the newest ID was made from.
    pub(crate) fn count(&self) -> u32 {
        self.counter
    }

    /// The count that `id` was made from.
    pub(crate) fn count_of(&self, id: CommId) -> u32 {
        let mut block = id.get().to_be_bytes().into();
        self.cipher.decrypt_block(&mut block);
        u32::from_be_bytes(block.into())
    }
}
