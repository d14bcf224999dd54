//! The questions and orders of `cepctl` itself: both the asking and the answering.
//!
//! A question is a JSON array that begins with its name. The answer is an array of rows, or a string
//! that says why there is none.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use rdma_cep::{QpStage, Qpn, State};
use rdma_qp::Service;
use rustix::net::{self, RecvFlags, SendFlags};
use serde_json::{Value, json};

use super::socket;
use super::sysfs::Sysfs;
use crate::allowance::Owner;
use crate::faults::Rule;
use crate::log::{Row, identity, row};
use crate::node::{Node, device_name};
use crate::ucma::Entry;
use crate::ucma::abi::{Space, qp_type};
use crate::verbs::{self, QpEntry};
use crate::world::World;

/// The most rows of one answer.
const PAGE: usize = 128;
/// The size of the longest question, which has room for all the rules that can be in force.
pub(super) const MAX_QUESTION: usize = 1 << 16;

/// A connection to a server.
pub struct Control(OwnedFd);

impl Control {
    /// Connects to the server at `socket`, or says how to get one.
    pub fn connect(socket: &Path) -> anyhow::Result<Self> {
        socket::connect(socket).map(Self)
    }

    fn ask(&self, question: Value) -> anyhow::Result<Vec<Row>> {
        let mut buffer = vec![0; PAGE * 1024];
        let (len, _) = net::send(&self.0, question.to_string().as_bytes(), SendFlags::NOSIGNAL)
            .and_then(|_| net::recv(&self.0, &mut buffer[..], RecvFlags::empty()))
            .ok()
            .filter(|(len, _)| *len > 0)
            .context("the server stopped answering: try again")?;
        match serde_json::from_slice(&buffer[..len])? {
            Value::String(why) => bail!(why),
            rows => Ok(serde_json::from_value(rows)?),
        }
    }

    /// All the IDs, and all the QPs of the software devices.
    pub fn status(&self) -> anyhow::Result<[Vec<Row>; 2]> {
        let all = |name, key| {
            let mut rows = Vec::<Row>::new();
            loop {
                let last = |key, first| {
                    rows.last().and_then(|row| row.get(key)?.as_u64()).map(|last| last + first)
                };
                match self.ask(json!([
                    name,
                    last("host", 0).unwrap_or(1),
                    last(key, 1).unwrap_or(0)
                ]))? {
                    page if page.is_empty() => return anyhow::Ok(rows),
                    page => rows.extend(page),
                }
            }
        };
        Ok([all("ids", "id")?, all("qps", "qpn")?])
    }

    /// The folder that stands for the root of a host, if that has software devices.
    pub fn root_of(&self, host: u8) -> anyhow::Result<Option<PathBuf>> {
        Ok(self
            .ask(json!(["root", host]))?
            .first()
            .and_then(|row| row.get("root")?.as_str())
            .map(PathBuf::from))
    }

    /// Puts rules in force.
    pub fn inject(&self, rules: &[Rule]) -> anyhow::Result<()> {
        self.order("inject", rules)
    }

    /// Takes these rules away, or with none, all.
    pub fn clear(&self, rules: &[Rule]) -> anyhow::Result<()> {
        self.order("clear", rules)
    }

    fn order(&self, name: &str, rules: &[Rule]) -> anyhow::Result<()> {
        self.ask(std::iter::once(name.into()).chain(rules.iter().map(Rule::to_string)).collect())
            .map(drop)
    }
}

/// Answers one question of `asker`.
pub(super) fn answer(
    world: &mut World,
    sysfs: &mut Sysfs,
    asker: Owner,
    question: &[u8],
) -> Vec<u8> {
    let words: Vec<Value> = serde_json::from_slice(question).unwrap_or_default();
    let number = |index: usize| words.get(index).and_then(Value::as_u64).unwrap_or(0);
    let (host, first) = (number(1) as u8, number(2) as u32);
    let rows = match words.first().and_then(Value::as_str) {
        Some("ids") => Ok(id_rows(world, host, first)),
        Some("qps") => Ok(world
            .verbs
            .qps(Qpn::masked(first))
            .take(PAGE)
            .map(|qp| qp_row(world, &qp))
            .collect()),
        Some("root") => root_row(world, sysfs, host),
        Some(name @ ("inject" | "clear")) => {
            change_rules(world, asker, name == "clear", &words[1..]).map(|()| Vec::new())
        }
        _ => Err("the server does not know that question: is it another version of cepctl?".into()),
    };
    rows.map_or_else(Value::from, Value::from).to_string().into()
}

