//! A hand-driven peer: it sends exactly what a case says, and waits for what comes.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use rdma_cep::mad::linux::{self, Objection};
use rdma_cep::mad::{
    CmRetries, CommId, Datagram, Drep, Field, Guid, Kind, MAD_LEN, Mad, Message, ParseError, Qpn,
    Rep, Req, Route, TimeExponent,
};
use rdma_cep::{Config, ConnectParams, Manager, Target};

use super::attempt::{Attempt, qpn_from};
use super::mailbox::{self, MAX_INBOX, Mailbox, Transmit};
use super::settings::Settings;
use super::verdict::{Failure, Verdict};
use crate::output::text;

/// How many timeouts a client has to begin, since a person may have to start it.
const CLIENT_TIMEOUTS: u32 = 12;
/// The bytes of a MAD that give its versions, its class and its method.
const CLASS_BYTES: std::ops::Range<usize> = 0..4;

/// So long that no repeat disturbs a case, and so few that a lost goodbye costs the listener little.
pub(super) const SLOW: u8 = 21;

/// Why a case stopped.
pub(super) enum Halt {
    Failed(Failure),
    /// For this reason, nothing is left to test.
    Skipped(&'static str),
}

/// Our side of a check.
pub(super) struct Probe {
    mailbox: Rc<RefCell<Mailbox>>,
    pub(super) random: fastrand::Rng,
    pub(super) route: Route,
    /// The peer's address, or with `--listen` ours.
    listener: SocketAddr,
    /// How long an answer may take. It may need the peer's application.
    pub(super) timeout: Duration,
    time_scale: f64,
    pub(super) pdata: Vec<u8>,
    pub(super) guid: Guid,
    /// What ends a client's connection after the case.
    pub(super) goodbye: Option<Mad>,
    /// The requests that the cases have taken.
    taken: VecDeque<Mad>,
    is_listening: bool,
    has_peer: bool,
    inbox: VecDeque<Mad>,
    /// The latest message that had a wrong class, version or method, with those mended, and what was wrong.
    misheaded: Option<(Mad, ParseError)>,
    /// What the running case has begun, and whether it sent the RTU.
    open: Vec<(Attempt, bool)>,
    /// What the running case has sent, in words.
    sent: Vec<String>,
    /// Whether the design has sent a MAD during the running case.
    has_heard: bool,
    /// How many cases in a row have found the design dead.
    deaths: u8,
    /// Whether the design was reset before the running case.
    was_reset: bool,
}

fn guid_from(random: &mut fastrand::Rng) -> Guid {
    Guid::new(2 << 56 | random.u64(..1 << 56))
}

impl Probe {
    pub(super) fn new(settings: Settings, mailbox: Rc<RefCell<Mailbox>>) -> Self {
        let Settings { address, route, timeout, time_scale, pdata, seed, .. } = settings;
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            mailbox,
            guid: guid_from(&mut random),
            random,
            // A client's route is known from its REQ.
            route: route.unwrap_or(Route::ip(address.ip(), address.ip())),
            listener: address,
            timeout,
            time_scale,
            pdata,
            goodbye: None,
            taken: VecDeque::new(),
            is_listening: route.is_none(),
            has_peer: route.is_some(),
            inbox: VecDeque::new(),
            misheaded: None,
            open: Vec::new(),
            sent: Vec::new(),
            has_heard: false,
            deaths: 0,
            was_reset: false,
        }
    }

    pub(super) fn begin_case(&mut self, was_reset: bool) {
        (self.misheaded, self.mailbox.borrow_mut().dropped) = (None, None);
        (self.has_heard, self.was_reset) = (false, was_reset);
        if was_reset {
            self.forget_requests();
        }
    }

    /// Whether further cases would only meet silence. A reset may revive a design that one case
    /// has killed, so then it takes two such cases.
    pub(super) fn is_design_dead(&self) -> bool {
        self.deaths > u8::from(self.was_reset)
    }

