//! Regions on a thread's stack. The C library drops or reuses the stack's pages when the thread ends,
//! by calls of its own that no replaced function sees.

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::Range;

use crate::{losses, sys};

/// Room for a `pthread_attr_t` on any architecture.
type Attributes = [u64; 16];

unsafe extern "C" {
    safe fn pthread_self() -> usize;
    fn pthread_getattr_np(thread: usize, attributes: &mut Attributes) -> c_int;
    fn pthread_attr_getstack(attributes: &Attributes, start: &mut usize, len: &mut usize) -> c_int;
    fn pthread_attr_destroy(attributes: &mut Attributes) -> c_int;
}

struct Stack {
    whole: Range<usize>,
    /// From the first byte that the thread has registered there to the last.
    registered: Cell<Option<(usize, usize)>>,
}

thread_local! {
    static STACK: Stack = Stack { whole: own_stack(), registered: Cell::new(None) };
}

fn own_stack() -> Range<usize> {
    let (mut attributes, mut start, mut len) = ([0; 16], 0, 0);
    // SAFETY: the attributes have room, and are read only once they are set.
    unsafe {
        if pthread_getattr_np(pthread_self(), &mut attributes) == 0 {
            pthread_attr_getstack(&attributes, &mut start, &mut len);
            pthread_attr_destroy(&mut attributes);
        }
    }
    start..start + len
}

/// This thread is registering `range`. If that is on its stack, it goes when the thread ends.
pub(crate) fn note_region(Range { start, end }: Range<usize>) {
    // The first thread's stack lasts as long as the process.
    if sys::thread_id() == sys::process_id() {
        return;
    }
    let _ = STACK.try_with(|stack| {
        if stack.whole.start <= start && end <= stack.whole.end {
            let (first, last) = stack.registered.get().unwrap_or((start, end));
            stack.registered.set(Some((first.min(start), last.max(end))));
        }
    });
}

impl Drop for Stack {
    fn drop(&mut self) {
        if let Some((start, end)) = self.registered.get() {
            losses::lose(start..end);
        }
    }
}
