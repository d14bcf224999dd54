//! The bare manager. Times are nanoseconds, and cids are integers.

use std::time::Duration;

use pyo3::prelude::*;
use rdma_cep::mad::roce::Packet;
use rdma_cep::mad::{Kind, Mad, Route, SidrRep, SidrStatus};
use rdma_cep::stack::Stack;
use rdma_cep::{Cid, EventKind, Instant, Outcome, Target};

use crate::values::{self, Address, Options, invalid, outcome_name, pair, raise};
use crate::work::ByteArray;

type Name = &'static str;
/// The fields of an `rdma_cep.Event`.
type Event = (u64, Name, Option<u64>, Option<Name>, Option<u16>, Option<Name>, Address);

/// It lies in a stack, which stays empty unless a host is built on it.
#[pyclass]
pub(crate) struct Manager(pub(crate) Stack<ByteArray>);

pub(crate) fn at(nanoseconds: u64) -> Instant {
    Instant::ORIGIN + Duration::from_nanos(nanoseconds)
}

impl Manager {
    fn cid(&self, bits: u64) -> PyResult<Cid> {
        self.0
            .manager()
            .cid(bits)
            .ok_or_else(|| invalid(format_args!("cid {bits} is unknown or was destroyed")))
    }

    pub(crate) fn target(&mut self, [local, peer]: &[Address; 2]) -> PyResult<Target> {
        self.0
            .manager_mut()
            .target(values::socket_address(local)?, values::socket_address(peer)?)
            .map_err(raise)
    }
}

#[pymethods]
impl Manager {
    #[new]
    fn new(seed: u128, options: Options<'_>) -> PyResult<Self> {
        Ok(Self(Stack::new(rdma_cep::Manager::new(values::config(&options)?, seed))))
    }

    fn listen(&mut self, address: Address, lookups: bool) -> PyResult<u64> {
        let address = values::socket_address(&address)?;
        let cid = if lookups {
            self.0.manager_mut().listen_for_lookups_at(address)
        } else {
            self.0.manager_mut().listen_at(address)
        };
        cid.map(Cid::to_bits).map_err(raise)
    }

    fn resolve(
        &mut self,
        now: u64,
        ends: [Address; 2],
        pdata: &[u8],
        timeout: Option<f64>,
    ) -> PyResult<u64> {
        let (params, target) = (values::resolve_params(pdata, timeout)?, self.target(&ends)?);
        self.0.manager_mut().resolve(at(now), &target, &params).map(Cid::to_bits).map_err(raise)
    }

    fn answer(&mut self, now: u64, cid: u64, qp: Option<(u32, u32)>, pdata: &[u8]) -> PyResult<()> {
        let cid = self.cid(cid)?;
        self.0.manager_mut().answer(at(now), cid, &values::answer_params(qp, pdata)?).map_err(raise)
    }

    fn get_answer(&self, cid: u64) -> PyResult<Option<(u32, u32)>> {
        let answer = self.0.manager().received(self.cid(cid)?, Kind::SidrRep).map_err(raise)?;
        let answer =
            answer.and_then(Mad::get::<SidrRep>).filter(|it| it.status() == SidrStatus::SUCCESS);
        Ok(answer.map(|answer| (answer.qpn().get(), answer.qkey().get())))
    }

    fn notify_established(&mut self, now: u64, cid: u64) -> PyResult<()> {
        let cid = self.cid(cid)?;
        self.0.manager_mut().notify_established(at(now), cid).map_err(raise)
    }

    fn addresses(&self, cid: u64) -> PyResult<(Address, Address)> {
        Ok(self.0.manager().addresses(self.cid(cid)?).map_err(raise)?.map(pair).into())
    }

    fn connect(
        &mut self,
        now: u64,
        ends: [Address; 2],
        qpn: u32,
        pdata: &[u8],
        options: Options<'_>,
    ) -> PyResult<u64> {
        let (params, target) = (values::connect_params(qpn, pdata, &options)?, self.target(&ends)?);
        self.0.manager_mut().connect(at(now), &target, &params).map(Cid::to_bits).map_err(raise)
    }

    fn accept(
        &mut self,
        now: u64,
        cid: u64,
        qpn: u32,
        pdata: &[u8],
        options: Options<'_>,
    ) -> PyResult<()> {
        let cid = self.cid(cid)?;
        self.0
            .manager_mut()
            .accept(at(now), cid, &values::accept_params(qpn, pdata, &options)?)
            .map_err(raise)
    }

