//! One connection's messages.

mod data;
mod order;
mod show;

use std::time::Duration;

use rdma_cep::mad::linux::{self, Objection};
use rdma_cep::mad::{
    CommId, Guid, Kind, Mad, Message, MraSubject, Qpn, RejSubject, RejectReason, Rep, Req,
    SidrStatus,
};

use super::finding::Finding;
use super::lint;
use super::network::Network;
use super::side::Side;
use super::traffic::{Moment, Traffic};
use crate::capture::{Address, Icrc, Item, Seen};
use crate::output::text;
use crate::services::{self, Recognised};

/// Enough for every retry of every message.
const MAX_STEPS: usize = 128;

/// A MAD that is cut before this byte lacks the QPN of a REQ.
pub(super) const REQ_QPN_END: usize = 60;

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
    /// On the capture's clock, and once the story is finished since its first step.
    pub(super) time: Duration,
    pub(super) from: Side,
    /// `None` is the first packet of data.
    pub(super) kind: Option<Kind>,
    pub(super) gist: Gist,
    pub(super) repeat: bool,
    pub(super) bad_icrc: bool,
    /// Whether Linux would drop it for a header, as it is in the capture.
    pub(super) is_flawed: bool,
    pub(super) is_seen_twice: bool,
    detail: Box<str>,
}

impl Step {
    /// The messages that this one shows its sender to have received.
    pub(super) fn answers(&self) -> &'static [Kind] {
        match (self.kind, self.gist) {
            // A side that gives up may have heard nothing.
            (_, Gist::Rej(RejSubject::OTHER, _)) => &[],
            (Some(Kind::Rep | Kind::Rej | Kind::Mra), _) if self.from == Side::Passive => {
                &[Kind::Req]
            }
            (Some(Kind::Rtu | Kind::Rej | Kind::Mra), _) => &[Kind::Rep],
            (Some(Kind::Drep), _) => &[Kind::Dreq],
            (Some(Kind::SidrRep), _) => &[Kind::SidrReq],
            _ => &[],
        }
    }
}

/// A message whose headers Linux would not take.
pub(super) struct Flaw {
    pub(super) frame: u64,
    pub(super) kind: Kind,
    pub(super) objection: Objection,
}

/// One connection or look-up.
pub struct Story {
    /// From 1.
    pub(super) number: usize,
    /// The active side, then the passive one. A guess, if the capture missed the request.
    pub(super) ends: [Address; 2],
    active_id: CommId,
    pub(super) request: Option<Box<Mad>>,
    reply: Option<Box<Rep>>,
    /// The application's REJ, if a service is known that can give it a meaning.
    refusal: Option<Box<Mad>>,
    pub(super) service: Option<Recognised>,
    pub(super) traffic: Option<Box<Traffic>>,
    pub(super) network: Network,
    /// A hex dump has none.
    has_times: bool,
    /// Whether the capture has packets of both sides.
    has_both_ways: bool,
    /// The time of the first DREQ, DREP or REJ.
    ended_at: Option<Duration>,
    /// The fewest bytes that are left of a message, if a mirror has cut any.
    pub(super) cut_to: Option<usize>,
    /// Whether the capture has both ends' view of its packets.
    pub(super) has_both_ends: bool,
    /// Whether its active side had had an answer from this peer before, which it could have timed.
    pub(super) has_met_peer: bool,
    /// An earlier connection that was still open when its comm ID was used for this one.
    pub(super) reuses_id_of: Option<usize>,
    pub(super) steps: Vec<Step>,
    /// The memory of the lint and of the steps' details.
    text_bytes: usize,
    /// For each side.
    ignores_icrc: [bool; 2],
    omitted: u64,
    data_packets: u64,
    pub(super) lint: Vec<Finding>,
    /// Each side's first.
    pub(super) flaws: [Option<Box<Flaw>>; 2],
    /// Whether its request shows that it is on RoCEv2.
    pub(super) is_roce_v2: bool,
    /// The congestion notifications that each side was sent.
    pub(super) congestion: [u64; 2],
    pub(super) reuses_qp_of: Option<usize>,
    /// The other address, this one's, and the GUID, if that connection came from another address.
    pub(super) shares_guid: Option<Box<(Address, Address, Guid)>>,
    pub(super) superseded_by: Option<usize>,
}

