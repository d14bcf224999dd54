//! The allocator. During a call on a bare manager, it takes from the memory that the caller gave.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

use linked_list_allocator::Heap;

#[cfg(feature = "linux")]
std::thread_local!(static CURRENT: core::cell::Cell<*mut Heap> = const { core::cell::Cell::new(ptr::null_mut()) });
#[cfg(feature = "linux")]
fn swap_current(heap: *mut Heap) -> *mut Heap {
    CURRENT.replace(heap)
}

/// With no threads to tell apart, calls must not overlap, unless they nest as an interrupt's does.
#[cfg(not(feature = "linux"))]
fn swap_current(heap: *mut Heap) -> *mut Heap {
    use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};
    static CURRENT: AtomicPtr<Heap> = AtomicPtr::new(ptr::null_mut());
    // Not every processor has an atomic swap.
    let before = CURRENT.load(Relaxed);
    CURRENT.store(heap, Relaxed);
    before
}

/// Makes a heap the one in use, until this is dropped. A null one stands for the system's.
pub(crate) struct InUse(*mut Heap);

impl InUse {
    /// # Safety
    /// Nothing else may use `heap` meanwhile.
    pub(crate) unsafe fn new(heap: *mut Heap) -> Self {
        Self(swap_current(heap))
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        swap_current(self.0);
    }
}

fn with_current<T>(work: impl FnOnce(&mut Heap) -> T) -> Option<T> {
    let taken = InUse(swap_current(ptr::null_mut()));
    // SAFETY: `InUse::new` lent it, and it is taken out of use for as long as this borrow lasts.
    unsafe { taken.0.as_mut() }.map(work)
}

/// Whether `bytes` could be had in one piece.
pub(crate) fn has_room(bytes: usize) -> bool {
    let layout = Layout::from_size_align(bytes, 8).unwrap_or(Layout::new::<u8>());
    let probe = |heap: &mut Heap| {
        // SAFETY: the piece has just come from this heap, with this layout.
        heap.allocate_first_fit(layout).map(|piece| unsafe { heap.deallocate(piece, layout) })
    };
    with_current(probe).is_none_or(|probed| probed.is_ok())
}

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

// SAFETY: the heap and the system each keep the contract, and a piece goes back where it lies.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        #[cfg(feature = "linux")]
        if std::thread::panicking() {
            // SAFETY: the caller keeps the contract. A panic's message must not live in an arena.
            return unsafe { std::alloc::System.alloc(layout) };
        }
        match with_current(|heap| heap.allocate_first_fit(layout)) {
            Some(Ok(piece)) => piece.as_ptr(),
            #[cfg(feature = "linux")]
            // SAFETY: the caller keeps the contract.
            None => unsafe { std::alloc::System.alloc(layout) },
            _ => ptr::null_mut(),
        }
    }

    unsafe fn dealloc(&self, piece: *mut u8, layout: Layout) {
        let _was_the_arenas = with_current(|heap| {
            let own = NonNull::new(piece).filter(|_| (heap.bottom()..heap.top()).contains(&piece));
            // SAFETY: it came from this heap, with this layout.
            own.map(|piece| unsafe { heap.deallocate(piece, layout) })
        });
        #[cfg(feature = "linux")]
        if _was_the_arenas.flatten().is_none() {
            // SAFETY: what is not the arena's is the system's.
            unsafe { std::alloc::System.dealloc(piece, layout) }
        }
    }
}
