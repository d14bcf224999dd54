//! Regions on a thread's stack. The C library drops or reuses the stack's pages when the thread ends,
//! by calls of its own that no replaced function sees. So each thread tells of its own end.

use std::ffi::{c_int, c_uint};
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};

use crate::replacing::{at_load, replace};
use crate::{losses, sys};

/// Room for a `pthread_attr_t` on any architecture.
type Attributes = [u64; 16];
/// The function that a thread runs.
type Routine = unsafe extern "C-unwind" fn(usize) -> usize;

unsafe extern "C" {
    fn pthread_getattr_np(thread: usize, attributes: &mut Attributes) -> c_int;
    fn pthread_attr_getstack(attributes: &Attributes, start: &mut usize, len: &mut usize) -> c_int;
    fn pthread_attr_destroy(attributes: &mut Attributes) -> c_int;
    safe fn pthread_key_create(key: &AtomicU32, destructor: extern "C" fn(usize)) -> c_int;
    safe fn pthread_setspecific(key: c_uint, value: usize) -> c_int;
}

/// A thread that has a value under this key calls [`at_end`]. No key has the first value.
static KEY: AtomicU32 = AtomicU32::new(u32::MAX);

/// What a thread that has not begun yet is to run. It is not on the heap, since a thread's first
/// `free` would give it an arena that it may never need.
struct Start {
    /// 0 while this is free.
    routine: AtomicUsize,
    argument: AtomicUsize,
}

static STARTS: [Start; 1024] =
    [const { Start { routine: AtomicUsize::new(0), argument: AtomicUsize::new(0) } }; 1024];

at_load! { pthread_key_create(&KEY, at_end); }

replace! {
    pthread_create(thread: usize, attributes: Option<&Attributes>, routine: Routine, argument: usize) -> c_int = |next| {
        let create = |routine, argument| next(thread, attributes, routine, argument);
        // A stack that the program has given keeps its pages.
        let is_given = attributes.is_some_and(|attributes| stack_of(attributes).end != 0);
        if is_given { create(routine, argument) } else { watching(routine, argument, create) }
    };
    thrd_create(thread: usize, routine: Routine, argument: usize) -> c_int = |next| {
        watching(routine, argument, |routine, argument| next(thread, routine, argument))
    };
}

/// The stack that the attributes name. Its end is 0 if they name none.
fn stack_of(attributes: &Attributes) -> Range<usize> {
    let (mut start, mut len) = (0, 0);
    // SAFETY: the attributes have been set.
    unsafe { pthread_attr_getstack(attributes, &mut start, &mut len) };
    start..start.wrapping_add(len)
}

/// Has `create` make a thread that runs `routine`, and tells of its end.
fn watching(routine: Routine, argument: usize, create: impl Fn(Routine, usize) -> c_int) -> c_int {
    let take =
        |start: &Start| start.routine.compare_exchange(0, routine as usize, Acquire, Relaxed);
    let index = loop {
        match STARTS.iter().position(|start| take(start).is_ok()) {
            Some(index) => break index,
            // Each of the threads that have not begun frees one.
            None => sys::nap(),
        }
    };
    STARTS[index].argument.store(argument, Relaxed);
    let error = create(begin, index);
    if error != 0 {
        STARTS[index].routine.store(0, Release);
    }
    error
}

/// # Safety
/// `index` is of a start that [`watching`] has filled for this thread.
unsafe extern "C-unwind" fn begin(index: usize) -> usize {
    let argument = STARTS[index].argument.load(Relaxed);
    let routine = STARTS[index].routine.swap(0, Release);
    pthread_setspecific(KEY.load(Relaxed), 1);
    // SAFETY: it is the routine that the program gave, with its argument.
    unsafe { std::mem::transmute::<usize, Routine>(routine)(argument) }
}

extern "C" fn at_end(round: usize) {
    // The program's own destructors may still use a region, so ours waits for the second round.
    if round == 1 {
        pthread_setspecific(KEY.load(Relaxed), 2);
        return;
    }
    let mut attributes = [0; 16];
    // SAFETY: the attributes have room, and are read only once they are set.
    unsafe {
        if losses::with_regions().is_some()
            && pthread_getattr_np(sys::pthread_self(), &mut attributes) == 0
        {
            losses::lose(stack_of(&attributes));
            pthread_attr_destroy(&mut attributes);
        }
    }
}
