//! One wait, for blocking callers and for asyncio.

use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use rdma_cep::{CallError, Error};

use crate::values::{self, raise};

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A result that has yet to become a Python object, which needs the GIL.
type Finish = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

trait Pending: Send {
    fn block(&mut self, time: Duration) -> Option<Finish>;
    fn poll(&mut self, waker: &Waker) -> Option<Finish>;
}

/// A wait of an endpoint or of a device.
pub(crate) trait Source<T>:
    Future<Output = Result<T, Error>> + Unpin + Send + 'static
{
    fn block(&mut self, time: Duration) -> Option<Result<T, Error>>;
}

impl<T: Send + 'static> Source<T> for rdma_cep::Wait<T> {
    fn block(&mut self, time: Duration) -> Option<Result<T, Error>> {
        self.wait_timeout(time)
    }
}

impl<T: Send + 'static> Source<T> for rdma_cep::device::Wait<T> {
    fn block(&mut self, time: Duration) -> Option<Result<T, Error>> {
        self.wait_timeout(time)
    }
}

struct Mapped<S, T, U>(S, fn(T) -> U);

impl<S, T: Send + 'static, U: for<'py> IntoPyObject<'py> + 'static> Mapped<S, T, U> {
    fn finish(&self, result: Result<T, Error>) -> Finish {
        let map = self.1;
        Box::new(move |py| result.map(map).map_err(raise)?.into_py_any(py))
    }
}

impl<S: Source<T>, T: Send + 'static, U: for<'py> IntoPyObject<'py> + 'static> Pending
    for Mapped<S, T, U>
{
    fn block(&mut self, time: Duration) -> Option<Finish> {
        self.0.block(time).map(|result| self.finish(result))
    }

    fn poll(&mut self, waker: &Waker) -> Option<Finish> {
        let Poll::Ready(result) = Pin::new(&mut self.0).poll(&mut Context::from_waker(waker))
        else {
            return None;
        };
        Some(self.finish(result))
    }
}

enum State {
    Pending(Box<dyn Pending>),
    Completed,
    Cancelled,
}

/// Each method gives a list of the one result, or an empty one if there is none yet.
#[pyclass(frozen)]
pub(crate) struct Wait(Mutex<State>);

impl Wait {
    pub(crate) fn new<T: Send + 'static, U: for<'py> IntoPyObject<'py> + 'static>(
        wait: impl Source<T>,
        map: fn(T) -> U,
    ) -> Self {
        Self(Mutex::new(State::Pending(Box::new(Mapped(wait, map)))))
    }

    fn look(
        &self,
        py: Python<'_>,
        look: impl FnOnce(&mut dyn Pending) -> Option<Finish> + Send,
    ) -> PyResult<Vec<Py<PyAny>>> {
        let finish = py.detach(|| {
            let mut state = lock(&self.0);
            let finish = match &mut *state {
                State::Pending(pending) => look(&mut **pending),
                State::Completed => {
                    return Err(CallError::Invalid("the wait has given its result already").into());
                }
                State::Cancelled => return Err(Error::Cancelled),
            };
            // Dropping the wait now spares `cancel` a release of the GIL, which another thread would take.
            if finish.is_some() {
                *state = State::Completed;
            }
            Ok(finish)
        });
        finish.map_err(raise)?.map(|finish| finish(py)).into_iter().collect()
    }
}

#[pymethods]
impl Wait {
    fn block(&self, py: Python<'_>, seconds: f64) -> PyResult<Vec<Py<PyAny>>> {
        let time = values::seconds(seconds)?;
        self.look(py, |pending| pending.block(time))
    }

    /// If there is no result, `notifier` reports `key` when there may be.
    fn poll(&self, py: Python<'_>, notifier: &Notifier, key: u64) -> PyResult<Vec<Py<PyAny>>> {
        let waker = Waker::from(Arc::new(KeyWaker(Arc::clone(&notifier.0), key)));
        self.look(py, |pending| pending.poll(&waker))
    }

    fn cancel(&self, py: Python<'_>) {
        if !self.0.try_lock().is_ok_and(|state| matches!(*state, State::Completed)) {
            py.detach(|| *lock(&self.0) = State::Cancelled);
        }
    }
}

struct WokenKeys {
    keys: Mutex<Vec<u64>>,
    /// It holds a byte exactly while there are keys.
    pipe: (UnixStream, UnixStream),
}

/// Wakes an event loop through a descriptor, so that the endpoint's thread never needs the GIL.
#[pyclass(frozen)]
pub(crate) struct Notifier(Arc<WokenKeys>);

struct KeyWaker(Arc<WokenKeys>, u64);

impl Wake for KeyWaker {
    fn wake(self: Arc<Self>) {
        let mut keys = lock(&self.0.keys);
        if keys.is_empty() {
            let _ = (&self.0.pipe.1).write(&[1]);
        }
        keys.push(self.1);
    }
}

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(Arc::new(WokenKeys { keys: Mutex::default(), pipe: UnixStream::pair()? })))
    }

    fn fileno(&self) -> i32 {
        self.0.pipe.0.as_raw_fd()
    }

    fn take(&self) -> PyResult<Vec<u64>> {
        let mut keys = lock(&self.0.keys);
        if !keys.is_empty() {
            (&self.0.pipe.0).read_exact(&mut [0])?;
        }
        Ok(std::mem::take(&mut keys))
    }
}
