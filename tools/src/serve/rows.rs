//! An ID, as the server's log and `cepctl status` show it.

use std::net::SocketAddr;
use std::path::Path;

use rdma_cep::mad::{RejectReason, Value};
use rdma_cep::{QpStage, State};

use super::abi::response::EventKind;
use super::abi::{IdKey, Space, qp_type};
use super::device::id::Stage;
use super::device::{Device, Entry, News};
use super::network::Network;
use rdma_cep_diagnose::output::json::Object;

/// The most rows in one message of the server. A row is under 400 bytes.
const PAGE: usize = 128;
pub(super) const MAX_PAGE_LEN: usize = PAGE * 512;

pub(super) fn serving(
    port: &str,
    socket: &Path,
    metrics: Option<SocketAddr>,
    json: bool,
) -> Vec<u8> {
    if !json {
        let metrics = metrics.map(|at| format!(", with metrics at http://{at}/metrics"));
        return format!(
            "serving {port}, through {}{}\n",
            socket.display(),
            metrics.unwrap_or_default()
        )
        .into();
    }
    let mut object = Object::new();
    object.value("event", "serving").value("port", port).text("socket", socket.display());
    if let Some(metrics) = metrics {
        object.text("metrics", metrics);
    }
    object.into_line()
}

pub(super) fn news(news: News, entry: &Entry, json: bool) -> Vec<u8> {
    let (event, reason) = match news {
        News::Listening => ("listening", None),
        News::Event(EventKind::Established, _) => ("established", None),
        News::Event(EventKind::Rejected, why) => {
            ("rejected", Some(RejectReason::masked(why as u16)))
        }
        News::Event(EventKind::Unreachable, 1..) => ("rejected", None),
        News::Event(EventKind::Unreachable, _) => ("timed_out", None),
        News::Event(..) => ("disconnected", None),
    };
    if json {
        let mut object = Object::new();
        identify(object.value("event", event), entry);
        object.field("reason", reason.map_or(Value::Absent, Value::from));
        return object.into_line();
    }
    let ends = [entry.id.local, entry.id.peer].into_iter().flatten();
    let ends = ends.map(|end| end.to_string()).collect::<Vec<_>>().join(" to ");
    let reason = reason.map(|reason| format!(" with reason {reason}")).unwrap_or_default();
    let (pid, id, event) = (entry.owner.pid, entry.key, event.replace('_', " "));
    format!("pid {pid} id {id} {ends}: {event}{reason}\n").into()
}

fn identify(object: &mut Object, Entry { key, owner, id }: &Entry) {
    object.value("id", *key).value("pid", owner.pid).value("uid", owner.user);
    for (name, end) in [("local", id.local), ("peer", id.peer)] {
        end.map(|end| object.text(name, end));
    }
}

/// The rows from the ID `first` on, as JSON lines. After the last comes an empty line.
pub(super) fn page(device: &Device<Network>, first: IdKey) -> Vec<u8> {
    let manager = device.host.driver.manager();
    let row = |entry: Entry| {
        let (mut object, id) = (Object::new(), &entry.id);
        identify(&mut object, &entry);
        let state = id.cid.and_then(|cid| manager.state(cid).ok());
        object.value("state", state.map_or(stage_name(id.stage), state_name));
        object.value("port_space", space_name(id.space)).value("qp_type", type_name(id.qp_type));
        let attrs = id.cid.and_then(|cid| manager.qp_attrs(cid, QpStage::ReadyToReceive).ok());
        let remote_qpn = attrs.and_then(|attrs| attrs.dest_qp_num);
        object.field("remote_qpn", remote_qpn.map_or(Value::Absent, Value::from));
        object.into_line()
    };
    let rows: Vec<u8> = device.entries(first).take(PAGE).flat_map(row).collect();
    if rows.is_empty() { b"\n".into() } else { rows }
}

fn stage_name(stage: Stage) -> &'static str {
    match stage {
        Stage::Idle => "idle",
        Stage::Bound => "bound",
        Stage::Listening => "listening",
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
