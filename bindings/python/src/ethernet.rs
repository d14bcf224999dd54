//! Frames, and recording them. Times are nanoseconds.

use std::fs::File;
use std::io::BufWriter;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use pyo3::prelude::*;
use rdma_cep::mad::ServiceLevel;
use rdma_cep::transport::{self, Card, OutputFile};

use crate::values::{self, invalid};

#[pyclass]
pub(crate) struct Station(transport::Station);

#[pymethods]
impl Station {
    #[new]
    fn new(ip: &str, mac: &str, vlan: Option<u16>, gateway: Option<&str>) -> PyResult<Self> {
        let (mac, gateway) = (mac.parse().map_err(invalid)?, gateway.map(values::ip).transpose()?);
        Ok(Self(transport::Station::new(
            Card::new(values::ip(ip)?, mac, vlan, gateway).map_err(invalid)?,
        )))
    }

    fn send(&mut self, now: u64, packet: &[u8], priority: u8) -> PyResult<()> {
        let priority = ServiceLevel::new(priority).map_err(invalid)?;
        let is_taken = self.0.send(Duration::from_nanos(now), packet, priority);
        is_taken
            .then_some(())
            .ok_or_else(|| invalid("that is no packet of our address's IP version"))
    }

    fn handle_frame(&mut self, now: u64, frame: &[u8]) -> PyResult<Option<Vec<u8>>> {
        Ok(self.0.handle_frame(Duration::from_nanos(now), frame).map_err(invalid)?.map(Vec::from))
    }

    fn frames(&mut self) -> Vec<Vec<u8>> {
        std::iter::from_fn(|| self.0.poll_frame()).collect()
    }

    fn mac_of(&self, ip: &str) -> PyResult<Option<String>> {
        Ok(self.0.mac_of(values::ip(ip)?).map(|mac| mac.to_string()))
    }
}

#[pyclass]
pub(crate) struct Recorder(transport::Recorder<BufWriter<File>>);

#[pymethods]
impl Recorder {
    #[new]
    fn new(path: PathBuf, is_ethernet: bool) -> PyResult<Self> {
        let (file, writer) = OutputFile::create(&path)?;
        let recorder = transport::Recorder::simulated(writer, is_ethernet)?;
        Ok(file.keep().map(|()| Self(recorder))?)
    }

    fn write(&mut self, now: u64, packet: &[u8]) -> PyResult<()> {
        self.0.packet(SystemTime::UNIX_EPOCH + Duration::from_nanos(now), packet)?;
        Ok(self.0.flush()?)
    }
}
