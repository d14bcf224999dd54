//! Sharing a manager where there is no operating system.

use crate::Manager;

/// A [`Manager`] behind a spin lock, for firmware with several cores.
///
/// The lock does not mask interrupts. A handler that may have interrupted its holder must use
/// [`try_with`](Self::try_with).
#[derive(Debug)]
pub struct SharedManager(spin::mutex::SpinMutex<Manager>);

impl SharedManager {
    /// Takes over `manager`.
    pub const fn new(manager: Manager) -> Self {
        Self(spin::mutex::SpinMutex::new(manager))
    }

    /// Runs `work` on the manager, spinning until it is free.
    pub fn with<T>(&self, work: impl FnOnce(&mut Manager) -> T) -> T {
        work(&mut self.0.lock())
    }

    /// Runs `work` on the manager, unless it is in use.
    pub fn try_with<T>(&self, work: impl FnOnce(&mut Manager) -> T) -> Option<T> {
        self.0.try_lock().map(|mut manager| work(&mut manager))
    }
}
