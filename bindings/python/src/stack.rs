//! The stack under a `Host`. Times are nanoseconds, and links and work are integers.

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use rdma_cep::mad::linux::Objection;
use rdma_cep::mad::roce::FrameError;
use rdma_cep::mad::{FlowLabel, Mtu, PKey, Psn, QpType, RetryCount, RnrTimer, Route, TimeExponent};
use rdma_cep::stack::{Attributes, Dropped, Event, Limits, LinkId};
use rdma_cep::{Instant, Qpn};

use crate::manager::{Manager, at};
use crate::values::{self, Address, Options, invalid, pair, raise};
use crate::work::{self, ByteArray, Received, Work};

/// The fields of an `rdma_cep.QpAttrs` that a QP needs.
#[derive(FromPyObject)]
pub(crate) struct Settled {
    qp_type: String,
    dgid: String,
    dest_qp_num: u32,
    rq_psn: u32,
    sq_psn: u32,
    path_mtu: usize,
    pkey: u16,
    traffic_class: u8,
    flow_label: u32,
    max_dest_rd_atomic: u8,
    max_rd_atomic: u8,
    timeout: u8,
    retry_cnt: u8,
    rnr_retry: u8,
    min_rnr_timer: u8,
}

/// An event's kind, its link or work, a request's listener, a result's bytes, and why work has failed.
type Happened = (&'static str, u64, u64, Vec<u8>, Option<String>);
/// How a link has ended: its outcome, why it was disconnected, a REJ's reason and data, and its cause.
type End = (&'static str, Option<&'static str>, Option<u16>, Vec<u8>, Option<String>);

#[pyclass(frozen)]
pub(crate) struct Stack(Py<Manager>);

impl Stack {
    fn with<T>(&self, work: impl FnOnce(&mut rdma_cep::stack::Stack<ByteArray>) -> T) -> T {
        Python::attach(|py| work(&mut self.0.borrow_mut(py).0))
    }
}

#[pymethods]
impl Stack {
    #[new]
    fn new(manager: Py<Manager>) -> Self {
        let (this, mut limits) = (Self(manager), Limits::default());
        // A testbench is its own user, so a message may be as long as the protocol allows.
        limits.max_message = 1 << 30;
        this.with(|stack| {
            stack.judge_as_linux();
            stack.set_limits(limits);
            stack.count_qpns_from(Qpn::masked(0x11));
        });
        this
    }

    fn register(&self, memory: Py<PyByteArray>, access: u32, key: Option<u32>) -> PyResult<u32> {
        let (memory, access) = (ByteArray(memory), work::access(access)?);
        let registered = self.with(|stack| match key {
            Some(key) => stack.register_as(key, memory, access).map(|()| key),
            None => stack.register(memory, access),
        });
        registered.map_err(raise)
    }

    fn deregister(&self, key: u32) -> PyResult<()> {
        self.with(|stack| stack.deregister(key)).map(drop).map_err(raise)
    }

    fn expose(&self, link: u64, key: u32, start: usize, end: usize, access: u32) -> PyResult<u32> {
        let access = work::access(access)?;
        self.with(|stack| stack.expose(LinkId(link), key, start..end, access)).map_err(raise)
    }

    fn invalidate(&self, link: u64, key: u32) -> PyResult<()> {
        self.with(|stack| stack.invalidate(LinkId(link), key)).map_err(raise)
    }

    fn connect(
        &self,
        now: u64,
        ends: [Address; 2],
        qpn: Option<u32>,
        pdata: &[u8],
        options: Options<'_>,
    ) -> PyResult<u64> {
        let params = values::connect_params(values::wanted_qpn(qpn)?, pdata, &options)?;
        let target = self.0.borrow_mut(options.py()).target(&ends)?;
        Ok(self.with(|stack| stack.connect(at(now), &target, &params)).map_err(raise)?.0)
    }

    fn accept(
        &self,
        now: u64,
        link: u64,
        qpn: Option<u32>,
        pdata: &[u8],
        options: Options<'_>,
    ) -> PyResult<()> {
        let params = values::accept_params(values::wanted_qpn(qpn)?, pdata, &options)?;
        self.with(|stack| stack.accept(at(now), LinkId(link), &params)).map_err(raise)
    }

    fn reject(&self, now: u64, link: u64, pdata: &[u8], reason: u16) -> PyResult<()> {
        let params = values::reject_params(pdata, reason);
        self.with(|stack| stack.reject(at(now), LinkId(link), &params)).map_err(raise)
    }

    fn delay(&self, now: u64, link: u64, service_timeout: u8) -> PyResult<()> {
        let time = values::time_exponent(service_timeout)?;
        self.with(|stack| stack.delay(at(now), LinkId(link), time)).map_err(raise)
    }

    fn attach(&self, ip: &str, qpn: u32, attrs: Settled) -> PyResult<u64> {
        let mut route = Route::ip(values::ip(ip)?, values::ip(&attrs.dgid)?);
        (route.traffic_class, route.flow_label) =
            (attrs.traffic_class, FlowLabel::masked(attrs.flow_label));
        let attributes = Attributes {
            path: route.path(),
            path_mtu: Mtu::of_bytes(attrs.path_mtu)
                .ok_or_else(|| invalid("there is no such MTU"))?,
            pkey: PKey::new(attrs.pkey),
            dest_qp_num: Qpn::masked(attrs.dest_qp_num),
            rq_psn: Psn::masked(attrs.rq_psn),
            sq_psn: Psn::masked(attrs.sq_psn),
            max_rd_atomic: attrs.max_rd_atomic,
            max_dest_rd_atomic: attrs.max_dest_rd_atomic,
            min_rnr_timer: RnrTimer::masked(attrs.min_rnr_timer),
            timeout: TimeExponent::masked(attrs.timeout),
            retry_cnt: RetryCount::masked(attrs.retry_cnt),
            rnr_retry: RetryCount::masked(attrs.rnr_retry),
            ..Attributes::default()
        };
        let qp_type = if attrs.qp_type == "UC" { QpType::Uc } else { QpType::Rc };
        let qpn = Qpn::new(values::wanted_qpn(Some(qpn))?).map_err(invalid)?;
        Ok(self.with(|stack| stack.attach(qpn, qp_type, attributes)).map_err(raise)?.0)
    }

    fn disconnect(&self, now: u64, link: u64) -> PyResult<()> {
        self.with(|stack| stack.disconnect(at(now), LinkId(link))).map_err(raise)
    }

    fn release(&self, now: u64, link: u64) -> PyResult<()> {
        self.with(|stack| stack.release(at(now), LinkId(link))).map_err(raise)
    }

    fn post(&self, link: u64, work: &mut Work) -> PyResult<u64> {
        let work = work.take()?;
        Ok(self.with(|stack| stack.post(LinkId(link), work)).map_err(raise)?.0)
    }

    fn receive(&self, link: u64) -> PyResult<Option<Received>> {
        Ok(self.with(|stack| stack.receive(LinkId(link))).map_err(raise)?.map(work::received))
    }

    /// Gives the peer's address and its private data.
    fn peer(&self, link: u64) -> PyResult<(Address, Vec<u8>)> {
        let info = self.with(|stack| stack.link(LinkId(link)).cloned()).map_err(raise)?;
        Ok((pair(info.peer), info.pdata.map(|it| it.data().to_vec()).unwrap_or_default()))
    }

    /// Gives the number and the attributes of a link's QP.
    fn qp<'py>(&self, py: Python<'py>, link: u64) -> PyResult<(u32, Bound<'py, PyAny>)> {
        let info = self.with(|stack| stack.link(LinkId(link)).cloned()).map_err(raise)?;
        let (qpn, attrs) = info.qpn.zip(info.attrs).ok_or_else(|| invalid("the link has no QP"))?;
        Ok((qpn.get(), values::qp_attrs(py, attrs)?))
    }

    fn end(&self, link: u64) -> PyResult<End> {
        let end =
            self.with(|stack| stack.link(LinkId(link)).map(|it| it.end.clone())).map_err(raise)?;
        let end = end.ok_or_else(|| invalid("the link has not ended"))?;
        let pdata = end.pdata.map(|it| it.data().to_vec()).unwrap_or_default();
        let (name, reason) = (values::outcome_name(end.outcome), values::reason_of(end.outcome));
        Ok((name, end.why.map(|why| why.name()), reason, pdata, end.cause))
    }

    fn handle_packet(&self, now: u64, packet: &[u8]) {
        self.with(|stack| stack.handle_packet(at(now), packet));
    }

    fn packets(&self, now: u64) -> Vec<Vec<u8>> {
        self.with(|stack| stack.packets(at(now)))
    }

    fn deadline(&self) -> Option<u64> {
        Some(self.with(|stack| stack.poll_timeout())?.duration_since(Instant::ORIGIN).as_nanos()
            as u64)
    }

    fn next_event(&self) -> Option<Happened> {
        loop {
            return Some(match self.with(|stack| stack.poll_event())? {
                Event::Request { link, listener } => {
                    ("request", link.0, listener.to_bits(), Vec::new(), None)
                }
                Event::Established(link) => ("established", link.0, 0, Vec::new(), None),
                Event::Readable(link) => ("readable", link.0, 0, Vec::new(), None),
                Event::Ended(link) => ("ended", link.0, 0, Vec::new(), None),
                Event::Completed { work, result: Ok(bytes) } => {
                    ("completed", work.0, 0, bytes, None)
                }
                Event::Completed { work, result: Err(error) } => {
                    ("completed", work.0, 0, Vec::new(), Some(error.to_string()))
                }
                _ => continue,
            });
        }
    }

    /// The exception that says why a packet was not taken.
    fn next_dropped(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        let dropped = self.with(|stack| stack.poll_dropped())?;
        let (name, qpn) = match dropped {
            Dropped::NoQp(qpn) => ("DataPacket", Some(qpn.get())),
            Dropped::Objection(Objection::Frame(FrameError::Icrc { .. })) => ("BadIcrc", None),
            _ => ("Garbage", None),
        };
        Some(values::packet_error(name, dropped.to_string(), qpn).into_value(py).into_any())
    }
}