    /// Whether the design has sent anything during the case, or else answers a plain request now.
    async fn is_design_alive(&mut self) -> bool {
        if !self.has_heard && !self.is_listening {
            let mut attempt = self.attempt(SLOW, 2);
            if self.knock(&mut attempt).await.is_ok() {
                self.confirm(&attempt);
            }
        }
        self.has_heard || self.mailbox.borrow().dropped.is_some()
    }

    /// Closes whatever the case has left open.
    pub(super) async fn end_case(&mut self, result: Result<(), Halt>) -> Verdict {
        let is_dead = matches!(result, Err(Halt::Failed(_))) && !self.is_design_alive().await;
        self.deaths = if is_dead { self.deaths + 1 } else { 0 };
        if let Some(goodbye) = self.goodbye.take() {
            self.send("", goodbye.as_bytes());
        }
        while let Some((attempt, confirmed)) = self.open.pop() {
            if confirmed {
                self.send("a DREQ", attempt.dreq().as_bytes());
                self.next(&attempt, self.timeout / 5).await;
            } else {
                self.send("a REJ", attempt.withdrawal().as_bytes());
            }
        }
        self.sent.clear();
        // A client's next request may have come already.
        self.inbox.retain(|mad| self.is_listening && mad.kind() == Kind::Req);
        match result {
            Ok(()) => Verdict::Pass,
            Err(Halt::Failed(failure)) => Verdict::Fail(failure),
            Err(Halt::Skipped(why)) => Verdict::Skip(why),
        }
    }

    /// A client that is reset has forgotten its requests, and may make the same ones again.
    fn forget_requests(&mut self) {
        self.taken.clear();
        self.inbox.clear();
        self.mailbox.borrow_mut().incoming.clear();
    }

    pub(super) fn now(&self) -> Duration {
        self.mailbox.borrow().now
    }

    /// How long a time of the protocol takes on the peer's clock.
    pub(super) fn scaled(&self, time: Duration) -> Duration {
        time.mul_f64(self.time_scale)
    }

    /// A REQ as Linux sends it, from an adapter of its own. The listener is to repeat its REP
    /// every 4.096 µs × 2^`interval`, `retries` times.
    pub(super) fn attempt(&mut self, interval: u8, retries: u8) -> Attempt {
        let mut config = Config::default();
        config.ca_guid = Some(guid_from(&mut self.random));
        let mut manager = Manager::new(config, self.random.u128(..));
        let target = Target::ip(
            SocketAddr::new(self.route.local_gid.ip(), self.random.u16(49152..)),
            self.listener,
        );
        let params = ConnectParams::new(qpn_from(&mut self.random))
            .initiator_depth(1)
            .responder_resources(1)
            .pdata(&self.pdata);
        manager
            .connect(rdma_cep::Instant::ORIGIN, &target, &params)
            .expect("a new manager has room");
        let datagram = manager.poll_transmit().expect("connect sends a REQ");
        let req = *Mad::parse(datagram.mad()).expect("the manager's MADs parse");
        let mut attempt = Attempt { req, peer_id: CommId::UNKNOWN, peer_qpn: Qpn::default() };
        attempt
            .fields()
            .set_local_response_timeout(TimeExponent::masked(interval))
            .set_max_cm_retries(CmRetries::masked(retries));
        attempt
    }

    /// Has `attempt` closed after the case.
    pub(super) fn track(&mut self, attempt: &Attempt, confirmed: bool) {
        self.forget(attempt);
        self.open.push((*attempt, confirmed));
    }

    pub(super) fn forget(&mut self, attempt: &Attempt) {
        self.open.retain(|(open, _)| open.id() != attempt.id());
    }

    pub(super) fn send(&mut self, what: &str, mad: &[u8; MAD_LEN]) {
        self.sent.push(what.into());
        self.transmit(mad, false);
    }

    pub(super) fn send_with_bad_icrc(&mut self, what: &str, mad: &Mad) {
        self.sent.push(what.into());
        self.transmit(mad.as_bytes(), true);
    }

    fn transmit(&self, mad: &[u8; MAD_LEN], is_damaged: bool) {
        let datagram = Datagram::new(self.route, mad);
        self.mailbox.borrow_mut().outgoing.push_back(Transmit { datagram, is_damaged });
    }

