//! What the server says of itself: its log, and the rows of `cepctl status`.

use std::fmt;
use std::path::Path;

use anyhow::Context;
use rdma_cep::mad::RejectReason;
use rdma_cep::{QpStage, State};
use rustix::net::{self, RecvFlags, SendFlags};
use serde_json::{Map, Value, json};

use crate::machine::Machine;
use crate::protocol::take;
use crate::server::socket;
use crate::ucma::abi::response::EventKind;
use crate::ucma::abi::{Space, qp_type};
use crate::ucma::id::Stage;
use crate::ucma::{Device, Entry, Milestone};

/// The most rows in one message of the server. A row is under 400 bytes.
const PAGE: usize = 128;

/// A JSON object.
pub type Row = Map<String, Value>;

/// One line of the server's log.
pub enum LogEntry {
    /// An ID has begun to listen, or its connection has begun or ended.
    Id(Milestone, Box<Entry>),
    /// The port of this name has come, and is served.
    PortAdded(String),
    /// The port of this name has gone.
    PortRemoved(String),
    /// Something that the operator should mend.
    Warning(String),
}

fn event_of(milestone: Milestone) -> (&'static str, Option<RejectReason>) {
    match milestone {
        Milestone::Listening => ("listening", None),
        Milestone::Event(EventKind::Established, _) => ("established", None),
        Milestone::Event(EventKind::Rejected, why) => {
            ("rejected", Some(RejectReason::masked(why as u16)))
        }
        Milestone::Event(EventKind::Unreachable, 1..) => ("rejected", None),
        Milestone::Event(EventKind::Unreachable, _) => ("timed_out", None),
        Milestone::Event(..) => ("disconnected", None),
    }
}

/// An object without the keys that are null.
pub(crate) fn row(objects: impl IntoIterator<Item = Value>) -> Row {
    let objects = objects
        .into_iter()
        .filter_map(|it| if let Value::Object(it) = it { Some(it) } else { None });
    objects.flatten().filter(|(_, value)| !value.is_null()).collect()
}

fn identity(Entry { key, owner, id }: &Entry) -> Value {
    let [local, peer] = [id.local, id.peer].map(|end| end.map(|end| end.to_string()));
    json!({ "id": key, "pid": owner.pid, "uid": owner.user, "local": local, "peer": peer })
}

impl LogEntry {
    /// The line as `--json` prints it.
    pub fn to_json(&self) -> Row {
        match self {
            Self::Id(milestone, entry) => {
                let (event, reason) = event_of(*milestone);
                let reason = json!({ "reason": reason.map(RejectReason::get), "reason_name": reason.and_then(RejectReason::name) });
                row([json!({ "event": event }), identity(entry), reason])
            }
            Self::PortAdded(port) => row([json!({ "event": "port_added", "port": port })]),
            Self::PortRemoved(port) => row([json!({ "event": "port_removed", "port": port })]),
            Self::Warning(message) => row([json!({ "event": "warning", "message": message })]),
        }
    }
}

impl fmt::Display for LogEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id(milestone, entry) => {
                let (event, reason) = event_of(*milestone);
                let ends: Vec<_> = [entry.id.local, entry.id.peer]
                    .iter()
                    .flatten()
                    .map(ToString::to_string)
                    .collect();
                write!(
                    f,
                    "pid {} id {} {}: {}",
                    entry.owner.pid,
                    entry.key,
                    ends.join(" to "),
                    event.replace('_', " ")
                )?;
                reason.map_or(Ok(()), |reason| write!(f, " with reason {reason}"))
            }
            Self::PortAdded(port) => write!(f, "{port} has come, and is served"),
            Self::PortRemoved(port) => write!(f, "{port} has gone, and its IDs have ended"),
            Self::Warning(message) => write!(f, "warning: {message}"),
        }
    }
}

/// Asks the server at `socket` for all its IDs.
pub fn fetch(socket: &Path) -> anyhow::Result<Vec<Row>> {
    let server = socket::connect(socket)?;
    let (mut rows, mut buffer) = (Vec::<Row>::new(), vec![0; PAGE * 512]);
    loop {
        let first =
            rows.last().and_then(|row| row.get("id")?.as_u64()).map_or(0, |id| id as u32 + 1);
        let (len, _) = net::send(&server, &first.to_ne_bytes(), SendFlags::NOSIGNAL)
            .and_then(|_| net::recv(&server, &mut buffer[..], RecvFlags::empty()))
            .ok()
            .filter(|(len, _)| *len > 0)
            .context("the server stopped answering: try again")?;
        match serde_json::from_slice::<Vec<Row>>(&buffer[..len])? {
            page if page.is_empty() => return Ok(rows),
            page => rows.extend(page),
        }
    }
}

/// Answers one question of [`fetch`], with a JSON array of the next rows.
pub(crate) fn page(cm: &Device<Machine>, mut question: &[u8]) -> Vec<u8> {
    let first = take(&mut question).map_or(0, u32::from_ne_bytes);
    let describe = |entry: Entry| {
        let id = &entry.id;
        let cep = id.cep().map(|(adapter, cid)| (cm.host.served[&adapter].driver.manager(), cid));
        let state = cep.and_then(|(manager, cid)| manager.state(cid).ok());
        let attrs =
            cep.and_then(|(manager, cid)| manager.qp_attrs(cid, QpStage::ReadyToReceive).ok());
        let details = json!({
            "state": state.map_or(stage_name(id.stage), state_name),
            "port_space": space_name(id.space),
            "qp_type": type_name(id.qp_type),
            "port": id.place.map(|place| &cm.host.served[&place.adapter.key].name),
            "remote_qpn": attrs.and_then(|attrs| attrs.dest_qp_num).map(|qpn| qpn.get()),
        });
        row([identity(&entry), details])
    };
    Value::from_iter(cm.entries(first).take(PAGE).map(describe)).to_string().into()
}

fn stage_name(stage: Stage) -> &'static str {
    match stage {
        Stage::Idle => "idle",
        Stage::Bound => "bound",
        Stage::Listening => "listening",
        Stage::ResolvingAddress { .. } => "resolving_address",
        Stage::Removed => "removed",
        Stage::AddressResolved => "address_resolved",
        Stage::FindingPath => "finding_path",
        Stage::RouteResolved => "route_resolved",
        Stage::Connecting | Stage::Requested => "connecting",
    }
}

fn state_name(state: State) -> &'static str {
    match state {
        State::ReqSent | State::RepReceived | State::SidrReqSent => "connecting",
        State::ReqReceived | State::SidrReqReceived => "requested",
        State::RepSent => "accepted",
        State::Established => "established",
        State::DreqSent | State::DreqReceived => "disconnecting",
        State::Timewait => "timewait",
        _ => "closed",
    }
}

fn space_name(space: Space) -> &'static str {
    match space {
        Space::IpOverIb => "ipoib",
        Space::Tcp => "tcp",
        Space::Udp => "udp",
        Space::Ib => "ib",
    }
}

fn type_name(number: u8) -> &'static str {
    match number {
        qp_type::RC => "RC",
        qp_type::UC => "UC",
        qp_type::UD => "UD",
        qp_type::XRC_INITIATOR | qp_type::XRC_TARGET => "XRC",
        _ => "any",
    }
}
