//! Work, messages and memory, as a host and a device both take them.

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyByteArrayMethods, PySlice};
use rdma_cep::stack::{self, Access, Memory, Message, Remote};

use crate::values::invalid;

/// An address and a key.
pub(crate) type Place = (u64, u32);
/// The fields of an `rdma_cep.Received`.
pub(crate) type Received = (Vec<u8>, Option<u32>, Option<u32>);

fn remote((address, key): Place) -> Remote {
    Remote { address, key }
}

pub(crate) fn received(message: Message) -> Received {
    (message.data, message.immediate, message.invalidated)
}

pub(crate) fn access(bits: u32) -> PyResult<Access> {
    let remote = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
    Access::from_bits(bits)
        .filter(|it| remote.contains(*it))
        .ok_or_else(|| invalid("give flags of `Access`"))
}

/// Work that has yet to be posted.
#[pyclass]
pub(crate) struct Work(Option<stack::Work>);

impl Work {
    pub(crate) fn take(&mut self) -> PyResult<stack::Work> {
        self.0.take().ok_or_else(|| invalid("the work has been posted already"))
    }
}

#[pymethods]
impl Work {
    #[staticmethod]
    fn send(data: &[u8], immediate: Option<u32>, invalidate: Option<u32>) -> PyResult<Self> {
        let data = data.into();
        Ok(Self(Some(match (immediate, invalidate) {
            (_, None) => stack::Work::Send { data, immediate },
            (None, Some(key)) => stack::Work::SendAndInvalidate { data, key },
            _ => {
                return Err(invalid(
                    "a SEND has immediate data or invalidates a key, but not both",
                ));
            }
        })))
    }

    #[staticmethod]
    fn write(to: Place, data: &[u8], immediate: Option<u32>) -> Self {
        Self(Some(stack::Work::Write { to: remote(to), data: data.into(), immediate }))
    }

    #[staticmethod]
    fn read(from: Place, len: u32) -> Self {
        Self(Some(stack::Work::Read { from: remote(from), len }))
    }

    #[staticmethod]
    fn fetch_add(at: Place, add: u64) -> Self {
        Self(Some(stack::Work::FetchAdd { at: remote(at), add }))
    }

    #[staticmethod]
    fn compare_swap(at: Place, compare: u64, swap: u64) -> Self {
        Self(Some(stack::Work::CompareSwap { at: remote(at), compare, swap }))
    }
}

/// A host's region, which its program reads and writes directly.
pub(crate) struct ByteArray(pub(crate) Py<PyByteArray>);

impl ByteArray {
    /// The program may have shortened the array, and a slice beyond its end would lengthen it.
    fn slice<'py>(
        &self,
        py: Python<'py>,
        offset: usize,
        len: usize,
    ) -> Option<Bound<'py, PySlice>> {
        let end = offset.checked_add(len).filter(|end| *end <= self.0.bind(py).len())?;
        Some(PySlice::new(py, offset as isize, end as isize, 1))
    }
}

impl Memory for ByteArray {
    fn size(&self) -> usize {
        Python::attach(|py| self.0.bind(py).len())
    }

    fn load(&self, offset: usize, len: usize) -> Option<Vec<u8>> {
        Python::attach(|py| {
            let part = self.0.bind(py).get_item(self.slice(py, offset, len)?).ok()?;
            Some(part.cast::<PyByteArray>().ok()?.to_vec())
        })
    }

    fn store(&mut self, offset: usize, bytes: &[u8]) -> Option<()> {
        Python::attach(|py| {
            self.0.bind(py).set_item(self.slice(py, offset, bytes.len())?, bytes).ok()
        })
    }
}
