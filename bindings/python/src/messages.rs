//! Messages as bytes, and captures.

use std::net::SocketAddr;
use std::path::PathBuf;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use rdma_cep::mad::roce::{Flow, PORT, Packet};
use rdma_cep::mad::{Field, FlowLabel, IpCmHeader, Kind, MAD_LEN, Mad, Value};

use crate::values::{self, invalid};

/// The first of the UDP source ports that RoCEv2 uses.
const SOURCE_PORT: u16 = 0xc000;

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
pub(crate) fn frame(
    mad: &[u8],
    source: &str,
    destination: &str,
    class: u8,
    label: u32,
) -> PyResult<Vec<u8>> {
    let from = SocketAddr::new(values::ip(source)?, SOURCE_PORT);
    let flow = Flow::new(from, SocketAddr::new(values::ip(destination)?, PORT)).map_err(invalid)?;
    let flow = flow.in_class(class, FlowLabel::new(label).map_err(invalid)?);
    Ok(flow.packet(&whole(mad)?, 0).as_bytes().to_vec())
}

#[pyfunction]
pub(crate) fn unframe(packet: &[u8], check_icrc: bool) -> PyResult<Vec<u8>> {
    let packet = Packet::parse(packet).map_err(invalid)?;
    if check_icrc {
        packet.verify().map_err(invalid)?;
    }
    Ok(packet.frame().mad().to_vec())
}

#[pyfunction]
pub(crate) fn explain(py: Python<'_>, path: PathBuf) -> PyResult<Vec<String>> {
    // Ctrl-C stops the reading, and is raised in place of its result.
    let mut interrupted = Ok(());
    let connections = py.detach(|| {
        cepctl::connections(&path, || {
            interrupted = Python::attach(|py| py.check_signals());
            interrupted.is_err()
        })
    });
    interrupted.and(connections.map_err(|error| match error.kind() {
        std::io::ErrorKind::InvalidData => invalid(error),
        _ => error.into(),
    }))
}

#[pyfunction]
pub(crate) fn ip_cm_header(source: values::Address, destination: &str) -> PyResult<Vec<u8>> {
    Ok(IpCmHeader::new(values::socket_address(&source)?, values::ip(destination)?)
        .as_bytes()
        .to_vec())
}
