//! A connected QP, whose region is a `bytearray`. Times are nanoseconds.

use std::collections::HashMap;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyByteArrayMethods, PySlice};
use rdma_cep::mad::roce::{self, DataPacket, Flow};
use rdma_cep::mad::{FlowLabel, Mtu, PKey, Psn, Qpn, RetryCount, RnrTimer, Route, TimeExponent};
use rdma_qp::{
    Attributes, Completion, Data, Denied, Extra, Host, MAX_MESSAGE, Operation, Outgoing, Receive,
    Request, Service, Span, State, Status, Usage,
};

use crate::values::{self, invalid};

/// The key of the buffer that the next message goes to. Those of READs have their work's ID.
const INBOX: u32 = 0;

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

/// Work that has ended: its ID or 0 for a receive, its data, its immediate data, and why it failed.
type Ended = (u64, Vec<u8>, Option<u32>, Option<String>);

/// What the QP runs on. The peer reaches only `memory`.
struct Surroundings {
    memory: Py<PyByteArray>,
    rkey: u32,
    /// The local buffers by their keys. Each grows as it is filled.
    buffers: HashMap<u32, Vec<u8>>,
    may_receive: bool,
    flow: Flow,
    packets: Vec<Vec<u8>>,
    ended: Vec<Ended>,
    /// Why work last failed, or a packet was refused.
    cause: String,
}

impl Surroundings {
    fn with_region<T>(
        &self,
        Span { address, len, key }: Span,
        work: impl FnOnce(&Bound<'_, PyByteArray>, Bound<'_, PySlice>) -> PyResult<T>,
    ) -> Result<T, Denied> {
        Python::attach(|py| {
            let (memory, end) = (self.memory.bind(py), address.saturating_add(len.into()));
            if key != self.rkey || end > memory.len() as u64 {
                let region =
                    format!("{} bytes from 0, with the key {:#x}", memory.len(), self.rkey);
                return Err(Denied(format!(
                    "the peer named {len} bytes at {address:#x} with the key {key:#x}, and we have {region}"
                )));
            }
            let slice = PySlice::new(py, address as isize, end as isize, 1);
            work(memory, slice).map_err(|error| Denied(error.to_string()))
        })
    }
}

impl Host for Surroundings {
    fn check(&mut self, span: Span, usage: Usage) -> Result<(), Denied> {
        if usage == Usage::LocalWrite { Ok(()) } else { self.with_region(span, |_, _| Ok(())) }
    }

    fn read(&mut self, span: Span, _: Usage) -> Result<Vec<u8>, Denied> {
        self.with_region(span, |memory, slice| memory.get_item(slice)?.extract())
    }

    fn write(&mut self, span: Span, usage: Usage, bytes: &[u8]) -> Result<(), Denied> {
        if usage != Usage::LocalWrite {
            return self.with_region(span, |memory, slice| memory.set_item(slice, bytes));
        }
        let buffer = self.buffers.entry(span.key).or_default();
        buffer.resize(span.address as usize, 0);
        buffer.extend(bytes);
        Ok(())
    }

    fn next_receive(&mut self) -> Option<Receive> {
        let spans = vec![Span { address: 0, len: MAX_MESSAGE, key: INBOX }];
        self.may_receive.then_some(Receive { id: INBOX.into(), spans })
    }

    fn next_receive_to_flush(&mut self) -> Option<Receive> {
        None
    }

    fn complete(&mut self, Completion { id, status, extra, .. }: Completion) {
        let data = self.buffers.remove(&(id as u32)).unwrap_or_default();
        let immediate =
            if let Extra::Immediate(it) = extra { Some(u32::from_be_bytes(it)) } else { None };
        let failure = (status != Status::Success).then(|| format!("{status:?}: {}", self.cause));
        self.ended.push((id, data, immediate, failure));
    }

    fn transmit(&mut self, packet: &Outgoing<'_>) {
        let (mut payload, mut whole) = (Vec::new(), Vec::new());
        packet.write_to(&mut payload);
        self.flow.write_data(&DataPacket::parse(&payload).expect("the QP made it"), &mut whole);
        self.packets.push(whole);
    }

