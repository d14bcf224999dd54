//! Places for a context's rings, in the file that it shares with its program.

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::layouts::MapInfo;
use crate::abi::directory::Directory;
use crate::abi::loan::Loan;
use crate::abi::ring::{Header, Place, Ring};
use crate::abi::word::Layout;
use crate::allowance::{Allowance, Charge};
use crate::memory::{Mapping, RingFile};
use crate::refusal::{Result, refusal};

/// A ring up to this size keeps its memory for the next one, which saves the faults of new pages.
const MAX_KEPT_LEN: u64 = 1 << 14;
/// A resize copies its entries while all else waits, so it is refused for more than this many.
const MAX_MOVED: u32 = 1 << 15;

fn whole_pages(len: u64) -> u64 {
    len.next_multiple_of(rustix::param::page_size() as u64)
}

pub(super) struct Rings {
    pub(super) file: Rc<dyn RingFile>,
    /// The first mapping, which has the directory.
    first: Mapping,
    allowance: Allowance,
    spare: RefCell<Spare>,
}

struct Spare {
    newest: Mapping,
    /// No ring has ever been at or after this offset.
    end: u64,
    /// The offsets of rings that have gone, by their lengths.
    free: FxHashMap<u64, Vec<u64>>,
}

impl Rings {
    pub(super) fn new(file: Rc<dyn RingFile>, allowance: Allowance) -> Result<Rc<Self>> {
        let end = whole_pages(size_of::<Directory>() as u64);
        let first = file.grow(end)?;
        let (len, spare) = (
            size_of_val((*first).as_ref()),
            Spare { newest: Rc::clone(&first), end, free: FxHashMap::default() }.into(),
        );
        let rings = Self { file, first, allowance, spare };
        rings.directory().file_len.put(len as u64);
        Ok(rings.into())
    }

    pub(super) fn directory(&self) -> &Directory {
        Directory::over((*self.first).as_ref()).expect("the file began with this size")
    }

    /// A ring for at least `capacity` entries of `entry_len` bytes. If `is_exact`, it takes no more.
    pub(super) fn add(
        self: &Rc<Self>,
        capacity: u32,
        entry_len: usize,
        is_exact: bool,
    ) -> Result<Rc<RingMemory>> {
        let (slots, slot_len) = ((capacity + 1).next_power_of_two(), entry_len.next_power_of_two());
        let len = whole_pages(Place::new(0, slots, slot_len).size());
        let (_charge, spare) = (self.allowance.take(len)?, &mut *self.spare.borrow_mut());
        let offset = match spare.free.get_mut(&len).and_then(Vec::pop) {
            Some(offset) => offset,
            None => {
                if size_of_val((*spare.newest).as_ref()) < (spare.end + len) as usize {
                    spare.newest = self.file.grow(spare.end + len)?;
                    self.directory().file_len.put(size_of_val((*spare.newest).as_ref()) as u64);
                }
                spare.end += len;
                spare.end - len
            }
        };
        let (place, mapping) = (Place::new(offset, slots, slot_len), Rc::clone(&spare.newest));
        let words = &(*mapping).as_ref()[offset as usize / 8..place.end() as usize / 8];
        for word in words[..Header::WORDS]
            .iter()
            .chain(&words[words.len() - Loan::WORDS..][..Loan::COUNTED])
        {
            word.put(0);
        }
        let capacity = if is_exact { capacity } else { slots - 1 };
        Ok(Rc::new(RingMemory { rings: Rc::clone(self), mapping, place, capacity, _charge }))
    }
}

/// The memory of one ring, which goes back to its file when this is dropped.
pub(super) struct RingMemory {
    rings: Rc<Rings>,
    mapping: Mapping,
    pub(super) place: Place,
    pub(super) capacity: u32,
    _charge: Charge,
}

impl RingMemory {
    /// The ring of a CQ.
    pub(super) fn completions(&self) -> Ring<'_> {
        Ring::at((*self.mapping).as_ref(), self.place).expect("the mapping was made to hold it")
    }

    /// The ring of a work queue, which shows the program no more room than its capacity.
    pub(super) fn work(&self) -> Ring<'_> {
        self.completions().limited_to(self.capacity)
    }

    pub(super) fn map_info(&self) -> MapInfo {
        MapInfo {
            offset: self.place.offset(),
            len: whole_pages(self.place.size()) as u32,
            reserved: 0,
        }
    }
}

impl Drop for RingMemory {
    fn drop(&mut self) {
        let (offset, len) = (self.place.offset(), whole_pages(self.place.size()));
        if len > MAX_KEPT_LEN {
            self.rings.file.discard(offset, len);
        }
        self.rings.spare.borrow_mut().free.entry(len).or_default().push(offset);
    }
}

/// Copies the entries of `old` to `new`, which is empty and has room for `capacity`.
pub(super) fn move_entries(old: Ring<'_>, new: Ring<'_>, capacity: u32) -> Result<()> {
    let count = old.count();
    if count > capacity {
        return Err(refusal!(
            INVAL,
            "the queue holds {count} entries, and the new size is {capacity}"
        ));
    } else if count > MAX_MOVED {
        return Err(refusal!(
            BUSY,
            "the queue holds {count} entries, and a resize moves {MAX_MOVED} at most"
        ));
    }
    for (position, from) in (0..count).filter_map(|position| Some((position, old.peek(position)?)))
    {
        for (to, from) in new.slot(position).iter().zip(from) {
            to.put(from.get());
        }
    }
    new.header.producer.set(count);
    Ok(())
}
