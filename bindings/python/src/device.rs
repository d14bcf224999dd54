//! The device and its handles. Closing one drops what it holds.

use pyo3::prelude::*;
use rdma_cep::device::{self, Link, Listener, Request};
use rdma_cep::stack::End;
use rdma_cep::transport::UdpOptions;

use crate::held::Held;
use crate::values::{self, Address, Options, pair, raise};
use crate::wait::Wait;
use crate::work::{self, Work};

#[pyclass(frozen)]
pub(crate) struct Device(rdma_cep::Device);

#[pymethods]
impl Device {
    #[new]
    fn new(host: &str, udp_port: u16, options: Options<'_>) -> PyResult<Self> {
        let config = values::config_from(rdma_cep::Device::default_config(), &options)?;
        let udp = UdpOptions::new().port(udp_port).bind(values::ip(host)?)?;
        Ok(Self(rdma_cep::Device::with_config(udp, config)?))
    }

    fn listen(&self, address: Address) -> PyResult<DeviceListener> {
        let listener = self.0.listen(values::socket_address(&address)?).map_err(raise)?;
        Ok(DeviceListener { address: pair(listener.local_addr()), held: Held::new(listener) })
    }

    fn connect(
        &self,
        address: Address,
        qpn: Option<u32>,
        pdata: &[u8],
        options: Options<'_>,
    ) -> PyResult<Wait> {
        let params = values::connect_params(values::wanted_qpn(qpn)?, pdata, &options)?;
        Ok(Wait::new(self.0.connect(values::socket_address(&address)?, &params), DeviceLink::new))
    }

    fn register(&self, bytes: &[u8], access: u32) -> PyResult<Region> {
        let region = self.0.register(bytes, work::access(access)?).map_err(raise)?;
        Ok(Region { key: region.key(), size: region.size(), held: Held::new(region) })
    }

    fn counters(&self) -> Vec<(String, u64)> {
        values::counters(&self.0.counters())
    }

    fn close(&self, py: Python<'_>, seconds: f64) -> PyResult<()> {
        let limit = values::seconds(seconds)?;
        py.detach(|| self.0.close(limit));
        Ok(())
    }
}

#[pyclass(frozen)]
pub(crate) struct Region {
    #[pyo3(get)]
    key: u32,
    #[pyo3(get)]
    size: usize,
    held: Held<device::Region>,
}

#[pymethods]
impl Region {
    fn read(&self, py: Python<'_>, start: usize, end: usize) -> PyResult<Vec<u8>> {
        self.held.with(py, |region| region.read(start..end))
    }

    fn write(&self, py: Python<'_>, offset: usize, bytes: &[u8]) -> PyResult<()> {
        self.held.with(py, |region| region.write(offset, bytes))
    }

    fn close(&self, py: Python<'_>) {
        self.held.close(py);
    }
}

#[pyclass(frozen)]
pub(crate) struct DeviceListener {
    #[pyo3(get)]
    address: Address,
    held: Held<Listener>,
}

#[pymethods]
impl DeviceListener {
    fn request(&self, py: Python<'_>) -> PyResult<Wait> {
        let wrap = |it: Request| DeviceRequest {
            peer: pair(it.peer_addr()),
            pdata: it.pdata().data().to_vec(),
            held: Held::new(it),
        };
        self.held.with(py, |listener| Ok(Wait::new(listener.request(), wrap)))
    }

    fn close(&self, py: Python<'_>) {
        self.held.close(py);
    }
}

#[pyclass(frozen)]
pub(crate) struct DeviceRequest {
    #[pyo3(get)]
    peer: Address,
    #[pyo3(get)]
    pdata: Vec<u8>,
    held: Held<Request>,
}

#[pymethods]
impl DeviceRequest {
    fn accept(&self, qpn: Option<u32>, pdata: &[u8], options: Options<'_>) -> PyResult<Wait> {
        let params = values::accept_params(values::wanted_qpn(qpn)?, pdata, &options)?;
        Ok(Wait::new(self.held.take()?.accept(&params), DeviceLink::new))
    }

    fn reject(&self, py: Python<'_>, pdata: &[u8], reason: u16) -> PyResult<()> {
        self.held.with(py, |it| it.reject(&values::reject_params(pdata, reason)))?;
        self.held.close(py);
        Ok(())
    }

    fn delay(&self, py: Python<'_>, service_timeout: u8) -> PyResult<()> {
        let time = values::time_exponent(service_timeout)?;
        self.held.with(py, |it| it.delay(time))
    }
}

#[pyclass(frozen)]
pub(crate) struct DeviceLink {
    #[pyo3(get)]
    peer: Address,
    #[pyo3(get)]
    pdata: Vec<u8>,
    #[pyo3(get)]
    qpn: u32,
    held: Held<Link>,
}

impl DeviceLink {
    fn new(link: Link) -> Self {
        let (peer, pdata) = (pair(link.peer_addr()), link.pdata().data().to_vec());
        Self { peer, pdata, qpn: link.qpn().get(), held: Held::new(link) }
    }
}

fn why(end: End) -> Option<&'static str> {
    end.why.map(|why| why.name())
}

#[pymethods]
impl DeviceLink {
    fn qp_attrs<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        values::qp_attrs(py, self.held.with(py, |link| Ok(link.qp_attrs()))?)
    }

    fn post(&self, py: Python<'_>, work: &mut Work) -> PyResult<Wait> {
        let work = work.take()?;
        self.held.with(py, |link| Ok(Wait::new(link.post(work), |bytes| bytes)))
    }

    fn receive(&self, py: Python<'_>) -> PyResult<Wait> {
        self.held.with(py, |link| Ok(Wait::new(link.receive(), work::received)))
    }

    fn expose(
        &self,
        py: Python<'_>,
        region: &Region,
        start: usize,
        end: usize,
        access: u32,
    ) -> PyResult<u32> {
        let (region, access) = (region.held.share()?, work::access(access)?);
        Ok(self.held.with(py, |link| link.expose(&region, start..end, access))?.key)
    }

    fn invalidate(&self, py: Python<'_>, key: u32) -> PyResult<()> {
        self.held.with(py, |link| link.invalidate(key))
    }

    fn disconnect(&self, py: Python<'_>) -> PyResult<Wait> {
        self.held.with(py, |link| Ok(Wait::new(link.disconnect(), why)))
    }

    fn closed(&self, py: Python<'_>) -> PyResult<Wait> {
        self.held.with(py, |link| Ok(Wait::new(link.closed(), why)))
    }

    fn close(&self, py: Python<'_>) {
        self.held.close(py);
    }
}