    /// The next message for `attempt` within `limit`. MRAs only ask for more time, and are passed over.
    pub(super) async fn next(&mut self, attempt: &Attempt, limit: Duration) -> Option<Mad> {
        let is_wanted = |mad: &Mad| mad.remote_comm_id() == attempt.id() && mad.kind() != Kind::Mra;
        self.next_that(is_wanted, limit).await
    }

    /// A client's next new request.
    pub(super) async fn await_request(&mut self) -> Result<Mad, Halt> {
        let (taken, port) = (std::mem::take(&mut self.taken), self.listener.port());
        let is_new = |mad: &Mad| {
            let is_for_us =
                mad.requested_service().and_then(|service| service.port()) == Some(port);
            mad.kind() == Kind::Req
                && is_for_us
                && taken.iter().all(|old| old.message() != mad.message())
        };
        let limit = self.timeout * CLIENT_TIMEOUTS;
        let request = self.next_that(is_new, limit).await;
        self.taken = taken;
        let Some(request) = request else {
            return self.fail(
                "a new REQ, from a client that connects again and again",
                self.instead_of_silence(format!("nothing in {}", text::time(limit))),
            );
        };
        self.has_heard = true;
        self.taken.push_front(request);
        // Its repeats so far are not the case's doing.
        self.inbox.retain(|mad| mad.message() != request.message());
        Ok(request)
    }

    pub(super) async fn next_that(
        &mut self,
        wanted: impl Fn(&Mad) -> bool,
        limit: Duration,
    ) -> Option<Mad> {
        let deadline = self.now() + limit;
        loop {
            if let Some(position) = self.inbox.iter().position(&wanted) {
                return self.inbox.remove(position);
            }
            let (route, bytes) = mailbox::receive(&self.mailbox, deadline).await?;
            self.take(&route, bytes);
        }
    }

    fn take(&mut self, route: &Route, mut bytes: [u8; MAD_LEN]) {
        // The first host to send a REQ is the client.
        if !self.has_peer && Mad::parse(&bytes).is_ok_and(|mad| mad.kind() == Kind::Req) {
            (self.route, self.has_peer) = (*route, true);
        }
        if route.remote_gid != self.route.remote_gid {
            return;
        }
        self.has_heard = true;
        let mad = match Mad::parse(&bytes) {
            Ok(mad) => mad,
            Err(error) => {
                bytes[CLASS_BYTES].copy_from_slice(&Field::blank(Kind::Req)[CLASS_BYTES]);
                self.misheaded = Mad::parse(&bytes).ok().map(|mad| (*mad, error));
                return;
            }
        };
        if self.inbox.len() < MAX_INBOX {
            self.inbox.push_back(*mad);
        }
        if mad.kind() == Kind::Dreq {
            let mut drep = Drep::default();
            drep.set_local_comm_id(mad.remote_comm_id()).set_remote_comm_id(mad.local_comm_id());
            self.transmit(Mad::new(mad.tid(), &drep).as_bytes(), false);
        }
    }

    /// An answer to `attempt` that no CM could read, in words.
    fn misheaded_answer(&self, attempt: &Attempt) -> Option<String> {
        let (mad, error) =
            self.misheaded.as_ref().filter(|it| it.0.remote_comm_id() == attempt.id())?;
        Some(format!("{}, in which {error}", describe(mad)))
    }

    pub(super) fn fail<T>(&self, expected: &str, got: impl Into<String>) -> Result<T, Halt> {
        Err(Halt::Failed(Failure {
            sent: if self.sent.is_empty() { "nothing".into() } else { self.sent.join(", then ") },
            expected: expected.into(),
            got: got.into(),
        }))
    }

    /// The next message must be one that `fits`.
    pub(super) async fn expect(
        &mut self,
        attempt: &Attempt,
        expected: &str,
        fits: impl Fn(&Mad) -> bool,
    ) -> Result<Mad, Halt> {
        match self.next(attempt, self.timeout).await {
            Some(mad) if fits(&mad) => Ok(mad),
            Some(mad) => self.fail(expected, describe(&mad)),
            None => self.fail(expected, self.instead_of_answer(attempt)),
        }
    }

