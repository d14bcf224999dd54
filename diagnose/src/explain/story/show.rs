//! A story as a ladder diagram, and as JSON.

use std::net::SocketAddr;

use rdma_cep::mad::{Kind, Mad, QpType};
use serde_json::json;

use super::{Gist, Story, offered_qpn};
use crate::capture::Address;
use crate::explain::side::Side;
use crate::output::json::Object;
use crate::output::ladder::{Ladder, Rung};
use crate::output::text;
use crate::services::{self, Recognised};

impl Story {
    pub(in crate::explain) fn names(&self) -> [String; 2] {
        let [source_port, port] = self.ports();
        [(self.ends[0], source_port, "active"), (self.ends[1], port, "passive")].map(
            |end| match end {
                (Address::Unknown, _, side) => side.into(),
                (Address::Ip(ip), Some(port), _) => SocketAddr::new(ip, port).to_string(),
                (address, ..) => address.to_string(),
            },
        )
    }

    /// What the REQ and the REP settled.
    fn parameters(&self) -> Option<String> {
        let (req, rep) = (self.req()?, self.reply.as_ref()?);
        let qp_type = req.qp_type().map_or("unknown type", QpType::name);
        Some(format!(
            "{qp_type}, MTU {}, retry count {}. Active side: QPN {}, expects PSN {}, initiator depth {}. \
             Passive side: QPN {}, expects PSN {}, initiator depth {}.",
            req.mtu().name().unwrap_or("invalid"),
            req.retry_count(),
            req.local_qpn(),
            req.starting_psn(),
            rep.responder_resources(),
            offered_qpn(rep),
            rep.starting_psn(),
            rep.initiator_depth(),
        ))
    }

    /// The messages whose private data the service describes, under their names in JSON.
    fn service_messages(&self) -> impl Iterator<Item = (&'static str, Mad)> {
        let reply = self.reply.as_deref().map(|rep| Mad::new(0, rep));
        let messages = [self.request.as_deref().copied(), reply, self.refusal.as_deref().copied()];
        ["request", "reply", "refusal"]
            .into_iter()
            .zip(messages)
            .filter_map(|(name, mad)| Some((name, mad?)))
    }

    fn service_words(&self) -> Option<String> {
        let Recognised { service, is_guess } = self.service?;
        let mut words =
            format!("{}{}.", service.title, if is_guess { ", guessed from the port" } else { "" });
        for (name, mad) in
            self.service_messages().filter(|(_, mad)| !service.fields(mad).is_empty())
        {
            words += &format!(" Its {name}: {}.", services::to_words(&service.fields(&mad)));
        }
        Some(words)
    }

    /// The messages as a diagram, with the findings under it.
    pub fn ladder(&self) -> Ladder {
        let diagnosis = self.diagnose();
        let rungs = self.steps.iter().map(|step| {
            let name = step.kind.map_or("data", Kind::name);
            let flags = [step.repeat.then_some(" again"), step.bad_icrc.then_some(", bad ICRC")];
            Rung {
                frame: step.frame,
                time: self.has_times.then_some(step.time),
                rightward: step.from == Side::Active,
                label: flags.into_iter().flatten().fold(name.into(), |label, flag| label + flag),
                detail: step.detail.to_string(),
                troubled: step.repeat
                    || step.bad_icrc
                    || matches!(step.gist, Gist::Rej(..) | Gist::WrongQpn),
            }
        });
        let mut notes: Vec<_> = self.parameters().into_iter().chain(self.service_words()).collect();
        notes.extend(
            (self.data_packets > 0)
                .then(|| format!("It carried {}.", text::count(self.data_packets, "data packet"))),
        );
        notes.extend(
            (self.omitted > 0)
                .then(|| format!("{} are not shown.", text::count(self.omitted, "later message"))),
        );
        notes.extend(
            (!self.has_times && self.steps.len() > 1)
                .then(|| "The input has no times, so every delay counts as 0.".into()),
        );
        notes.extend(diagnosis.notes);
        notes.extend(diagnosis.findings.into_iter().map(|finding| finding.words));
        let service = self
            .request
            .as_ref()
            .and_then(|request| request.requested_service())
            .filter(|service| service.port().is_none());
        let service = service.map(|service| format!(", service {service}")).unwrap_or_default();
        let title = format!(
            "Connection {}{service}: {}",
            self.number,
            diagnosis.outcome.name().replace('_', " ")
        );
        Ladder { title, ends: self.names(), rungs: rungs.collect(), notes }
    }

    /// The connection as a line of `cepctl explain --json`.
    pub fn json(&self) -> Object {
        let (diagnosis, [active, passive]) = (self.diagnose(), self.names());
        let messages = self.steps.iter().filter_map(|step| {
            let sender = step.from.to_string();
            Some(json!({ "frame": step.frame, "time": step.time.as_secs_f64(), "message": step.kind?.name(), "from": sender }))
        });
        let findings = diagnosis
            .findings
            .iter()
            .map(|finding| json!({ "name": finding.fault.name(), "text": finding.words }));
        let mut object = Object::new();
        object
            .value("type", "connection")
            .value("connection", self.number)
            .value("active", active)
            .value("passive", passive);
        object.value("outcome", diagnosis.outcome.name()).value("data_packets", self.data_packets);
        if let Some(service) = self.request.as_ref().and_then(|request| request.requested_service())
        {
            object.field("service_id", service.into());
        }
        if let Some(Recognised { service, is_guess }) = self.service {
            object.value("service", service.name).value("service_is_guess", u8::from(is_guess));
            for (name, mad) in self.service_messages() {
                object.value(&format!("service_{name}"), services::to_json(&service.fields(&mad)));
            }
        }
        if let Some((_, reason)) = self.rejection() {
            object.field("reason", reason.into());
        }
        if let (Some(req), Some(rep)) = (self.req(), &self.reply) {
            object.field("mtu", req.mtu().into()).field("retry_count", req.retry_count().into());
            object
                .field("active_qpn", req.local_qpn().into())
                .field("active_psn", req.starting_psn().into());
            object
                .field("passive_qpn", offered_qpn(rep).into())
                .field("passive_psn", rep.starting_psn().into());
            object
                .value("active_initiator_depth", rep.responder_resources())
                .value("passive_initiator_depth", rep.initiator_depth());
        }
        object
            .value("findings", findings.collect::<Vec<_>>())
            .value("notes", diagnosis.notes)
            .value("messages", messages.collect::<Vec<_>>());
        object
    }
}
