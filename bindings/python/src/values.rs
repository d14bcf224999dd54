//! Parameters from Python, and attributes, outcomes and errors for it.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use rdma_cep::mad::roce::{self, FrameError};
use rdma_cep::mad::{
    CmRetries, Guid, Mtu, Psn, QKey, QpType, RejectReason, RetryCount, RnrTimer, ServiceLevel,
    SidrStatus, TimeExponent,
};
use rdma_cep::{
    AcceptParams, AnswerParams, CallError, Config, ConnectParams, Counters, Error, FlatQpAttrs,
    Outcome, Qpn, RejectParams, ResolveParams,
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
    config_from(Config::default(), options)
}

pub(crate) fn config_from(defaults: Config, options: &Options<'_>) -> PyResult<Config> {
    fold(defaults, options, |mut config, name, value| {
        match name {
            "ca_guid" => config.ca_guid = Some(Guid::new(value.extract()?)),
            "response_timeout" => config.response_timeout = exponent(&value)?,
            "max_cm_retries" => {
                config.max_cm_retries = CmRetries::new(value.extract()?).map_err(invalid)?
            }
            "ca_ack_delay" => config.ca_ack_delay = exponent(&value)?,
            "repeats_early" => config.repeats_early = value.extract()?,
            "sends_mra" if value.extract()? => {}
            "sends_mra" => config.service_timeout = None,
            "min_rnr_timer" => {
                config.min_rnr_timer = RnrTimer::new(value.extract()?).map_err(invalid)?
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

fn exponent(value: &Bound<'_, PyAny>) -> PyResult<TimeExponent> {
    time_exponent(value.extract()?)
}

pub(crate) fn time_exponent(value: u8) -> PyResult<TimeExponent> {
    TimeExponent::new(value).map_err(invalid)
}

pub(crate) fn reject_params(pdata: &[u8], reason: u16) -> RejectParams<'_> {
    RejectParams::new().reason(RejectReason::masked(reason)).pdata(pdata)
}

/// The QPN to give a stack, which chooses one if that is 0.
pub(crate) fn wanted_qpn(qpn: Option<u32>) -> PyResult<u32> {
    if qpn == Some(0) { Err(invalid(Qpn::CONNECTABLE)) } else { Ok(qpn.unwrap_or(0)) }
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
        "service_level" => params.service_level(ServiceLevel::new(value.extract()?).map_err(invalid)?),
        "packet_life" => params.packet_life(exponent(&value)?),
        "ack_timeout" => params.ack_timeout(exponent(&value)?),
        "mtu" => params.mtu(mtu(value.extract()?)?),
        "qp_type" => params.qp_type(qp_type(value.extract()?)?),
    )
}

pub(crate) fn resolve_params(pdata: &[u8], timeout: Option<f64>) -> PyResult<ResolveParams<'_>> {
    let timeout = timeout.map(seconds).transpose()?;
    Ok(timeout.into_iter().fold(ResolveParams::new().pdata(pdata), ResolveParams::timeout))
}

/// With no QP and key, it is a refusal.
pub(crate) fn answer_params(qp: Option<(u32, u32)>, pdata: &[u8]) -> PyResult<AnswerParams<'_>> {
    let params = match qp {
        Some((qpn, qkey)) => {
            AnswerParams::resolved(Qpn::new(qpn).map_err(invalid)?).qkey(QKey::new(qkey))
        }
        None => AnswerParams::unresolved(SidrStatus::REJECTED),
    };
    Ok(params.pdata(pdata))
}

/// An `rdma_cep.QpAttrs`.
pub(crate) fn qp_attrs(py: Python<'_>, attrs: FlatQpAttrs) -> PyResult<Bound<'_, PyAny>> {
    let fields = attrs.numbers().into_py_dict(py)?;
    fields.set_item("dgid", attrs.dgid.ip().to_string())?;
    fields.set_item("qp_type", attrs.qp_type.name())?;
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
        Outcome::Resolved => "resolved",
        Outcome::Unresolved(_) => "unresolved",
        _ => "broken",
    }
}

/// The reason of the REJ that ended a connection, or the status that refused a look-up.
pub(crate) fn reason_of(outcome: Outcome) -> Option<u16> {
    match outcome {
        Outcome::Unresolved(status) => Some(status.get().into()),
        _ => outcome.reject_reason().map(|reason| reason.get()),
    }
}

/// The exception for a `packet` that is no MAD, for the reason `error`.
pub(crate) fn refuse_packet(packet: &[u8], error: FrameError) -> PyErr {
    let (name, words, qpn) = match (error, roce::receive_data(packet)) {
        (_, Ok((_, data))) if data.bth().dest_qpn().get() > 1 => {
            let qpn = data.bth().dest_qpn();
            ("DataPacket", format!("the packet is data for QP {qpn}, and no MAD"), Some(qpn.get()))
        }
        (error @ FrameError::Icrc { .. }, _) | (_, Err(error @ FrameError::Icrc { .. })) => {
            ("BadIcrc", error.to_string(), None)
        }
        _ => ("Garbage", error.to_string(), None),
    };
    packet_error(name, words, qpn)
}

/// The kind of `PacketError` with this name.
pub(crate) fn packet_error(name: &str, words: String, qpn: Option<u32>) -> PyErr {
    made_by(|values| {
        values.call_method1(name, (words,)).and_then(|it| it.setattr("qpn", qpn).and(Ok(it)))
    })
}

/// The exception that `make` gets from `rdma_cep._values`.
fn made_by(make: impl FnOnce(Bound<'_, PyModule>) -> PyResult<Bound<'_, PyAny>>) -> PyErr {
    Python::attach(|py| {
        py.import("rdma_cep._values")
            .and_then(make)
            .map_or_else(|failure| failure, PyErr::from_value)
    })
}

/// The exception for `error`, which `rdma_cep._values` picks by a name.
pub(crate) fn raise(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    let (name, reason, pdata) = match &error {
        Error::Io(_) => return std::io::Error::from(error).into(),
        Error::Call(CallError::TooLong(_) | CallError::Invalid(_)) => return invalid(error),
        Error::Ended(ending) => {
            let reason = reason_of(ending.outcome);
            (outcome_name(ending.outcome), reason, ending.pdata.map(|pdata| pdata.data().to_vec()))
        }
        Error::Work(_) => ("work", None, None),
        Error::Closed | Error::Cancelled | Error::Forked => ("closed", None, None),
        _ => ("call", None, None),
    };
    let arguments = (name, error.to_string(), reason, pdata.unwrap_or_default());
    made_by(|values| values.call_method1("exception", arguments))
}