    fn instead_of_answer(&self, attempt: &Attempt) -> String {
        let stray = self.inbox.back().filter(|mad| mad.kind() != Kind::Mra).map(|it| {
            format!("{} for comm ID {}, not {}", describe(it), it.remote_comm_id(), attempt.id())
        });
        let silence = stray.unwrap_or_else(|| format!("nothing in {}", text::time(self.timeout)));
        self.misheaded_answer(attempt).unwrap_or_else(|| self.instead_of_silence(silence))
    }

    /// The packet that was dropped during the case, in words, or if none was, `silence`.
    pub(super) fn instead_of_silence(&self, silence: String) -> String {
        let dropped = &self.mailbox.borrow().dropped;
        dropped
            .as_ref()
            .map_or(silence, |why| format!("a packet that Linux's CM would not get: {why}"))
    }

    pub(super) async fn expect_silence(
        &mut self,
        attempt: &Attempt,
        time: Duration,
        expected: &str,
    ) -> Result<(), Halt> {
        let answer = self.next(attempt, time).await.as_ref().map(describe);
        answer
            .or_else(|| self.misheaded_answer(attempt))
            .map_or(Ok(()), |got| self.fail(expected, got))
    }

    /// As [`request`](Self::request), but it repeats the REQ until something answers: the listener
    /// may still be starting, and the first packet to a host is the likeliest to be lost.
    pub(super) async fn knock(&mut self, attempt: &mut Attempt) -> Result<Mad, Halt> {
        self.track(attempt, false);
        self.send("a REQ", attempt.req.as_bytes());
        for _ in 0..3 {
            let is_answer = |mad: &Mad| mad.remote_comm_id() == attempt.id();
            match self.next_that(is_answer, self.timeout / 5).await {
                Some(answer) => {
                    self.inbox.push_front(answer);
                    break;
                }
                None => self.transmit(attempt.req.as_bytes(), false),
            }
        }
        self.take_rep(attempt).await
    }

    /// Sends the REQ as `bytes`, and takes the REP.
    pub(super) async fn request_as(
        &mut self,
        attempt: &mut Attempt,
        what: &str,
        bytes: &[u8; MAD_LEN],
    ) -> Result<Mad, Halt> {
        self.track(attempt, false);
        self.send(what, bytes);
        self.take_rep(attempt).await
    }

    pub(super) async fn request(&mut self, attempt: &mut Attempt) -> Result<Mad, Halt> {
        self.request_as(attempt, "a REQ", &{ *attempt.req.as_bytes() }).await
    }

    async fn take_rep(&mut self, attempt: &mut Attempt) -> Result<Mad, Halt> {
        let is_rep = |mad: &Mad| mad.kind() == Kind::Rep && mad.local_comm_id() != CommId::UNKNOWN;
        let rep = self.expect(attempt, "a REP with a comm ID other than 0", is_rep).await?;
        (attempt.peer_id, attempt.peer_qpn) =
            (rep.local_comm_id(), rep.get().map(Rep::local_qpn).unwrap_or_default());
        let both = attempt.req.get::<Req>().zip(rep.get::<Rep>());
        match both.and_then(|(req, rep)| linux::against_reply(req.initiator_depth(), rep)) {
            Some(objection) => self.fail("a REP that Linux would take", objected("one", objection)),
            None => Ok(rep),
        }
    }

    pub(super) fn confirm(&mut self, attempt: &Attempt) {
        self.track(attempt, true);
        self.send("the RTU", attempt.rtu().as_bytes());
    }
}

/// `what` is a message that Linux has an `objection` to.
pub(super) fn objected(what: &str, objection: Objection) -> String {
    format!("{what} that it would {}: {objection}", objection.fate())
}

pub(super) fn describe(mad: &Mad) -> String {
    match mad.message() {
        Message::Rej(rej) => format!("REJ {}, with the subject {}", rej.reason(), rej.subject()),
        _ => format!("{} from comm ID {}", mad.kind(), mad.local_comm_id()),
    }
}
