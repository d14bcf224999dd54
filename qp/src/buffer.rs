//! A host that is only memory and queues.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use alloc::{format, vec};
use core::ops::Range;

use crate::{Completion, Denied, Host, Outgoing, Receive, Span, Usage};

/// One region, whose addresses begin at 0 and which the peer may use in any way, with the queues round it.
#[derive(Debug, Default)]
pub struct Buffer {
    /// The region.
    pub memory: Vec<u8>,
    /// Its key, both local and remote.
    pub key: u32,
    /// The receives that are posted.
    pub receives: VecDeque<Receive>,
    /// The completions that have not been taken.
    pub completions: VecDeque<Completion>,
    /// The packets that are to be sent, each as [`Outgoing::write_to`] gives it.
    pub packets: VecDeque<Vec<u8>>,
}

impl Buffer {
    /// A region of `len` zeros.
    pub fn new(len: usize, key: u32) -> Self {
        Self { memory: vec![0; len], key, ..Self::default() }
    }

    /// Some bytes of the region.
    pub fn span(&self, range: Range<usize>) -> Span {
        Span { address: range.start as u64, len: range.len() as u32, key: self.key }
    }

    fn bytes(&mut self, Span { address, len, key }: Span) -> Result<&mut [u8], Denied> {
        let start = usize::try_from(address).ok().filter(|_| key == self.key);
        let bytes = start.and_then(|start| self.memory.get_mut(start..)?.get_mut(..len as usize));
        bytes.ok_or_else(|| {
            Denied(format!("the region has no {len} bytes at {address:#x} under the key {key:#x}"))
        })
    }
}

impl Host for Buffer {
    fn check(&mut self, span: Span, _: Usage) -> Result<(), Denied> {
        self.bytes(span).map(drop)
    }

    fn read(&mut self, span: Span, _: Usage) -> Result<Vec<u8>, Denied> {
        self.bytes(span).map(|memory| memory.to_vec())
    }

    fn write(&mut self, span: Span, _: Usage, bytes: &[u8]) -> Result<(), Denied> {
        self.bytes(span).map(|memory| memory.copy_from_slice(bytes))
    }

    fn next_receive(&mut self) -> Option<Receive> {
        self.receives.pop_front()
    }

    fn complete(&mut self, completion: Completion) {
        self.completions.extend(completion.is_wanted.then_some(completion));
    }

    fn transmit(&mut self, packet: &Outgoing<'_>) {
        let mut bytes = Vec::new();
        packet.write_to(&mut bytes);
        self.packets.push_back(bytes);
    }
}
