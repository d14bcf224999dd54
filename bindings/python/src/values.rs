//! Parameters from Python, and attributes, outcomes and errors for it.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use rdma_cep::mad::{CmRetries, Guid, Mtu, Psn, QpType, RetryCount, TimeExponent};
use rdma_cep::{
    AcceptParams, CallError, Config, ConnectParams, Counters, Error, FlatQpAttrs, Outcome, Qpn,
};

pub(crate) type Options<'py> = Bound<'py, PyDict>;
/// As Python's sockets have it.
pub(crate) type Address = (String, u16);

pub(crate) fn invalid(why: impl Display) -> PyErr {
    PyValueError::new_err(why.to_string())
}

pub(crate) fn ip(text: &str) -> PyResult<IpAddr> {
    text.parse().map_err(|_| invalid(format_args!("{text:?} is not an IP address or a GID")))
}

pub(crate) fn socket_address((host, port): &Address) -> PyResult<SocketAddr> {
    Ok(SocketAddr::new(ip(host)?, *port))
}

pub(crate) fn pair(address: SocketAddr) -> Address {
    (address.ip().to_string(), address.port())
}

pub(crate) fn seconds(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds).map_err(invalid)
}

/// Applies each option that is not `None`. `set` gives `None` for a name that it does not know.
fn fold<'py, T>(
    mut value: T,
    options: &Options<'py>,
    set: impl Fn(T, &str, Bound<'py, PyAny>) -> PyResult<Option<T>>,
) -> PyResult<T> {
    for (name, option) in options.iter().filter(|(_, option)| !option.is_none()) {
        let unknown = || PyTypeError::new_err(format!("there is no option {name:?} here"));
        value = set(value, &name.extract::<String>()?, option)?.ok_or_else(unknown)?;
    }
    Ok(value)
}

pub(crate) fn config(options: &Options<'_>) -> PyResult<Config> {
    fold(Config::default(), options, |mut config, name, value| {
        match name {
            "ca_guid" => config.ca_guid = Some(Guid::new(value.extract()?)),
            "response_timeout" => {
                config.response_timeout = TimeExponent::new(value.extract()?).map_err(invalid)?
            }
            "max_cm_retries" => {
                config.max_cm_retries = CmRetries::new(value.extract()?).map_err(invalid)?
            }
            "backlog" => config.backlog = value.extract()?,
            "max_connections" => config.max_connections = value.extract()?,
            "keepalive" => config.keepalive = Some(seconds(value.extract()?)?),
            _ => return Ok(None),
        }
        Ok(Some(config))
    })
}

/// The options that a connect and an accept share, and then those of one of them.
macro_rules! params {
    ($type:ident, $qpn:ident, $pdata:ident, $options:ident, |$params:ident, $value:ident| $($own:tt)*) => {{
        let params = $type::new(Qpn::new($qpn).map_err(invalid)?).pdata($pdata);
        fold(params, $options, |$params, name, $value| {
            Ok(Some(match name {
                "psn" => $params.psn(Psn::new($value.extract()?).map_err(invalid)?),
                "responder_resources" => $params.responder_resources($value.extract()?),
                "initiator_depth" => $params.initiator_depth($value.extract()?),
                "rnr_retry_count" => $params.rnr_retry_count(retries(&$value)?),
                "flow_control" => $params.flow_control($value.extract()?),
                "srq" => $params.srq($value.extract()?),
                $($own)*
                _ => return Ok(None),
            }))
        })
    }};
}

fn retries(value: &Bound<'_, PyAny>) -> PyResult<RetryCount> {
    RetryCount::new(value.extract()?).map_err(invalid)
}

pub(crate) fn accept_params<'a>(
    qpn: u32,
    pdata: &'a [u8],
    options: &Options<'_>,
) -> PyResult<AcceptParams<'a>> {
    params!(AcceptParams, qpn, pdata, options, |params, value|)
}

pub(crate) fn connect_params<'a>(
    qpn: u32,
    pdata: &'a [u8],
    options: &Options<'_>,
) -> PyResult<ConnectParams<'a>> {
    let mtu =
        |bytes| Mtu::of_bytes(bytes).ok_or_else(|| invalid("mtu is 256, 512, 1024, 2048 or 4096"));
    let qp_type = |name: String| match &*name {
        "RC" => Ok(QpType::Rc),
        "UC" => Ok(QpType::Uc),
        "XRC" => Ok(QpType::Xrc),
        _ => Err(invalid("qp_type is 'RC', 'UC' or 'XRC'")),
    };
    params!(ConnectParams, qpn, pdata, options, |params, value|
        "timeout" => params.timeout(seconds(value.extract()?)?),
        "retry_count" => params.retry_count(retries(&value)?),
        "traffic_class" => params.traffic_class(value.extract()?),
        "mtu" => params.mtu(mtu(value.extract()?)?),
        "qp_type" => params.qp_type(qp_type(value.extract()?)?),
    )
}

/// An `rdma_cep.QpAttrs`.
pub(crate) fn qp_attrs(py: Python<'_>, attrs: FlatQpAttrs) -> PyResult<Bound<'_, PyAny>> {
    let fields = attrs.numbers().into_py_dict(py)?;
    fields.set_item("dgid", attrs.dgid.ip().to_string())?;
    py.import("rdma_cep._values")?.call_method("QpAttrs", (), Some(&fields))
}

pub(crate) fn counters(counters: &Counters) -> Vec<(String, u64)> {
    counters.iter().map(|(counter, value)| (counter.to_string(), value)).collect()
}

pub(crate) fn outcome_name(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Rejected => "rejected",
        Outcome::Refused(_) => "refused",
        Outcome::Unreachable => "unreachable",
        Outcome::TimedOut => "timed_out",
        Outcome::Disconnected => "disconnected",
        Outcome::Cancelled => "cancelled",
        Outcome::NoPath(_) => "no_path",
        _ => "broken",
    }
}

/// The exception for `error`, which `rdma_cep._values` picks by a name.
pub(crate) fn raise(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    let (name, reason, pdata) = match &error {
        Error::Io(_) => return std::io::Error::from(error).into(),
        Error::Call(CallError::TooLong(_) | CallError::Invalid(_)) => return invalid(error),
        Error::Ended(ending) => {
            let reason = ending.outcome.reject_reason().map(|reason| reason.get());
            (outcome_name(ending.outcome), reason, ending.pdata.map(|pdata| pdata.data().to_vec()))
        }
        Error::Closed | Error::Cancelled | Error::Forked => ("closed", None, None),
        _ => ("call", None, None),
    };
    Python::attach(|py| {
        let arguments = (name, error.to_string(), reason, pdata.unwrap_or_default());
        let made =
            py.import("rdma_cep._values").and_then(|it| it.call_method1("exception", arguments));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}
