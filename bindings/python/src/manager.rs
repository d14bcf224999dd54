//! The bare manager. Times are nanoseconds, and cids are integers.

use std::time::Duration;

use pyo3::prelude::*;
use rdma_cep::mad::Route;
use rdma_cep::mad::roce::Packet;
use rdma_cep::{Cid, EventKind, Instant, RejectParams};

use crate::values::{self, Address, Options, invalid, outcome_name, pair, raise};

/// The cid, the kind, the listener, the outcome and the reject reason.
type Event = (u64, &'static str, Option<u64>, Option<&'static str>, Option<u16>);

#[pyclass]
pub(crate) struct Manager(rdma_cep::Manager);

fn at(nanoseconds: u64) -> Instant {
    Instant::ORIGIN + Duration::from_nanos(nanoseconds)
}

impl Manager {
    fn cid(&self, bits: u64) -> PyResult<Cid> {
        self.0
            .cid(bits)
            .ok_or_else(|| invalid(format_args!("cid {bits} is unknown or was destroyed")))
    }
}

#[pymethods]
impl Manager {
    #[new]
    fn new(seed: u128, options: Options<'_>) -> PyResult<Self> {
        Ok(Self(rdma_cep::Manager::new(values::config(&options)?, seed)))
    }

    fn listen(&mut self, address: Address) -> PyResult<u64> {
        self.0.listen_at(values::socket_address(&address)?).map(Cid::to_bits).map_err(raise)
    }

    fn addresses(&self, cid: u64) -> PyResult<(Address, Address)> {
        Ok(self.0.addresses(self.cid(cid)?).map_err(raise)?.map(pair).into())
    }

    fn connect(
        &mut self,
        now: u64,
        ends: [Address; 2],
        qpn: u32,
        pdata: &[u8],
        options: Options<'_>,
    ) -> PyResult<u64> {
        let (local, peer) = (values::socket_address(&ends[0])?, values::socket_address(&ends[1])?);
        let params = values::connect_params(qpn, pdata, &options)?;
        let target = self.0.target(local, peer).map_err(raise)?;
        self.0.connect(at(now), &target, &params).map(Cid::to_bits).map_err(raise)
    }

    fn accept(
        &mut self,
        now: u64,
        cid: u64,
        qpn: u32,
        pdata: &[u8],
        options: Options<'_>,
    ) -> PyResult<()> {
        self.0
            .accept(at(now), self.cid(cid)?, &values::accept_params(qpn, pdata, &options)?)
            .map_err(raise)
    }

    fn confirm(&mut self, now: u64, cid: u64, pdata: &[u8]) -> PyResult<()> {
        self.0.confirm(at(now), self.cid(cid)?, pdata).map_err(raise)
    }

    fn reject(&mut self, now: u64, cid: u64, pdata: &[u8]) -> PyResult<()> {
        self.0.reject(at(now), self.cid(cid)?, &RejectParams::new().pdata(pdata)).map_err(raise)
    }

    fn disconnect(&mut self, now: u64, cid: u64, pdata: &[u8]) -> PyResult<()> {
        self.0.disconnect(at(now), self.cid(cid)?, pdata).map_err(raise)
    }

    fn destroy(&mut self, now: u64, cid: u64) -> PyResult<()> {
        self.0.destroy(at(now), self.cid(cid)?).map_err(raise)
    }

    fn handle_packet(&mut self, now: u64, packet: &[u8]) -> PyResult<()> {
        let packet = Packet::receive(packet).map_err(invalid)?;
        self.0.handle_mad(at(now), &packet.route(), packet.frame().mad());
        Ok(())
    }

    fn handle_mad(
        &mut self,
        now: u64,
        mad: &[u8],
        source: &str,
        destination: &str,
    ) -> PyResult<()> {
        self.0.handle_mad(at(now), &Route::ip(values::ip(destination)?, values::ip(source)?), mad);
        Ok(())
    }

    fn handle_timeout(&mut self, now: u64) {
        self.0.handle_timeout(at(now));
    }

    fn deadline(&self) -> Option<u64> {
        Some(self.0.poll_timeout()?.duration_since(Instant::ORIGIN).as_nanos() as u64)
    }

    fn packets(&mut self) -> PyResult<Vec<Vec<u8>>> {
        let sent = self.0.poll_transmit_all().iter();
        sent.map(|datagram| Ok(datagram.packet().map_err(invalid)?.as_bytes().to_vec())).collect()
    }

    fn mads(&mut self) -> Vec<Vec<u8>> {
        self.0.poll_transmit_all().iter().map(|datagram| datagram.mad().to_vec()).collect()
    }

    fn next_event(&mut self) -> Option<Event> {
        loop {
            let event = self.0.poll_event()?;
            let (kind, outcome) = match event.kind {
                EventKind::Request => ("request", None),
                EventKind::Reply => ("reply", None),
                EventKind::Delayed => ("delayed", None),
                EventKind::Established => ("established", None),
                EventKind::Ended(outcome) => ("ended", Some(outcome)),
                EventKind::TimewaitExit => ("timewait_exit", None),
                _ => continue,
            };
            let reason = outcome.and_then(|outcome| outcome.reject_reason()).map(|it| it.get());
            let listener = event.listener.map(Cid::to_bits);
            return Some((event.cid.to_bits(), kind, listener, outcome.map(outcome_name), reason));
        }
    }

    fn get_pdata(&self, cid: u64) -> PyResult<Option<Vec<u8>>> {
        Ok(self.0.get_pdata(self.cid(cid)?).map_err(raise)?.map(|pdata| pdata.data().to_vec()))
    }

    fn qp_attrs<'py>(&self, py: Python<'py>, cid: u64) -> PyResult<Bound<'py, PyAny>> {
        values::qp_attrs(py, self.0.flat_qp_attrs(self.cid(cid)?).map_err(raise)?)
    }

    fn counters(&self) -> Vec<(String, u64)> {
        values::counters(self.0.counters())
    }
}
