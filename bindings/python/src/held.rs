//! A handle that Python can close.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use rdma_cep::{CallError, Error};

use crate::values::raise;
use crate::wait::lock;

/// A handle that can be closed. It is used and dropped without the GIL, because a call that ends a
/// connection waits for its `on_end` callback, which needs the GIL.
pub(crate) struct Held<T: Send + Sync>(Mutex<Option<Arc<T>>>);

impl<T: Send + Sync> Held<T> {
    pub(crate) fn new(handle: T) -> Self {
        Self(Mutex::new(Some(Arc::new(handle))))
    }

    pub(crate) fn share(&self) -> PyResult<Arc<T>> {
        lock(&self.0).clone().ok_or(Error::Closed).map_err(raise)
    }

    pub(crate) fn with<U: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&T) -> Result<U, Error> + Send,
    ) -> PyResult<U> {
        let handle = self.share()?;
        py.detach(move || work(&handle)).map_err(raise)
    }

    /// The same for `work` that neither blocks nor ends a connection. It keeps the GIL, since to release
    /// that costs a switch of threads whenever another is waiting for it.
    pub(crate) fn with_gil<U>(&self, work: impl FnOnce(&T) -> U) -> PyResult<U> {
        let result = lock(&self.0).as_deref().map(work);
        result.ok_or_else(|| raise(Error::Closed))
    }

    pub(crate) fn take(&self) -> PyResult<T> {
        let mut held = lock(&self.0);
        let taken =
            held.take().map(Arc::try_unwrap).transpose().map_err(|shared| *held = Some(shared));
        drop(held);
        let taken = taken.map_err(|()| raise(CallError::Invalid("another thread is using it")))?;
        taken.ok_or_else(|| raise(CallError::Invalid("it has been answered or closed")))
    }

    pub(crate) fn put_back(&self, handle: T) {
        *lock(&self.0) = Some(Arc::new(handle));
    }

    pub(crate) fn close(&self, py: Python<'_>) {
        let handle = lock(&self.0).take();
        if let Some(handle) = handle {
            py.detach(|| drop(handle));
        }
    }
}

impl<T: Send + Sync> Drop for Held<T> {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
    }
}
