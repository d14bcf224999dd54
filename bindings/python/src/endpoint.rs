//! The endpoint and its handles. Closing one drops what it holds.

use std::sync::Mutex;

use pyo3::prelude::*;
use rdma_cep::mad::PKey;
use rdma_cep::transport::{Tap, Transport, UdpOptions, Umad};
use rdma_cep::{Error, RejectParams};

use crate::values::{self, Address, Options, invalid, outcome_name, pair, raise};
use crate::wait::{Wait, lock};

struct Held<T>(Mutex<Option<T>>);

impl<T: Send> Held<T> {
    fn new(handle: T) -> Self {
        Self(Mutex::new(Some(handle)))
    }

    /// `work` must not run Python, since another thread may wait for the lock with the GIL.
    fn with<U>(&self, work: impl FnOnce(&T) -> Result<U, Error>) -> Result<U, Error> {
        lock(&self.0).as_ref().ok_or(Error::Closed).and_then(work)
    }

    fn take(&self) -> PyResult<T> {
        let handle = lock(&self.0).take();
        handle.ok_or_else(|| raise(rdma_cep::CallError::Invalid("it has been answered or closed")))
    }

    fn close(&self, py: Python<'_>) {
        let handle = lock(&self.0).take();
        py.detach(|| drop(handle));
    }
}

#[pyclass(frozen)]
pub(crate) struct Endpoint(rdma_cep::Endpoint);

#[pymethods]
impl Endpoint {
    #[new]
    fn new(
        host: &str,
        via: &str,
        udp_port: u16,
        pkey: Option<u16>,
        pcap: Option<std::path::PathBuf>,
        options: Options<'_>,
    ) -> PyResult<Self> {
        let (ip, config) = (values::ip(host)?, values::config(&options)?);
        let mut transport: Box<dyn Transport> = match (via, pkey) {
            ("udp", None) => Box::new(UdpOptions::new().port(udp_port).bind(ip)?),
            ("umad", None) => Box::new(Umad::open(ip)?),
            ("umad", Some(pkey)) => Box::new(Umad::open(ip)?.in_partition(PKey::new(pkey))?),
            _ => return Err(invalid("via is 'udp' or 'umad', and only 'umad' takes a pkey")),
        };
        if let Some(path) = pcap {
            transport = Box::new(Tap::of(
                transport,
                std::io::BufWriter::new(std::fs::File::create(path)?),
            )?);
        }
        Ok(Self(rdma_cep::Endpoint::with_config(transport, config)?))
    }

    fn listen(&self, address: Address) -> PyResult<Listener> {
        let listener = self.0.listen(values::socket_address(&address)?).map_err(raise)?;
        Ok(Listener { address: pair(listener.local_addr()), held: Held::new(listener) })
    }

    fn connect(
        &self,
        address: Address,
        qpn: u32,
        pdata: &[u8],
        options: Options<'_>,
    ) -> PyResult<Wait> {
        let (peer, params) =
            (values::socket_address(&address)?, values::connect_params(qpn, pdata, &options)?);
        Ok(Wait::new(self.0.connect(peer, &params), Connection::new))
    }

    fn start_connect(
        &self,
        address: Address,
        qpn: u32,
        pdata: &[u8],
        options: Options<'_>,
    ) -> PyResult<Wait> {
        let (peer, params) =
            (values::socket_address(&address)?, values::connect_params(qpn, pdata, &options)?);
        Ok(Wait::new(self.0.start_connect(peer, &params), Reply::new))
    }

    fn counters(&self) -> Vec<(String, u64)> {
        values::counters(&self.0.counters())
    }

    fn shutdown(&self, seconds: f64) -> PyResult<Wait> {
        Ok(Wait::new(self.0.shutdown(values::seconds(seconds)?), |()| true))
    }
}

#[pyclass(frozen)]
pub(crate) struct Listener {
    #[pyo3(get)]
    address: Address,
    held: Held<rdma_cep::Listener>,
}

#[pymethods]
impl Listener {
    fn request(&self) -> PyResult<Wait> {
        self.held.with(|listener| Ok(Wait::new(listener.request(), Request::new))).map_err(raise)
    }

    fn close(&self, py: Python<'_>) {
        self.held.close(py);
    }
}

/// A handle that has a peer. What it knows of that outlives its closing.
macro_rules! peer_handle {
    ($name:ident { $($methods:tt)* }) => {
        #[pyclass(frozen)]
        pub(crate) struct $name {
            #[pyo3(get)]
            local: Address,
            #[pyo3(get)]
            peer: Address,
            #[pyo3(get)]
            pdata: Vec<u8>,
            held: Held<rdma_cep::$name>,
        }

        impl $name {
            fn new(handle: rdma_cep::$name) -> Self {
                let (local, peer) = (pair(handle.local_addr()), pair(handle.peer_addr()));
                Self { local, peer, pdata: handle.pdata().data().to_vec(), held: Held::new(handle) }
            }
        }

        #[pymethods]
        impl $name {
            fn qp_attrs<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
                values::qp_attrs(py, |stage| self.held.with(|handle| handle.qp_attrs(stage)))
            }

            fn close(&self, py: Python<'_>) {
                self.held.close(py);
            }

            $($methods)*
        }
    };
}

peer_handle!(Request {
    fn accept(&self, qpn: u32, pdata: &[u8], options: Options<'_>) -> PyResult<Wait> {
        let params = values::accept_params(qpn, pdata, &options)?;
        Ok(Wait::new(self.held.take()?.accept(&params), Connection::new))
    }

    fn reject(&self, pdata: &[u8]) -> PyResult<()> {
        self.held.take()?.reject(&RejectParams::new().pdata(pdata)).map_err(raise)
    }
});

peer_handle!(Reply {
    fn confirm(&self) -> PyResult<Connection> {
        self.held.take()?.confirm().map(Connection::new).map_err(raise)
    }

    fn reject(&self, pdata: &[u8]) -> PyResult<()> {
        self.held.take()?.reject(&RejectParams::new().pdata(pdata)).map_err(raise)
    }
});

peer_handle!(Connection {
    fn disconnect(&self) -> PyResult<Wait> {
        self.held.with(|it| Ok(Wait::new(it.disconnect(), outcome_name))).map_err(raise)
    }

    fn disconnected(&self) -> PyResult<Wait> {
        self.held.with(|it| Ok(Wait::new(it.disconnected(), outcome_name))).map_err(raise)
    }
});
