//! As much of the ABI as the shim must know: where a command points into the program's memory.

use crate::wire::{self, code::*};

/// The size of an event up to its ECE options, which is the least that a caller may have room for.
pub(crate) const SHORTEST_EVENT: usize = 324;

/// A cheap test that spares nearly all of a program's other writes a system call.
pub(crate) fn might_be(mut bytes: &[u8]) -> bool {
    bytes.len() < 8 || wire::take(&mut bytes).map(u32::from_ne_bytes) < Some(256)
}

/// A command whose header is whole. The server finds all other faults.
#[derive(Clone, Copy)]
pub(crate) struct Command<'a> {
    pub(crate) code: u32,
    /// How many bytes the response may have.
    pub(crate) room: usize,
    body: &'a [u8],
}

impl<'a> Command<'a> {
    pub(crate) fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        let code = u32::from_ne_bytes(wire::take(&mut bytes)?);
        let len = u16::from_ne_bytes(wire::take(&mut bytes)?);
        let room = u16::from_ne_bytes(wire::take(&mut bytes)?).into();
        (usize::from(len) <= bytes.len()).then_some(Self { code, room, body: bytes })
    }

    fn at<const N: usize>(self, offset: usize) -> Option<[u8; N]> {
        wire::take(&mut self.body.get(offset..)?)
    }

    /// Where its response goes, if it has one.
    pub(crate) fn response_address(self) -> Option<u64> {
        let offset = match self.code {
            CREATE_ID => 8,
            DESTROY_ID | QUERY_ROUTE | INIT_QP_ATTR | GET_EVENT | MIGRATE_ID | QUERY => 0,
            _ => return None,
        };
        Some(self.at(offset).map_or(0, u64::from_ne_bytes))
    }

    /// The ID and the argument of a command that begins with a response address.
    pub(crate) fn operands(self) -> Option<[u32; 2]> {
        Some([self.at(8)?, self.at(12)?].map(u32::from_ne_bytes))
    }

    /// The address and the length of an option's value.
    pub(crate) fn option(self) -> Option<(u64, usize)> {
        let (address, len) = (u64::from_ne_bytes(self.at(0)?), u32::from_ne_bytes(self.at(20)?));
        (self.code == SET_OPTION && len != 0).then_some((address, len as usize))
    }

    /// The descriptor that an ID is to migrate from.
    pub(crate) fn source_channel(self) -> Option<i32> {
        self.at(12).map(i32::from_ne_bytes).filter(|_| self.code == MIGRATE_ID)
    }
}

/// The event that tells an ID that its device is gone.
pub(crate) fn device_removal(id: u32, uid: u64, room: usize) -> Vec<u8> {
    let mut event = [&uid.to_ne_bytes()[..], &id.to_ne_bytes(), &11u32.to_ne_bytes()].concat();
    event.resize(room.min(SHORTEST_EVENT + 12), 0);
    event
}
