//! The lines that `listen` and `connect` print.

use std::io::{self, Write};
use std::net::SocketAddr;

use rdma_cep::mad::{Kind, RejectReason, Value};
use rdma_cep::{
    Cid, Connection, Counters, DisconnectReason, Endpoint, Outcome, PathError, PrivateData,
    QpStage, Qpn,
};

use crate::live::log::Log;
use rdma_cep_diagnose::output::json::Object;
use rdma_cep_diagnose::output::text;

#[derive(Clone, Copy)]
pub(crate) struct Report {
    pub(crate) json: bool,
    /// Without one, a line waits for its reader.
    log: Option<&'static Log>,
}

/// A connection, as the lines name it.
#[derive(Clone, Copy)]
pub(crate) struct Subject {
    pub(crate) cid: Cid,
    pub(crate) peer: SocketAddr,
}

impl Report {
    pub(crate) fn new(json: bool) -> Self {
        Self { json, log: None }
    }

    pub(crate) fn through(self, log: &'static Log) -> Self {
        Self { log: Some(log), ..self }
    }

    fn print(self, line: Vec<u8>) -> io::Result<()> {
        match self.log {
            Some(log) => log.print(line),
            None => io::stdout().write_all(&line)?,
        }
        Ok(())
    }

    /// Something that Linux would hold against a request which we take.
    pub(crate) fn warning(self, subject: Subject, name: &str, words: &str) -> io::Result<()> {
        self.line(
            "warning",
            subject,
            || format!("warning: {words}"),
            |object| {
                object.value("name", name).value("text", words);
            },
        )
    }

    fn line(
        self,
        event: &str,
        subject: Subject,
        words: impl FnOnce() -> String,
        fields: impl FnOnce(&mut Object),
    ) -> io::Result<()> {
        if !self.json {
            return self
                .print(format!("cid {} {}: {}\n", subject.cid, subject.peer, words()).into());
        }
        let mut object = Object::new();
        fields(
            object
                .value("event", event)
                .value("cid", subject.cid.number())
                .text("peer", subject.peer),
        );
        self.print(object.into_line())
    }

    pub(crate) fn listening(
        self,
        address: SocketAddr,
        metrics: Option<SocketAddr>,
    ) -> io::Result<()> {
        if !self.json {
            let metrics =
                metrics.map(|metrics| format!(", with metrics at http://{metrics}/metrics"));
            return writeln!(io::stdout(), "listening on {address}{}", metrics.unwrap_or_default());
        }
        let mut object = Object::new();
        object.value("event", "listening").text("address", address);
        if let Some(metrics) = metrics {
            object.text("metrics", metrics);
        }
        object.print()
    }

    /// The peer's request or reply.
    pub(crate) fn offer(self, subject: Subject, pdata: &PrivateData) -> io::Result<()> {
        let event = if pdata.kind() == Kind::Req { "request" } else { "reply" };
        let words = || format!("{event}, private data {}", text::bytes(pdata.data()));
        self.line(event, subject, words, |object| {
            object
                .field("pdata", Value::Bytes(pdata.data()))
                .value("initiator_depth", pdata.initiator_depth())
                .value("responder_resources", pdata.responder_resources());
        })
    }

    pub(crate) fn established(self, connection: &Connection, qpn: Qpn) -> anyhow::Result<()> {
        let (rtr, rts) = (
            connection.qp_attrs(QpStage::ReadyToReceive)?,
            connection.qp_attrs(QpStage::ReadyToSend)?,
        );
        let remote_qpn = rtr.dest_qp_num.unwrap_or_default();
        let (rq_psn, sq_psn) = (rtr.rq_psn.unwrap_or_default(), rts.sq_psn.unwrap_or_default());
        let words = || {
            format!(
                "established, QPN {qpn} to {remote_qpn}, send PSN {sq_psn}, receive PSN {rq_psn}"
            )
        };
        let subject = Subject { cid: connection.cid(), peer: connection.peer_addr() };
        Ok(self.line("established", subject, words, |object| {
            object.field("qpn", qpn.into()).field("remote_qpn", remote_qpn.into());
            object.field("sq_psn", sq_psn.into()).field("rq_psn", rq_psn.into());
        })?)
    }

    /// The last line of a connection. Its cid must still be held, to read the peer's last words.
    pub(crate) fn ended(
        self,
        endpoint: &Endpoint,
        subject: Subject,
        outcome: Outcome,
    ) -> io::Result<()> {
        self.closed(endpoint, subject, outcome, None)
    }

    /// The same, for one that came up, and so may know `why` it was disconnected.
    pub(crate) fn closed(
        self,
        endpoint: &Endpoint,
        subject: Subject,
        outcome: Outcome,
        why: Option<DisconnectReason>,
    ) -> io::Result<()> {
        let why = why.filter(|_| outcome == Outcome::Disconnected);
        let last = endpoint.get_pdata(subject.cid).ok().flatten();
        let pdata = last.filter(|pdata| matches!(pdata.kind(), Kind::Rej | Kind::Dreq));
        let (event, reason) = event_of(outcome);
        let words = || {
            let what = match (outcome, why) {
                (Outcome::Cancelled, _) => "rejected by us".into(),
                // The two ordinary ways need no more words.
                (_, None | Some(DisconnectReason::ByUs | DisconnectReason::ByPeer)) => {
                    outcome.to_string()
                }
                (_, Some(why)) => format!("{outcome} {why}"),
            };
            match pdata.filter(|pdata| pdata.data().iter().any(|&byte| byte != 0)) {
                Some(pdata) => format!("{what}, private data {}", text::bytes(pdata.data())),
                None => what,
            }
        };
        self.line(event, subject, words, |object| {
            object.field("reason", reason.map_or(Value::Absent, Value::from));
            object.field(
                "pdata",
                pdata.as_ref().map_or(Value::Absent, |pdata| Value::Bytes(pdata.data())),
            );
            if let Some(why) = why {
                object.value("why", why.name());
            }
            if let Outcome::NoPath(error) = outcome {
                object.value("why", key_of_path_error(error));
            }
        })
    }

    /// The last line of all. As text, it is only worth a listener's while.
    pub(crate) fn counters(self, counters: &Counters) -> io::Result<()> {
        if !self.json {
            let used = counters.iter().filter(|(_, value)| *value != 0);
            let used: Vec<_> = used.map(|(counter, value)| format!("{counter} {value}")).collect();
            let used = if used.is_empty() { "all 0".into() } else { used.join(", ") };
            return writeln!(io::stdout(), "counters: {used}");
        }
        let mut object = Object::new();
        object.value("event", "counters");
        for (counter, value) in counters.iter() {
            object.value(&counter.to_string(), value);
        }
        object.print()
    }
}

/// The `event` of a connection's last line, and the reason of its REJ.
pub(super) fn event_of(outcome: Outcome) -> (&'static str, Option<RejectReason>) {
    match outcome {
        Outcome::Rejected | Outcome::Refused(_) => ("rejected", outcome.reject_reason()),
        Outcome::Cancelled => ("rejected", Some(RejectReason::CONSUMER)),
        Outcome::Unreachable | Outcome::TimedOut => ("timed_out", None),
        Outcome::NoPath(_) => ("no_path", None),
        _ => ("disconnected", None),
    }
}

fn key_of_path_error(error: PathError) -> &'static str {
    match error {
        PathError::NoPath => "no_path",
        PathError::NoAnswer => "no_answer",
        PathError::Busy => "busy",
        PathError::PortDown => "port_down",
        _ => "refused",
    }
}
