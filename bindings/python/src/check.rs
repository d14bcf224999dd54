//! The conformance cases. Times are nanoseconds.

use std::time::Duration;

use pyo3::prelude::*;
use rdma_cep::mad::Route;
use rdma_cep_diagnose::check::{self, Settings, Verdict};

use crate::values::{self, Address, invalid};

#[pyfunction]
pub(crate) fn cases(of_client: bool) -> Vec<&'static str> {
    check::cases(of_client).iter().map(|case| case.name).collect()
}

#[pyclass(unsendable)]
pub(crate) struct Check(check::Check);

#[pymethods]
impl Check {
    /// With no `local` address, it listens on `address`.
    #[new]
    fn new(
        address: Address,
        local: Option<&str>,
        cases: Vec<String>,
        times: (f64, f64),
        pdata: Vec<u8>,
        seed: u64,
    ) -> PyResult<Self> {
        let (timeout, time_scale) = times;
        let (address, timeout) =
            (values::socket_address(&address)?, values::seconds(timeout.min(1e6))?);
        let route = local.map(values::ip).transpose()?.map(|local| Route::ip(local, address.ip()));
        let settings = Settings { address, route, cases, timeout, time_scale, pdata, seed };
        check::Check::new(settings).map(Self).map_err(invalid)
    }

    fn next_case(&self) -> Option<&'static str> {
        self.0.next_case().map(|case| case.name)
    }

    fn begin(&mut self, now: u64, was_reset: bool) {
        self.0.begin(Duration::from_nanos(now), was_reset);
    }

    fn handle_packet(&mut self, now: u64, packet: &[u8]) {
        self.0.handle_packet(Duration::from_nanos(now), packet);
    }

    fn note_dropped(&mut self, why: &str) {
        self.0.note_dropped(why);
    }

    fn handle_timeout(&mut self, now: u64) {
        self.0.handle_timeout(Duration::from_nanos(now));
    }

    fn deadline(&self) -> Option<u64> {
        self.0.deadline().map(|due| due.as_nanos() as u64)
    }

    fn packets(&mut self) -> PyResult<Vec<Vec<u8>>> {
        let sent = std::iter::from_fn(|| self.0.poll_transmit());
        sent.map(|it| Ok(it.packet().map_err(invalid)?.as_bytes().to_vec())).collect()
    }

    /// Gives each one's case, result, rule and detail.
    fn verdicts(&mut self) -> Vec<(&'static str, &'static str, &'static str, String)> {
        let detail = |verdict| match verdict {
            Verdict::Pass => String::new(),
            Verdict::Fail(failure) => failure.to_string(),
            Verdict::Skip(why) => why.into(),
        };
        let ended = std::iter::from_fn(|| self.0.poll_verdict());
        ended
            .map(|(case, verdict)| (case.name, verdict.name(), case.rule, detail(verdict)))
            .collect()
    }
}
