//! The endpoint and its handles. Closing one drops what it holds.

use pyo3::prelude::*;
use rdma_cep::mad::PKey;
use rdma_cep::transport::{OutputFile, Tap, UdpOptions, Via};
use rdma_cep::{CLOSE_LIMIT, DatagramPeer};

use crate::held::Held;
use crate::values::{self, Address, Options, invalid, outcome_name, pair, raise};
use crate::wait::Wait;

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
        let via: Via = via.parse().map_err(invalid)?;
        if via == Via::Udp && pkey.is_some() {
            return Err(invalid("only via='umad' takes a pkey"));
        }
        let transport = via.open(ip, &UdpOptions::new().port(udp_port), pkey.map(PKey::new))?;
        let Some(path) = pcap else {
            return Ok(Self(rdma_cep::Endpoint::with_config(transport, config)?));
        };
        let (recording, writer) = OutputFile::create(&path)?;
        let endpoint = rdma_cep::Endpoint::with_config(Tap::of(transport, writer)?, config)?;
        Ok(recording.keep().map(|()| Self(endpoint))?)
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

    fn listen_for_lookups(&self, address: Address) -> PyResult<LookupListener> {
        let listener =
            self.0.listen_for_lookups(values::socket_address(&address)?).map_err(raise)?;
        Ok(LookupListener { address: pair(listener.local_addr()), held: Held::new(listener) })
    }

    fn resolve(&self, address: Address, pdata: &[u8], timeout: Option<f64>) -> PyResult<Wait> {
        let (peer, params) =
            (values::socket_address(&address)?, values::resolve_params(pdata, timeout)?);
        let answer = |it: DatagramPeer| (it.qpn.get(), it.qkey.get(), it.pdata.data().to_vec());
        Ok(Wait::new(self.0.resolve(peer, &params), answer))
    }

    fn counters(&self) -> Vec<(String, u64)> {
        values::counters(&self.0.counters())
    }

    fn close(&self, py: Python<'_>) -> Wait {
        Wait::new(py.detach(|| self.0.shutdown(CLOSE_LIMIT)), |()| true)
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
        self.held.with_gil(|listener| Wait::new(listener.request(), Request::new))
    }

    fn close(&self, py: Python<'_>) {
        self.held.close(py);
    }
}

#[pyclass(frozen)]
pub(crate) struct LookupListener {
    #[pyo3(get)]
    address: Address,
    held: Held<rdma_cep::LookupListener>,
}

#[pymethods]
impl LookupListener {
    fn lookup(&self, py: Python<'_>) -> PyResult<Wait> {
        let wrap = |it: rdma_cep::Lookup| Lookup {
            peer: pair(it.peer_addr()),
            pdata: it.pdata().data().to_vec(),
            held: Held::new(it),
        };
        self.held.with(py, |listener| Ok(Wait::new(listener.lookup(), wrap)))
    }

    fn close(&self, py: Python<'_>) {
        self.held.close(py);
    }
}

#[pyclass(frozen)]
pub(crate) struct Lookup {
    #[pyo3(get)]
    peer: Address,
    #[pyo3(get)]
    pdata: Vec<u8>,
    held: Held<rdma_cep::Lookup>,
}

#[pymethods]
impl Lookup {
    fn answer(&self, py: Python<'_>, qp: Option<(u32, u32)>, pdata: &[u8]) -> PyResult<()> {
        let params = values::answer_params(qp, pdata)?;
        self.held.with(py, |it| it.answer(&params)).map(|()| self.held.close(py))
    }
}

/// An exception is printed, as one in `__del__` is. Once the interpreter exits, nothing is called.
fn call_back(callback: Py<PyAny>) {
    Python::try_attach(|py| callback.call0(py).map_err(|error| error.write_unraisable(py, None)));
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
                values::qp_attrs(py, self.held.with(py, |handle| handle.flat_qp_attrs())?)
            }

            fn on_end(&self, py: Python<'_>, callback: Py<PyAny>) -> PyResult<()> {
                self.held.with(py, |handle| Ok(handle.on_end(|| call_back(callback))))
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
        let accepting = self.held.take()?.try_accept(&params).map_err(|refused| {
            self.held.put_back(refused.handle);
            raise(refused.error)
        })?;
        Ok(Wait::new(accepting, Connection::new))
    }

    fn reject(&self, py: Python<'_>, pdata: &[u8], reason: u16) -> PyResult<()> {
        self.held.with(py, |it| it.reject(&values::reject_params(pdata, reason))).map(|()| self.close(py))
    }

    fn delay(&self, py: Python<'_>) -> PyResult<()> {
        self.held.with(py, |it| it.delay())
    }
});

peer_handle!(Reply {
    fn confirm(&self, py: Python<'_>) -> PyResult<Connection> {
        let reply = self.held.take()?;
        py.detach(|| reply.confirm()).map(Connection::new).map_err(raise)
    }

    fn reject(&self, py: Python<'_>, pdata: &[u8], reason: u16) -> PyResult<()> {
        self.held.with(py, |it| it.reject(&values::reject_params(pdata, reason))).map(|()| self.close(py))
    }

    fn delay(&self, py: Python<'_>) -> PyResult<()> {
        self.held.with(py, |it| it.delay())
    }
});

peer_handle!(Connection {
    fn disconnect(&self, py: Python<'_>) -> PyResult<Wait> {
        self.held.with(py, |it| Ok(Wait::new(it.disconnect(), outcome_name)))
    }

    fn why(&self, py: Python<'_>) -> PyResult<Option<&'static str>> {
        self.held.with(py, |it| Ok(it.disconnect_reason().map(|why| why.name())))
    }

    fn disconnected(&self) -> PyResult<Wait> {
        self.held.with_gil(|it| Wait::new(it.disconnected(), outcome_name))
    }
});