    fn explain(&mut self, _: Status, cause: &str) {
        self.cause = cause.into();
    }
}

#[pyclass]
pub(crate) struct Qp(rdma_qp::Qp, Surroundings);

impl Qp {
    fn post(&mut self, id: u32, operation: Operation, data: Data) -> PyResult<()> {
        self.0.post(Request::new(id.into(), operation, data)).map_err(|denied| invalid(denied.0))
    }
}

#[pymethods]
impl Qp {
    #[new]
    fn new(
        ip: &str,
        qpn: u32,
        attrs: Settled,
        memory: Py<PyByteArray>,
        rkey: u32,
    ) -> PyResult<Self> {
        let mut route = Route::ip(values::ip(ip)?, values::ip(&attrs.dgid)?);
        (route.pkey, route.traffic_class) = (PKey::new(attrs.pkey), attrs.traffic_class);
        route.flow_label = FlowLabel::masked(attrs.flow_label);
        let service = if attrs.qp_type == "UC" { Service::Uc } else { Service::Rc };
        let mut qp = rdma_qp::Qp::new(service, Qpn::new(qpn).map_err(invalid)?);
        *qp.attributes_mut() = Attributes {
            path: route.path(),
            path_mtu: Mtu::of_bytes(attrs.path_mtu)
                .ok_or_else(|| invalid("there is no such MTU"))?,
            pkey: route.pkey,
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
        let (flow, cause) =
            (Flow::of_adapter(&route).map_err(invalid)?, "the connection has ended".into());
        let (buffers, packets, ended) = Default::default();
        let mut host =
            Surroundings { memory, rkey, buffers, may_receive: true, flow, packets, ended, cause };
        for state in [State::Init, State::ReadyToReceive, State::ReadyToSend] {
            qp.set_state(state, &mut host);
        }
        Ok(Self(qp, host))
    }

    fn send(&mut self, id: u32, data: &[u8], immediate: Option<u32>) -> PyResult<()> {
        let extra = immediate.map_or(Extra::None, |it| Extra::Immediate(it.to_be_bytes()));
        self.post(id, Operation::Send(extra), Data::Inline(data.into()))
    }

    fn write(
        &mut self,
        id: u32,
        address: u64,
        key: u32,
        data: &[u8],
        immediate: Option<u32>,
    ) -> PyResult<()> {
        let immediate = immediate.map(u32::to_be_bytes);
        self.post(id, Operation::Write { address, key, immediate }, Data::Inline(data.into()))
    }

    fn read(&mut self, id: u32, address: u64, key: u32, len: u32) -> PyResult<()> {
        self.post(
            id,
            Operation::Read { address, key },
            Data::Spans(vec![Span { address: 0, len, key: id }]),
        )
    }

    /// Unless it `may_receive`, a SEND draws an RNR NAK.
    fn handle_packet(&mut self, now: u64, packet: &[u8], may_receive: bool) -> PyResult<()> {
        let (route, data) = roce::receive_data(packet).map_err(invalid)?;
        self.1.may_receive = may_receive;
        self.0.handle_packet(Duration::from_nanos(now), &route, &data, &mut self.1);
        Ok(())
    }

    /// Gives the packets to send, and the work that has ended.
    fn run(&mut self, now: u64) -> (Vec<Vec<u8>>, Vec<Ended>) {
        while self.0.run(Duration::from_nanos(now), &mut self.1) {}
        (std::mem::take(&mut self.1.packets), std::mem::take(&mut self.1.ended))
    }

    fn stop(&mut self) {
        self.0.set_state(State::Error, &mut self.1);
    }

    /// Why it has failed, if it has.
    fn failure(&self) -> Option<&str> {
        (self.0.state() == State::Error).then_some(&self.1.cause)
    }

    fn deadline(&self) -> Option<u64> {
        self.0.deadline().map(|due| due.as_nanos() as u64)
    }
}
