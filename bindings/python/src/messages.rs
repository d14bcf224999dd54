//! Messages as bytes, and captures.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::OnceLock;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use rdma_cep::mad::roce::{PORT, Packet};
use rdma_cep::mad::{Datagram, Field, IpCmHeader, Kind, MAD_LEN, Mad, Route, Value};
use rdma_cep_diagnose::capture::CaptureError;
use rdma_cep_diagnose::explain::{Options, read};

use crate::values::{self, invalid};

fn kind(name: &str) -> PyResult<Kind> {
    let names: Vec<_> = Kind::ALL.iter().map(|kind| kind.name()).collect();
    let unknown = || invalid(format_args!("{name:?} is no message: use {}", names.join(", ")));
    Kind::ALL.iter().copied().find(|kind| kind.name() == name).ok_or_else(unknown)
}

fn whole(mad: &[u8]) -> PyResult<[u8; MAD_LEN]> {
    mad.try_into().map_err(|_| invalid(format_args!("a MAD is 256 bytes, not {}", mad.len())))
}

#[pyfunction]
pub(crate) fn blank(name: &str) -> PyResult<Vec<u8>> {
    Ok(Field::blank(kind(name)?).to_vec())
}

/// It goes by the attribute ID alone, so that a message with another fault can be read.
#[pyfunction]
pub(crate) fn kind_of(mad: &[u8]) -> PyResult<&'static str> {
    let mut header = Field::blank(Kind::Req);
    header[16..18].copy_from_slice(&whole(mad)?[16..18]);
    Ok(Mad::parse(&header).map_err(invalid)?.kind().name())
}

#[pyfunction]
pub(crate) fn fields(
    py: Python<'_>,
    name: &str,
    mad: &[u8],
) -> PyResult<Vec<(&'static str, Py<PyAny>)>> {
    let mad = whole(mad)?;
    let read = |field: Field| {
        let value = match field.read(&mad) {
            Value::Number(number) => number.into_py_any(py),
            Value::LongId(number) => number.into_py_any(py),
            Value::Bytes(bytes) => bytes.into_py_any(py),
            Value::Gid(gid) => gid.ip().to_string().into_py_any(py),
            other => other.to_string().into_py_any(py),
        };
        Ok((field.name(), value?))
    };
    Field::all(kind(name)?).map(read).collect()
}

#[derive(FromPyObject)]
pub(crate) enum Given {
    Number(u64),
    Gid(String),
    Bytes(Vec<u8>),
}

#[pyfunction]
pub(crate) fn with_field(name: &str, mad: &[u8], field: &str, value: Given) -> PyResult<Vec<u8>> {
    let (kind, mut mad) = (kind(name)?, whole(mad)?);
    let unknown = || {
        let names: Vec<_> = Field::all(kind).map(Field::name).collect();
        invalid(format_args!("a {kind} has no field {field:?}: it has {}", names.join(", ")))
    };
    let value = match &value {
        Given::Number(number) => Value::LongId(*number),
        Given::Gid(text) => {
            text.parse().map_or(Value::Absent, |ip: std::net::IpAddr| Value::Gid(ip.into()))
        }
        Given::Bytes(bytes) => Value::Bytes(bytes),
    };
    Field::named(kind, field).ok_or_else(unknown)?.write(&mut mad, value).map_err(invalid)?;
    Ok(mad.to_vec())
}

#[pyfunction]
pub(crate) fn frame(mad: &[u8], source: &str, destination: &str, class: u8) -> PyResult<Vec<u8>> {
    let mut route = Route::ip(values::ip(source)?, values::ip(destination)?);
    route.traffic_class = class;
    Ok(Datagram::new(route, &whole(mad)?).packet().map_err(invalid)?.as_bytes().to_vec())
}

#[pyfunction]
pub(crate) fn unframe(packet: &[u8], check_icrc: bool) -> PyResult<Vec<u8>> {
    let refuse = |error| values::refuse_packet(packet, error);
    let packet = Packet::parse(packet).map_err(refuse)?;
    if check_icrc {
        packet.verify().map_err(refuse)?;
    }
    Ok(packet.frame().mad().to_vec())
}

/// A file that ends early at a Ctrl-C, which is kept to be raised.
struct Interruptible<'a>(File, &'a OnceLock<PyErr>);

impl Read for Interruptible<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Err(interrupt) = Python::attach(|py| py.check_signals()) {
            self.1.get_or_init(|| interrupt);
        }
        if self.1.get().is_some() { Ok(0) } else { self.0.read(buffer) }
    }
}

/// Gives each connection as a line of JSON, and the warnings.
#[pyfunction]
pub(crate) fn explain(
    py: Python<'_>,
    paths: Vec<PathBuf>,
    keeps_repeats: bool,
) -> PyResult<(Vec<Vec<u8>>, Vec<String>)> {
    let named = |path: &PathBuf, error: io::Error| {
        io::Error::new(error.kind(), format!("{}: {error}", path.display()))
    };
    let interrupt = OnceLock::new();
    let open =
        |path| Ok(Interruptible(File::open(path).map_err(|error| named(path, error))?, &interrupt));
    let files = paths.iter().map(open).collect::<io::Result<_>>()?;
    let (stories, results) = py.detach(|| read(files, Options { udp_port: PORT, keeps_repeats }));
    interrupt.into_inner().map_or(Ok(()), Err)?;
    let mut warnings = Vec::new();
    for (path, result) in paths.iter().zip(results) {
        let name = path.display().to_string();
        match result.and_then(|summary| summary.warnings(&name, PORT)) {
            Ok(more) => warnings.extend(more),
            // As the command does, keep the connections that came before the damage.
            Err(error) if !stories.is_empty() => warnings.push(format!("{name}: {error}")),
            Err(CaptureError::Read(error)) => return Err(named(path, error).into()),
            Err(error) => return Err(invalid(format_args!("{name}: {error}"))),
        }
    }
    let lines = stories.iter().map(|story| story.json().into_line());
    Ok((lines.collect(), warnings.into_iter().chain(stories.left_out()).collect()))
}

#[pyfunction]
pub(crate) fn ip_cm_header(source: values::Address, destination: &str) -> PyResult<Vec<u8>> {
    Ok(IpCmHeader::new(values::socket_address(&source)?, values::ip(destination)?)
        .as_bytes()
        .to_vec())
}

/// The number of a REJ's reason, with its name.
#[pyfunction]
pub(crate) fn reject_reason(number: u16) -> String {
    rdma_cep::mad::RejectReason::masked(number).to_string()
}
