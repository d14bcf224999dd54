//! Giving the system back the memory that a storm of connections has left free.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

/// Fewer connections leave too little to matter.
const STORM: usize = 4096;
/// By then the endpoint has shrunk its own tables.
const DELAY: Duration = Duration::from_secs(10);

/// The C library keeps small pieces that are freed, unless they lie at the end of its heap.
#[derive(Default)]
pub(super) struct Trim {
    peak: usize,
    due: Option<Instant>,
}

impl Trim {
    /// Takes the number of connections.
    pub(super) fn note(&mut self, open: usize) {
        self.peak = self.peak.max(open);
        if self.peak >= STORM && open <= self.peak / 8 {
            (self.peak, self.due) = (open, Some(Instant::now() + DELAY));
        }
    }

    /// Waits until a storm is well over, and then trims. It gives `None` at once if there was none.
    pub(super) async fn run(&mut self) -> Option<()> {
        sleep_until(self.due?).await;
        self.due = None;
        #[cfg(target_env = "gnu")]
        #[allow(unsafe_code, reason = "no crate wraps this call")]
        // SAFETY: it takes no pointer, and locks the allocator itself.
        unsafe {
            libc::malloc_trim(0);
        }
        Some(())
    }
}