fn root_row(world: &World, sysfs: &mut Sysfs, host: u8) -> Result<Vec<Row>, String> {
    if world.node(host).is_none() {
        return Err(format!(
            "there is no host {host}, and the last is {}: raise --hosts of `cepctl run --soft`",
            world.nodes.len()
        ));
    }
    let root = world.has_soft_devices().then(|| sysfs.show(world, host, false)).transpose();
    let root =
        root.map_err(|error| format!("the server cannot write the files of host {host}: {error}"))?;
    Ok(vec![row([json!({ "root": root.as_deref().and_then(Path::to_str) })])])
}

fn change_rules(
    world: &mut World,
    asker: Owner,
    clears: bool,
    words: &[Value],
) -> Result<(), String> {
    let own = rustix::process::geteuid().as_raw();
    if ![0, own].contains(&asker.user) {
        return Err(format!("only root and the server's own user, {own}, may change its faults"));
    }
    let rules: Vec<Rule> = words
        .iter()
        .map(|word| word.as_str().unwrap_or_default().parse())
        .collect::<Result<_, _>>()?;
    if clears { world.clear(&rules) } else { world.inject(&rules) }
}

fn qp_row(world: &World, &QpEntry { qp, owner, device, traffic, .. }: &QpEntry<'_>) -> Row {
    let state = match qp.state() {
        rdma_qp::State::Error => "error".into(),
        state => verbs::state_name(state).to_lowercase(),
    };
    let (attributes, qp_type) = (qp.attributes(), format!("{:?}", qp.service()).to_uppercase());
    let has_peer = qp.service() != Service::Ud
        && !matches!(qp.state(), rdma_qp::State::Reset | rdma_qp::State::Init);
    let ends = has_peer.then(|| {
        let [local, peer] = [attributes.path.local_gid(), attributes.path.remote_gid()]
            .map(|gid| gid.ip().to_string());
        json!({ "local": local, "peer": peer, "remote_qpn": attributes.dest_qp_num.get() })
    });
    let (site, own, peers) = (world.shared.net.sites[device], traffic.requests, traffic.served);
    row([
        json!({ "qpn": qp.qpn().get(), "pid": owner.pid, "uid": owner.user, "state": state, "qp_type": qp_type }),
        ends.into(),
        json!({ "host": site.host, "device": device_name(site.device) }),
        json!({ "messages": own.messages.wrapping_add(peers.messages), "bytes": own.bytes.wrapping_add(peers.bytes) }),
    ])
}

/// The IDs from `first` of `host` on, in the order of hosts and then of numbers.
fn id_rows(world: &World, host: u8, first: u32) -> Vec<Row> {
    let nodes = world.nodes.iter().filter(|node| node.machine.number >= host);
    let rows = nodes.flat_map(|node| {
        let first = if node.machine.number == host { first } else { 0 };
        node.cm.entries(first).map(move |entry| id_row(node, &entry))
    });
    rows.take(PAGE).collect()
}

fn id_row(node: &Node, entry: &Entry) -> Row {
    let (id, ports) = (&entry.id, &node.machine.ports);
    let cep = id.cep().map(|(adapter, cid)| (ports[&adapter].manager(), cid));
    let state = cep.and_then(|(manager, cid)| manager.state(cid).ok());
    let attrs = cep.and_then(|(manager, cid)| manager.qp_attrs(cid, QpStage::ReadyToReceive).ok());
    let details = json!({
        "state": state.map_or(id.stage.name(), state_name),
        "port_space": space_name(id.space),
        "qp_type": type_name(id.qp_type),
        "port": id.place.map(|place| &ports[&place.adapter.key].name),
        "remote_qpn": attrs.and_then(|attrs| attrs.dest_qp_num).map(|qpn| qpn.get()),
        "host": node.machine.number,
    });
    row([identity(entry), details])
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
