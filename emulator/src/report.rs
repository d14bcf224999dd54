//! What the server says of itself: its log, and the rows of `cepctl status`.

use std::fmt;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rdma_cep::mad::RejectReason;
use rdma_cep::{QpStage, Qpn, State};
use rdma_qp::{Qp, Service};
use rustix::net::{self, RecvFlags, SendFlags};
use serde_json::{Map, Value, json};

use crate::faults::Rule;
use crate::machine::Machine;
use crate::protocol::take;
use crate::server::socket;
use crate::ucma::abi::response::EventKind;
use crate::ucma::abi::{Space, qp_type};
use crate::ucma::id::Stage;
use crate::ucma::{Device, Entry, Milestone, Owner};
use crate::uverbs::Verbs;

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
    /// A fault has fired. As a rule, this would repeat just that.
    Fault(Rule),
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
        Milestone::Taken(kind, _) => (kind.name(), None),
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
    /// Whether a server's log shows it. The events that a program takes are only for a sweep.
    pub fn is_shown(&self) -> bool {
        !matches!(self, Self::Id(Milestone::Taken(..), _))
    }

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
            Self::Fault(rule) => row([json!({ "event": "fault", "fault": rule.to_string() })]),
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
            Self::Fault(rule) => write!(f, "fault {rule} fired"),
            Self::Warning(message) => write!(f, "warning: {message}"),
        }
    }
}

/// What a client can ask for. The rows of IDs and of QPs are in the order of their numbers.
#[derive(Clone, Copy)]
enum Table {
    Ids,
    Qps,
    /// One row, about the server.
    Server,
}

fn ask(server: &OwnedFd, table: Table, first: u32) -> anyhow::Result<Vec<Row>> {
    let mut buffer = vec![0; PAGE * 512];
    let (len, _) = net::send(
        server,
        [table as u32, first].map(u32::to_ne_bytes).as_flattened(),
        SendFlags::NOSIGNAL,
    )
    .and_then(|_| net::recv(server, &mut buffer[..], RecvFlags::empty()))
    .ok()
    .filter(|(len, _)| *len > 0)
    .context("the server stopped answering: try again")?;
    Ok(serde_json::from_slice(&buffer[..len])?)
}

/// Asks the server at `socket` for all its IDs, and for the software device's QPs.
pub fn fetch(socket: &Path) -> anyhow::Result<[Vec<Row>; 2]> {
    let server = socket::connect(socket)?;
    let all = |table, key| {
        let mut rows = Vec::<Row>::new();
        loop {
            let first = rows
                .last()
                .and_then(|row| row.get(key)?.as_u64())
                .map_or(0, |last| last as u32 + 1);
            match ask(&server, table, first)? {
                page if page.is_empty() => return anyhow::Ok(rows),
                page => rows.extend(page),
            }
        }
    };
    Ok([all(Table::Ids, "id")?, all(Table::Qps, "qpn")?])
}

/// Where the sysfs tree of the server's software device is, if it has one.
pub(crate) fn sysfs_of(socket: &Path) -> anyhow::Result<Option<PathBuf>> {
    let about = ask(&socket::connect(socket)?, Table::Server, 0)?;
    Ok(about.first().and_then(|row| row.get("sysfs")?.as_str()).map(PathBuf::from))
}

/// Answers one question, with a JSON array of rows.
pub(crate) fn answer(cm: &Device<Machine>, verbs: Option<&Verbs>, mut question: &[u8]) -> Vec<u8> {
    let [table, first] = [(); 2].map(|()| take(&mut question).map_or(0, u32::from_ne_bytes));
    let rows: Value = match [Table::Ids, Table::Qps].get(table as usize) {
        Some(Table::Ids) => id_rows(cm, first),
        Some(_) => verbs
            .iter()
            .flat_map(|verbs| verbs.entries(Qpn::masked(first)))
            .take(PAGE)
            .map(qp_row)
            .collect(),
        None => {
            json!([{ "sysfs": cm.host.soft_port.as_ref().and_then(|port| port.sysfs.path().to_str()) }])
        }
    };
    rows.to_string().into()
}

fn qp_row((owner, qp): (Owner, &Qp)) -> Row {
    use rdma_qp::State::*;
    let state = match qp.state() {
        Reset => "reset",
        Init => "init",
        ReadyToReceive => "rtr",
        ReadyToSend => "rts",
        SendQueueDrain => "sqd",
        Error => "error",
    };
    let (attributes, qp_type) = (qp.attributes(), format!("{:?}", qp.service()).to_uppercase());
    let ends = (qp.service() != Service::Ud && !matches!(qp.state(), Reset | Init)).then(|| {
        let [local, peer] = [attributes.path.local_gid(), attributes.path.remote_gid()]
            .map(|gid| gid.ip().to_string());
        json!({ "local": local, "peer": peer, "remote_qpn": attributes.dest_qp_num.get() })
    });
    row([
        json!({ "qpn": qp.qpn().get(), "pid": owner.pid, "uid": owner.user, "state": state, "qp_type": qp_type }),
        ends.into(),
    ])
}

fn id_rows(cm: &Device<Machine>, first: u32) -> Value {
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
    cm.entries(first).take(PAGE).map(describe).collect()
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
