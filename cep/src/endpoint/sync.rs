//! Locks, channels and threads. Unit tests get shuttle's, which try one interleaving after another.

use std::sync::{PoisonError, TryLockError};
#[cfg(not(test))]
pub(super) use std::{
    sync::{Mutex, MutexGuard, mpsc},
    thread,
};

#[cfg(test)]
pub(super) use shuttle::{
    sync::{Mutex, MutexGuard, mpsc},
    thread,
};

/// A panic under a lock can only come from the application's own code, such as its transport. The
/// other handles must still be able to close.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}
