//! One connection's messages.

mod data;
mod show;

use std::time::Duration;

use rdma_cep::mad::{
    CommId, Guid, Kind, Mad, Message, MraSubject, Qpn, RejSubject, RejectReason, Rep, Req,
    SidrStatus,
};

use super::finding::Finding;
use super::lint;
use crate::capture::{Address, Icrc, Item, Seen};
use crate::output::text;
use crate::services::{self, Recognised};

/// Enough for every retry of every message.
const MAX_STEPS: usize = 128;

/// What the diagnosis needs of a message beyond its kind.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Gist {
    None,
    Rej(RejSubject, RejectReason),
    Mra(MraSubject, Duration),
    Lookup(SidrStatus),
    WrongQpn,
}

pub(super) struct Step {
    pub(super) frame: u64,
    pub(super) time: Duration,
    pub(super) from_active: bool,
    /// `None` is the first packet of data.
    pub(super) kind: Option<Kind>,
    pub(super) gist: Gist,
    pub(super) repeat: bool,
    pub(super) bad_icrc: bool,
    detail: Box<str>,
}

/// One connection or look-up.
pub struct Story {
    /// From 1.
    pub(super) number: usize,
    /// The active side, then the passive one. A guess, if the capture missed the request.
    pub(super) ends: [Address; 2],
    active_id: CommId,
    start: Duration,
    pub(super) request: Option<Box<Mad>>,
    reply: Option<Box<Rep>>,
    /// The application's REJ, if a service is known that can give it a meaning.
    refusal: Option<Box<Mad>>,
    pub(super) service: Option<Recognised>,
    data: Option<Box<data::DataStory>>,
    pub(super) steps: Vec<Step>,
    /// The memory of the lint and of the steps' details.
    text_bytes: usize,
    /// Of the passive side, and of the active one.
    ignores_icrc: [bool; 2],
    omitted: u64,
    data_packets: u64,
    pub(super) lint: Vec<Finding>,
    pub(super) reuses_qp_of: Option<usize>,
    /// The other address, this one's, and the GUID, if that connection came from another address.
    pub(super) shares_guid: Option<Box<(Address, Address, Guid)>>,
    pub(super) superseded_by: Option<usize>,
}

impl Story {
    pub(super) fn new(number: usize, item: &Item<'_>, seen: &Seen<'_>) -> Self {
        let mad = seen.mad;
        let answers = matches!(
            mad.kind(),
            Kind::Rep | Kind::Rej | Kind::Mra | Kind::Drep | Kind::SidrRep | Kind::Apr
        );
        let lint = lint::request(item, seen);
        Self {
            number,
            text_bytes: lint.iter().map(|it| size_of::<Finding>() + it.words.capacity()).sum(),
            ends: if answers {
                [item.destination, item.source]
            } else {
                [item.source, item.destination]
            },
            active_id: if answers { mad.remote_comm_id() } else { mad.local_comm_id() },
            start: item.time.unwrap_or_default(),
            request: mad.requested_service().map(|_| Box::new(*mad)),
            reply: None,
            refusal: None,
            service: None,
            data: None,
            shares_guid: None,
            steps: Vec::new(),
            ignores_icrc: [false; 2],
            omitted: 0,
            data_packets: 0,
            lint,
            reuses_qp_of: None,
            superseded_by: None,
        }
    }

    /// The memory that the story points to. It never shrinks.
    pub(super) fn heap_bytes(&self) -> usize {
        let mads = [self.request.is_some(), self.reply.is_some(), self.refusal.is_some()];
        mads.into_iter().filter(|&is_kept| is_kept).count() * size_of::<Mad>()
            + self.data.as_deref().map_or(0, size_of_val)
            + self.steps.capacity() * size_of::<Step>()
            + self.text_bytes
    }

    pub(super) fn is_repeated_by(&self, mad: &Mad) -> bool {
        self.request.as_ref().is_some_and(|request| request.message() == mad.message())
    }

    pub(super) fn was_accepted(&self) -> bool {
        self.reply.is_some()
    }

    fn req(&self) -> Option<&Req> {
        self.request.as_ref()?.get()
    }

    pub(super) fn add(&mut self, item: &Item<'_>, seen: &Seen<'_>) {
        let mad = seen.mad;
        let from_active = match self.ends {
            [active, passive] if active != passive => item.source == active,
            _ => mad.remote_comm_id() != self.active_id,
        };
        if let Some(rep) = mad.get::<Rep>() {
            self.reply.get_or_insert_with(|| Box::new(*rep));
        }
        self.service = services::recognise(mad, self.service);
        if mad.kind() == Kind::Rej && self.service.is_some() && !from_active {
            self.refusal.get_or_insert_with(|| Box::new(*mad));
        }
        let pdata = mad.ip_pdata().map_or(mad.pdata(), |(_, users_bytes)| users_bytes);
        let (gist, fact) = self.gist(mad, from_active);
        let words = pdata.iter().any(|&byte| byte != 0).then(|| text::brief_bytes(pdata));
        let detail = [fact, words].into_iter().flatten().collect::<Vec<_>>().join(", ");
        self.push(item, from_active, Some(mad.kind()), gist, detail);
        if let Some(step) = self.steps.last_mut().filter(|step| step.frame == item.number) {
            step.bad_icrc = matches!(seen.icrc, Icrc::Bad { .. });
        }
        self.note_answer(mad.kind(), from_active);
    }