    fn confirm(&mut self, now: u64, cid: u64, pdata: &[u8]) -> PyResult<()> {
        let cid = self.cid(cid)?;
        self.0.manager_mut().confirm(at(now), cid, pdata).map_err(raise)
    }

    fn reject(&mut self, now: u64, cid: u64, pdata: &[u8], reason: u16) -> PyResult<()> {
        let cid = self.cid(cid)?;
        self.0
            .manager_mut()
            .reject(at(now), cid, &values::reject_params(pdata, reason))
            .map_err(raise)
    }

    fn delay(&mut self, now: u64, cid: u64, service_timeout: u8, pdata: &[u8]) -> PyResult<()> {
        let (cid, time) = (self.cid(cid)?, values::time_exponent(service_timeout)?);
        self.0.manager_mut().delay(at(now), cid, time, pdata).map_err(raise)
    }

    fn disconnect(&mut self, now: u64, cid: u64, pdata: &[u8]) -> PyResult<()> {
        let cid = self.cid(cid)?;
        self.0.manager_mut().disconnect(at(now), cid, pdata).map_err(raise)
    }

    fn destroy(&mut self, now: u64, cid: u64) -> PyResult<()> {
        let cid = self.cid(cid)?;
        self.0.manager_mut().destroy(at(now), cid).map_err(raise)
    }

    fn handle_packet(&mut self, now: u64, packet: &[u8]) -> PyResult<()> {
        let packet =
            Packet::receive(packet).map_err(|error| values::refuse_packet(packet, error))?;
        self.0.manager_mut().handle_mad(at(now), &packet.route(), packet.frame().mad());
        Ok(())
    }

    fn handle_mad(
        &mut self,
        now: u64,
        mad: &[u8],
        source: &str,
        destination: &str,
    ) -> PyResult<()> {
        self.0.manager_mut().handle_mad(
            at(now),
            &Route::ip(values::ip(destination)?, values::ip(source)?),
            mad,
        );
        Ok(())
    }

    fn handle_timeout(&mut self, now: u64) {
        self.0.manager_mut().handle_timeout(at(now));
    }

    fn deadline(&self) -> Option<u64> {
        Some(self.0.manager().poll_timeout()?.duration_since(Instant::ORIGIN).as_nanos() as u64)
    }

    fn packets(&mut self) -> PyResult<Vec<Vec<u8>>> {
        let sent = self.0.manager_mut().poll_transmit_all().iter();
        sent.map(|datagram| Ok(datagram.packet().map_err(invalid)?.as_bytes().to_vec())).collect()
    }

    fn mads(&mut self) -> Vec<Vec<u8>> {
        self.0
            .manager_mut()
            .poll_transmit_all()
            .iter()
            .map(|datagram| datagram.mad().to_vec())
            .collect()
    }

    fn next_event(&mut self) -> Option<Event> {
        loop {
            let event = self.0.manager_mut().poll_event()?;
            let (kind, outcome) = match event.kind {
                EventKind::Request => ("request", None),
                EventKind::Lookup => ("lookup", None),
                EventKind::Reply => ("reply", None),
                EventKind::Delayed => ("delayed", None),
                EventKind::Established => ("established", None),
                EventKind::Ended(outcome) => ("ended", Some(outcome)),
                EventKind::TimewaitExit => ("timewait_exit", None),
                _ => continue,
            };
            let why = self
                .0
                .manager()
                .disconnect_reason(event.cid)
                .ok()?
                .filter(|_| outcome == Some(Outcome::Disconnected));
            let [_, peer] = self.0.manager().addresses(event.cid).ok()?.map(pair);
            return Some((
                event.cid.to_bits(),
                kind,
                event.listener.map(Cid::to_bits),
                outcome.map(outcome_name),
                outcome.and_then(values::reason_of),
                why.map(|why| why.name()),
                peer,
            ));
        }
    }

    fn get_pdata(&self, cid: u64) -> PyResult<Option<Vec<u8>>> {
        Ok(self
            .0
            .manager()
            .get_pdata(self.cid(cid)?)
            .map_err(raise)?
            .map(|pdata| pdata.data().to_vec()))
    }

    fn qp_attrs<'py>(&self, py: Python<'py>, cid: u64) -> PyResult<Bound<'py, PyAny>> {
        values::qp_attrs(py, self.0.manager().flat_qp_attrs(self.cid(cid)?).map_err(raise)?)
    }

    fn counters(&self) -> Vec<(String, u64)> {
        values::counters(self.0.manager().counters())
    }
}
