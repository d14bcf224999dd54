//! As much of the ABI as the shim must know: where a command points into the program's memory,
//! and what it asks of which ID.

use crate::wire::{self, Promise, code::*};

/// The size of an event up to its ECE options, which is the least that a caller may have room for.
pub(crate) const SHORTEST_EVENT: usize = 324;

/// The private data that fits any connect, and any accept.
const CONNECT_DATA: u8 = 56;
const ACCEPT_DATA: u8 = 196;

/// A cheap test that spares nearly all of a program's other writes a system call.
pub(crate) fn might_be(mut bytes: &[u8]) -> bool {
    bytes.len() < 8 || wire::take(&mut bytes).map(u32::from_ne_bytes) < Some(256)
}

/// A command whose header is whole. The server finds all other faults.
#[derive(Clone, Copy)]
pub(crate) struct Command<'a> {
    /// All that the program wrote.
    pub(crate) bytes: &'a [u8],
    pub(crate) code: u32,
    /// How many bytes the response may have.
    pub(crate) room: usize,
    body: &'a [u8],
}

impl<'a> Command<'a> {
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut rest = bytes;
        let code = u32::from_ne_bytes(wire::take(&mut rest)?);
        let len = u16::from_ne_bytes(wire::take(&mut rest)?);
        let room = u16::from_ne_bytes(wire::take(&mut rest)?).into();
        Some(Self { bytes, code, room, body: rest.get(..len.into())? })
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

    /// The ID, and the promise that would cover this command.
    pub(crate) fn promise(self) -> Option<(u32, Promise)> {
        let word = |offset| self.at(offset).map(u32::from_ne_bytes);
        // The end of an offer, and the ID that follows it.
        let offer = |offset: usize| {
            let ([data_len, .., is_valid], _) = (self.at::<8>(offset + 264)?, word(offset + 276)?);
            Some((word(offset + 272)?, (is_valid != 0).then_some(data_len)))
        };
        match self.code {
            RESOLVE_ROUTE if word(4)? != 0 => Some((word(0)?, Promise::ResolveRoute)),
            DISCONNECT => Some((word(0)?, Promise::Disconnect)),
            DESTROY_ID if self.room >= 4 => Some((word(8)?, Promise::Destroy)),
            CONNECT => match offer(0)? {
                (id, Some(..=CONNECT_DATA)) => Some((id, Promise::Connect)),
                _ => None,
            },
            ACCEPT => match offer(8)? {
                (id, Some(..=ACCEPT_DATA)) => Some((id, Promise::Accept)),
                (id, None) => Some((id, Promise::Confirm)),
                _ => None,
            },
            _ => None,
        }
    }

    /// The user's name for the ID, in an accept.
    pub(crate) fn uid(self) -> u64 {
        self.at(0).map_or(0, u64::from_ne_bytes)
    }

    /// The ID that it destroys or migrates.
    pub(crate) fn leaving_id(self) -> Option<u32> {
        self.at(8).map(u32::from_ne_bytes).filter(|_| matches!(self.code, DESTROY_ID | MIGRATE_ID))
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