    /// An answer to a message whose every copy had a wrong ICRC shows that its sender checks none.
    fn note_answer(&mut self, answer: Kind, from_active: bool) {
        let asked: &[Kind] = match answer {
            Kind::Rep | Kind::Rej | Kind::Mra if !from_active => &[Kind::Req],
            Kind::Rtu | Kind::Rej | Kind::Mra => &[Kind::Rep],
            Kind::Drep => &[Kind::Dreq],
            Kind::SidrRep => &[Kind::SidrReq],
            _ => return,
        };
        let is_asked = |step: &&Step| {
            step.from_active != from_active && step.kind.is_some_and(|it| asked.contains(&it))
        };
        let mut questions = self.steps.iter().filter(is_asked).peekable();
        self.ignores_icrc[usize::from(from_active)] |=
            questions.peek().is_some() && questions.all(|step| step.bad_icrc);
    }

    pub(super) fn was_dropped(&self, step: &Step) -> bool {
        step.bad_icrc && !self.ignores_icrc[usize::from(!step.from_active)]
    }

    fn gist(&self, mad: &Mad, from_active: bool) -> (Gist, Option<String>) {
        match mad.message() {
            Message::Req(req) => (Gist::None, Some(format!("QPN {}", req.local_qpn()))),
            Message::Rep(rep) => (Gist::None, Some(format!("QPN {}", offered_qpn(rep)))),
            Message::Rej(rej) => {
                (Gist::Rej(rej.subject(), rej.reason()), Some(rej.reason().to_string()))
            }
            Message::Mra(mra) => {
                let time = mra.service_timeout().duration();
                (Gist::Mra(mra.subject(), time), Some(format!("wait {}", text::time(time))))
            }
            Message::SidrRep(rep) if rep.status() == SidrStatus::SUCCESS => (
                Gist::Lookup(rep.status()),
                Some(format!("QPN {}, Q_Key {}", rep.qpn(), rep.qkey())),
            ),
            Message::SidrRep(rep) => (Gist::Lookup(rep.status()), Some(rep.status().to_string())),
            Message::Apr(apr) => (Gist::None, Some(apr.status().to_string())),
            Message::Dreq(dreq) => {
                let passive_qpn = self.reply.as_deref().map(offered_qpn);
                match if from_active { passive_qpn } else { self.req().map(Req::local_qpn) } {
                    Some(qpn) if qpn != dreq.remote_qpn() => {
                        (Gist::WrongQpn, Some(format!("for QPN {}", dreq.remote_qpn())))
                    }
                    _ => (Gist::None, None),
                }
            }
            _ => (Gist::None, None),
        }
    }

    /// The only side, if the capture has the packets of just one.
    pub(super) fn seen_side(&self) -> Option<bool> {
        let first = self.steps.first()?.from_active;
        self.steps.iter().all(|step| step.from_active == first).then_some(first)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.steps.iter().any(|step| matches!(step.kind, Some(Kind::Dreq | Kind::Drep | Kind::Rej)))
    }

    /// Its packets' addresses, and its REQ's GIDs.
    pub(super) fn hosts(&self) -> impl Iterator<Item = Address> {
        let gids =
            self.req().map(|req| [req.primary_path().local_gid(), req.primary_path().remote_gid()]);
        self.ends.into_iter().chain(gids.into_iter().flatten().map(|gid| Address::Ip(gid.ip())))
    }

    /// Those of the active side and of the passive one.
    pub(super) fn ports(&self) -> [Option<u16>; 2] {
        let Some(request) = &self.request else { return [None; 2] };
        let source = request.ip_pdata().ok().map(|(header, _)| header.source().port());
        [source, request.requested_service().and_then(|service| service.port())]
    }

    /// The service's own reason for its REJ.
    pub(super) fn why_refused(&self) -> Option<String> {
        self.service?.service.why_refused(self.request.as_deref(), self.refusal.as_deref()?)
    }

    fn push(
        &mut self,
        item: &Item<'_>,
        from_active: bool,
        kind: Option<Kind>,
        gist: Gist,
        detail: String,
    ) {
        if self.steps.len() >= MAX_STEPS {
            self.omitted += 1;
            return;
        }
        let repeat =
            self.steps.iter().any(|step| (step.kind, step.from_active) == (kind, from_active));
        let time = item.time.unwrap_or_default().saturating_sub(self.start);
        // The allocator adds about this much to each piece.
        self.text_bytes += detail.len() + 16;
        self.steps.push(Step {
            frame: item.number,
            time,
            from_active,
            kind,
            gist,
            repeat,
            bad_icrc: false,
            detail: detail.into(),
        });
    }
}

/// A REP fills one of its two QPN fields, by the transport service.
pub(super) fn offered_qpn(rep: &Rep) -> Qpn {
    rep.local_qpn().max(rep.xrc_qpn())
}
