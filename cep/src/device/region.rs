//! Memory that peers can reach.

use std::ops::Range;
use std::sync::Arc;
use std::vec::Vec;

use super::core::Owner;
use crate::stack::{Access, Memory, Remote};
use crate::{CallError, Error};

const OUTSIDE: CallError = CallError::Invalid("those bytes are not all within the region");

/// Some bytes that the device serves to its peers. Their addresses count from 0. Dropping the region
/// makes its key and its windows invalid.
#[derive(Debug)]
pub struct Region {
    pub(super) owner: Arc<Owner>,
    key: u32,
    size: usize,
}

impl Region {
    pub(super) fn new(owner: &Arc<Owner>, bytes: Vec<u8>, access: Access) -> Result<Self, Error> {
        let size = bytes.len();
        let key = owner.call(|state, _| Ok(state.stack.register(bytes, access)?))?;
        Ok(Self { owner: Arc::clone(owner), key, size })
    }

    /// The key that a peer needs. It is random, and whoever knows it can use the region.
    pub fn key(&self) -> u32 {
        self.key
    }

    /// How many bytes it has.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Where its first byte is, for a peer.
    pub fn remote(&self) -> Remote {
        Remote { address: 0, key: self.key }
    }

    /// A copy of some of its bytes.
    pub fn read(&self, range: Range<usize>) -> Result<Vec<u8>, Error> {
        self.owner.inspect(|state| {
            Ok(state.stack.memory(self.key)?.load(range.start, range.len()).ok_or(OUTSIDE)?)
        })
    }

    /// Replaces the bytes from `offset` on.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.owner.inspect(|state| {
            Ok(state.stack.memory(self.key)?.store(offset, bytes).ok_or(OUTSIDE)?)
        })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // This fails only after a fork, when the region is the parent's.
        let _ = self.owner.inspect(|state| Ok(state.stack.deregister(self.key)?));
    }
}