impl Story {
    /// A story for the message `mad`, which has yet to be added.
    pub(super) fn new(number: usize, item: &Item<'_>, mad: &Mad) -> Self {
        let answers = matches!(
            mad.kind(),
            Kind::Rep | Kind::Rej | Kind::Mra | Kind::Drep | Kind::SidrRep | Kind::Apr
        );
        match answers {
            true => Self::blank(number, [item.destination, item.source], mad.remote_comm_id()),
            false => Self::blank(number, [item.source, item.destination], mad.local_comm_id()),
        }
    }

    fn blank(number: usize, ends: [Address; 2], active_id: CommId) -> Self {
        Self {
            number,
            ends,
            active_id,
            text_bytes: 0,
            request: None,
            reply: None,
            refusal: None,
            service: None,
            traffic: None,
            network: Network::default(),
            has_times: true,
            has_both_ways: false,
            ended_at: None,
            cut_to: None,
            has_both_ends: false,
            has_met_peer: false,
            reuses_id_of: None,
            shares_guid: None,
            steps: Vec::new(),
            ignores_icrc: [false; 2],
            omitted: 0,
            data_packets: 0,
            lint: Vec::new(),
            flaws: [None, None],
            is_roce_v2: false,
            congestion: [0; 2],
            reuses_qp_of: None,
            superseded_by: None,
        }
    }

    /// The memory that the story points to.
    pub(super) fn heap_bytes(&self) -> usize {
        let mads = [self.request.is_some(), self.reply.is_some(), self.refusal.is_some()];
        mads.into_iter().filter(|&is_kept| is_kept).count() * size_of::<Mad>()
            + self.traffic.as_deref().map_or(0, |it| size_of_val(it) + it.heap_bytes())
            + self.network.icmp.as_ref().map_or(0, |it| it.words.capacity())
            + self.steps.capacity() * size_of::<Step>()
            + self.flaws.iter().flatten().count() * size_of::<Flaw>()
            + self.text_bytes
    }

    pub(super) fn is_repeated_by(&self, mad: &Mad) -> bool {
        self.request.as_ref().is_some_and(|request| request.message() == mad.message())
    }

    /// When its active side first showed that it had had the REP. After that it repeats no request.
    pub(super) fn confirmed_at(&self) -> Option<Duration> {
        let shows_it = |step: &&Step| {
            step.from == Side::Active
                && matches!(step.kind, None | Some(Kind::Rtu | Kind::Dreq | Kind::Drep))
        };
        self.steps.iter().find(shows_it).map(|step| step.time)
    }

    /// Whether `mad` has the comm IDs of both its sides.
    pub(super) fn is_named_by(&self, mad: &Mad) -> bool {
        let ids = [mad.local_comm_id(), mad.remote_comm_id()];
        self.reply
            .as_ref()
            .is_some_and(|rep| ids.contains(&rep.local_comm_id()) && ids.contains(&self.active_id))
    }

    pub(super) fn was_accepted(&self) -> bool {
        self.reply.is_some()
    }

    pub(super) fn req(&self) -> Option<&Req> {
        self.request.as_ref()?.get()
    }

    /// `cut_to` is how much of the message the capture has, if that is not all.
    pub(super) fn add(&mut self, item: &Item<'_>, seen: &Seen<'_>, cut_to: Option<usize>) {
        let mad = seen.mad;
        self.has_times &= item.time.is_some();
        self.cut_to = self.cut_to.into_iter().chain(cut_to).min();
        if self.request.is_none() && mad.requested_service().is_some() {
            self.take_request(item, seen);
        }
        let is_from_active = match self.ends {
            [active, passive] if active != passive => item.source == active,
            _ => mad.remote_comm_id() != self.active_id,
        };
        let from = if is_from_active { Side::Active } else { Side::Passive };
        if let Some(rep) = mad.get::<Rep>().filter(|_| self.reply.is_none()) {
            self.reply = Some(Box::new(*rep));
            let req = self.req().filter(|_| self.is_roce_v2 && self.cut_to.is_none());
            let objection = req.and_then(|req| linux::against_reply(req.initiator_depth(), rep));
            self.add_lint(objection.map(|it| lint::finding("this reply", it)));
        }
        let level = mad.get::<Req>().map(|req| req.primary_path().service_level().get());
        self.network.note_message(item, seen.carrier, from, level);
        if matches!(mad.kind(), Kind::Dreq | Kind::Drep | Kind::Rej) {
            self.ended_at.get_or_insert(item.time.unwrap_or_default());
        }
        self.service = services::recognise(mad, self.service).filter(|_| self.cut_to.is_none());
        if mad.kind() == Kind::Rej && self.service.is_some() && from == Side::Passive {
            self.refusal.get_or_insert_with(|| Box::new(*mad));
        }
        let pdata = mad.ip_pdata().map_or(mad.pdata(), |(_, users_bytes)| users_bytes);
        let (gist, fact) = self.gist(mad, from);
        let words = pdata.iter().any(|&byte| byte != 0).then(|| text::brief_bytes(pdata));
        let detail = [fact, words].into_iter().flatten().collect::<Vec<_>>().join(", ");
        self.push(Moment::of(item), from, Some(mad.kind()), gist, detail);
        let objection = lint::packet(item, seen);
        if let Some(objection) = objection {
            self.note_flaw(from, Flaw { frame: item.number, kind: mad.kind(), objection });
        }
        if let Some(step) = self.steps.last_mut().filter(|step| step.frame == item.number) {
            step.is_flawed = objection.is_some();
            step.bad_icrc = matches!(seen.icrc, Icrc::Bad { .. });
        }
        self.note_answer();
    }

