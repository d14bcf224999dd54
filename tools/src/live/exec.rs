//! `--exec`: what the user's program is told of a connection, and what it may answer.

use std::net::SocketAddr;
use std::pin::pin;

use anyhow::{Context, anyhow, bail};
use rdma_cep::mad::{FlowLabel, Psn, RejectReason, Value};
use rdma_cep::transport::Neighbours;
use rdma_cep::{DisconnectReason, Endpoint, FlatQpAttrs, Outcome, Qpn};
use rdma_cep_diagnose::output::json::Object;

use super::report::{self, Report, Subject};
use crate::cli::{Mra, fitting, parse_hex, parse_qpn};
use crate::program::Program;

pub(super) struct Exec {
    pub(super) program: Program,
    pub(super) neighbours: Option<Neighbours>,
    pub(super) endpoint: Endpoint,
    pub(super) report: Report,
    pub(super) mra: Mra,
}

/// A connection, as the program knows it.
#[derive(Clone, Copy)]
pub(super) struct Facts {
    pub(super) subject: Subject,
    pub(super) local: SocketAddr,
    pub(super) qpn: Qpn,
    pub(super) attrs: FlatQpAttrs,
}

/// What the program chooses for a REP, or for a REJ.
#[derive(Default)]
pub(super) struct Choice {
    pub(super) qpn: Option<Qpn>,
    pub(super) psn: Option<Psn>,
    pub(super) pdata: Option<Vec<u8>>,
    /// If it is given, the answer is a REJ.
    pub(super) reject: Option<RejectReason>,
}

impl Exec {
    /// Runs the program for a `request` or a `reply`. `delay` sends the MRA.
    pub(super) async fn ask(
        &self,
        event: &str,
        facts: &Facts,
        delay: impl FnOnce() -> Result<(), rdma_cep::Error>,
    ) -> anyhow::Result<Vec<u8>> {
        let input = self.describe(event, facts).into_line();
        let mut running = pin!(self.program.run(&input));
        let Mra::After(patience) = self.mra else { return running.await };
        if !patience.is_zero()
            && let Ok(output) = tokio::time::timeout(patience, &mut running).await
        {
            return output;
        }
        // If the peer has gone, the answer will find that out.
        let _ = delay();
        running.await
    }

    /// Runs the program for the end of a connection that it has agreed to.
    pub(super) async fn tell_end(
        &self,
        facts: &Facts,
        outcome: Outcome,
        why: Option<DisconnectReason>,
    ) -> std::io::Result<()> {
        let mut object = self.describe("ended", facts);
        object
            .value("outcome", report::event_of(outcome).0)
            .value("why", why.map(DisconnectReason::name));
        let result = self.program.run(&object.into_line()).await;
        result.map(drop).or_else(|error| self.complain(facts.subject, &error))
    }

    pub(super) fn complain(&self, subject: Subject, error: &anyhow::Error) -> std::io::Result<()> {
        self.report.warning(subject, "exec_failed", &format!("{error:#}"))
    }

    fn describe(&self, event: &str, &Facts { subject, local, qpn, attrs }: &Facts) -> Object {
        let pdata = self.endpoint.get_pdata(subject.cid).ok().flatten();
        let mac = self.neighbours.as_ref().and_then(|it| it.mac_of(subject.peer.ip()));
        let label = match attrs.flow_label {
            0 => FlowLabel::of_qps(qpn, Qpn::masked(attrs.dest_qp_num)),
            label => FlowLabel::masked(label),
        };
        let mut object = Object::new();
        object.value("event", event).value("cid", subject.cid.number());
        object.text("local", local).text("peer", subject.peer);
        object.value("peer_mac", mac.map(|mac| mac.to_string()));
        object.field("pdata", Value::Bytes(pdata.as_ref().map_or(&[], |pdata| pdata.data())));
        object
            .value("qpn", qpn.get())
            .value("qp_type", attrs.qp_type.name())
            .text("dgid", attrs.dgid.ip());
        attrs.numbers().for_each(|(name, number)| _ = object.value(name, number));
        object.value("udp_sport", label.udp_port());
        object
    }
}

impl Choice {
    /// No output leaves all to the flags.
    pub(super) fn parse(output: &[u8]) -> anyhow::Result<Self> {
        let mut choice = Self::default();
        if output.trim_ascii().is_empty() {
            return Ok(choice);
        }
        let object: serde_json::Map<_, _> = serde_json::from_slice(output).context(
            "the program must print one JSON object or nothing, and log to standard error",
        )?;
        for (key, value) in object.iter().filter(|(_, value)| !value.is_null()) {
            let text = value.as_str().map_or_else(|| value.to_string(), String::from);
            let wrong =
                |why: &dyn std::fmt::Display| anyhow!("the program's {key:?} is wrong: {why}");
            match &**key {
                "qpn" => choice.qpn = Some(parse_qpn(&text).map_err(|why| wrong(&why))?),
                "psn" => choice.psn = Some(fitting(&text, Psn::new).map_err(|why| wrong(&why))?),
                "pdata" => choice.pdata = Some(parse_hex(&text).map_err(|why| wrong(&why))?.into()),
                "reject" => choice.reject = parse_reason(&text).map_err(|why| wrong(&why))?,
                _ => bail!("the program printed the key {key:?}: use qpn, psn, pdata or reject"),
            }
        }
        Ok(choice)
    }

    /// The reason and the private data, if the output for a reply is a refusal. Any other is ignored.
    pub(super) fn refusal_in(output: &[u8]) -> anyhow::Result<Option<(RejectReason, Vec<u8>)>> {
        let object = serde_json::from_slice::<serde_json::Value>(output).unwrap_or_default();
        if object.get("reject").is_none() {
            return Ok(None);
        }
        let Self { reject, pdata, .. } = Self::parse(output)?;
        Ok(reject.map(|reason| (reason, pdata.unwrap_or_default())))
    }
}

fn parse_reason(text: &str) -> Result<Option<RejectReason>, String> {
    match text {
        "false" => Ok(None),
        "true" => Ok(Some(RejectReason::CONSUMER)),
        number => fitting(number, |reason| Ok::<_, String>(Some(RejectReason::masked(reason)))),
    }
}
