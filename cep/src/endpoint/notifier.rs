//! A descriptor that becomes readable on demand.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};

use rustix::event::{EventfdFlags, eventfd};

/// A descriptor for an event loop of your own. It becomes readable when a [`Wait`](crate::Wait)
/// that was [`check`](crate::Wait::check)ed with it may have completed.
///
/// When it is readable, [`clear`](Self::clear) it, and then check those waits again.
#[derive(Debug, Clone)]
pub struct Notifier(Arc<EventFd>);

#[derive(Debug)]
struct EventFd(OwnedFd);

impl Wake for EventFd {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        // It fails only when the count is full, and then it is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl Notifier {
    /// Opens a descriptor that is not readable.
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(EventFd(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))))
    }

    /// Makes the descriptor unreadable again.
    pub fn clear(&self) {
        // It fails only when it is clear already.
        let _ = rustix::io::read(self, &mut [0; 8]);
    }

    /// Makes the descriptor readable.
    #[cfg(feature = "stack")]
    pub(crate) fn notify(&self) {
        self.0.wake_by_ref();
    }

    pub(super) fn waker(&self) -> Waker {
        Arc::clone(&self.0).into()
    }
}

impl AsFd for Notifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}