    fn take_request(&mut self, item: &Item<'_>, seen: &Seen<'_>) {
        // The parts of a ring buffer may be out of order, and the sides were a guess so far.
        if self.ends[0] != item.source {
            self.ends.reverse();
            self.steps.iter_mut().for_each(|step| step.from = !step.from);
        }
        (self.request, self.active_id) = (Some(Box::new(*seen.mad)), seen.mad.local_comm_id());
        self.is_roce_v2 = lint::is_roce_v2(item, seen);
        if self.cut_to.is_none() {
            self.add_lint(lint::request(item, seen));
        }
    }

    fn add_lint(&mut self, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            self.text_bytes += size_of::<Finding>() + finding.words.capacity();
            self.lint.push(finding);
        }
    }

    /// Keeps a side's first flaw. A checksum gives way to a flaw that no adapter could have mended.
    fn note_flaw(&mut self, from: Side, flaw: Flaw) {
        let gives_way =
            |old: &Flaw| lint::is_checksum(&old.objection) && !lint::is_checksum(&flaw.objection);
        if self.flaws[from].as_deref().is_none_or(gives_way) {
            self.flaws[from] = Some(Box::new(flaw));
        }
    }

    /// An answer to a message whose every copy had a wrong ICRC shows that its sender checks none.
    fn note_answer(&mut self) {
        let Some((from, asked)) = self.steps.last().map(|step| (step.from, step.answers())) else {
            return;
        };
        let is_asked =
            |step: &&Step| step.from != from && step.kind.is_some_and(|it| asked.contains(&it));
        let mut questions = self.steps.iter().filter(is_asked).peekable();
        self.ignores_icrc[from] |=
            questions.peek().is_some() && questions.all(|step| step.bad_icrc);
    }

    pub(super) fn was_dropped(&self, step: &Step) -> bool {
        step.bad_icrc && !self.ignores_icrc[!step.from]
    }

    fn gist(&self, mad: &Mad, from: Side) -> (Gist, Option<String>) {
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
                let active_qpn = self
                    .req()
                    .map(Req::local_qpn)
                    .filter(|_| self.cut_to.is_none_or(|len| len >= REQ_QPN_END));
                match if from == Side::Active { passive_qpn } else { active_qpn } {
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
    pub(super) fn seen_side(&self) -> Option<Side> {
        let first = self.steps.first()?.from;
        self.steps.iter().all(|step| step.from == first).then_some(first)
    }

    pub(super) fn has_ended(&self) -> bool {
        self.ended_at.is_some()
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
        Moment { frame, time }: Moment,
        from: Side,
        kind: Option<Kind>,
        gist: Gist,
        detail: String,
    ) {
        if self.steps.len() >= MAX_STEPS {
            self.omitted += 1;
            return;
        }
        self.has_both_ways |= self.steps.first().is_some_and(|first| first.from != from);
        // The allocator adds about this much to each piece.
        self.text_bytes += detail.len() + 16;
        self.steps.push(Step {
            frame,
            time,
            from,
            kind,
            gist,
            repeat: false,
            is_seen_twice: false,
            bad_icrc: false,
            is_flawed: false,
            detail: detail.into(),
        });
    }
}

/// A REP fills one of its two QPN fields, by the transport service.
pub(super) fn offered_qpn(rep: &Rep) -> Qpn {
    rep.local_qpn().max(rep.xrc_qpn())
}
