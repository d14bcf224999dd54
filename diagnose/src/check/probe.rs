//! A hand-driven peer: it sends exactly what a case says, and waits for what comes.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant, SystemTime};

use rdma_cep::mad::roce::{self, Flow, Frame};
use rdma_cep::mad::{
    CmRetries, CommId, Datagram, Drep, Guid, Kind, MAD_LEN, Mad, Message, Qpn, Rep, Route,
    TimeExponent,
};
use rdma_cep::transport::{Recorder, Transport, Udp};
use rdma_cep::{Config, ConnectParams, Manager, Target};

use super::attempt::Attempt;
use crate::output::text;

/// How many timeouts a client has to begin, since a person may have to start it.
const CLIENT_TIMEOUTS: u32 = 12;
const MAX_INBOX: usize = 1024;

/// A QPN for a connection that has no QP. A fixed one would be taken for stale after a crash.
pub fn random_qpn() -> Qpn {
    Qpn::masked(fastrand::u32(0x100..0x80_0000))
}

/// How a case went wrong.
#[derive(Debug)]
pub struct Failure {
    /// What the case had sent.
    pub sent: String,
    /// What Linux would have done.
    pub expected: String,
    /// What came instead.
    pub got: String,
}

/// What to check.
pub struct Settings {
    /// The listener's address, which is ours if `is_listening`.
    pub address: SocketAddr,
    /// Whether to listen, and so test a client.
    pub is_listening: bool,
    /// How long each answer may take.
    pub timeout: Duration,
    /// The private data of our REQs or REPs.
    pub pdata: Vec<u8>,
    /// Where to write a pcap file.
    pub recording: Option<Box<dyn Write>>,
}

/// Why a case stopped.
pub(super) enum Halt {
    Failed(Failure),
    /// The peer did something that is right, but leaves nothing to test.
    Skipped,
    Io(io::Error),
}

impl From<io::Error> for Halt {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// Our side of a check.
pub struct Probe {
    udp: Udp,
    pub(super) route: Route,
    /// The peer's address, or with `--listen` ours.
    listener: SocketAddr,
    /// How long an answer may take. It may need the peer's application.
    pub(super) timeout: Duration,
    pub(super) pdata: Vec<u8>,
    pub(super) guid: Guid,
    /// What ends a client's connection after the case.
    pub(super) goodbye: Option<Mad>,
    /// The requests that the cases have taken.
    taken: VecDeque<Mad>,
    is_listening: bool,
    has_client: bool,
    recorder: Option<Recorder<Box<dyn Write>>>,
    inbox: VecDeque<Mad>,
    /// What the running case has begun, and whether it sent the RTU.
    open: Vec<(Attempt, bool)>,
    /// What the running case has sent, in words.
    sent: Vec<String>,
}

impl Probe {
    /// Prepares to run cases over `udp`. It sends nothing.
    pub fn new(mut udp: Udp, settings: Settings) -> io::Result<Self> {
        let Settings { address, is_listening, timeout, pdata, recording } = settings;
        // A client's route is known from its REQ.
        let route = if is_listening {
            Route::ip(address.ip(), address.ip())
        } else {
            udp.route(address.ip())?
        };
        Ok(Self {
            udp,
            route,
            listener: address,
            timeout,
            pdata,
            guid: Guid::new(2 << 56 | fastrand::u64(..1 << 56)),
            goodbye: None,
            taken: VecDeque::new(),
            is_listening,
            has_client: false,
            recorder: recording.map(Recorder::new).transpose()?,
            inbox: VecDeque::new(),
            open: Vec::new(),
            sent: Vec::new(),
        })
    }

    /// Runs a case, then closes whatever it left open. `None` means that it was skipped.
    pub(super) fn run(
        &mut self,
        case: fn(&mut Self) -> Result<(), Halt>,
    ) -> io::Result<Option<Result<(), Failure>>> {
        let result = case(self);
        if let Some(goodbye) = self.goodbye.take() {
            self.send("", goodbye.as_bytes())?;
        }
        while let Some((attempt, confirmed)) = self.open.pop() {
            if confirmed {
                self.send("a DREQ", attempt.dreq().as_bytes())?;
                self.next(&attempt, self.timeout / 5)?;
            } else {
                self.send("a REJ", attempt.withdrawal().as_bytes())?;
            }
        }
        self.sent.clear();
        // A client's next request may have come already.
        self.inbox.retain(|mad| self.is_listening && mad.kind() == Kind::Req);
        self.recorder.as_mut().map(Recorder::flush).transpose()?;
        match result {
            Ok(()) => Ok(Some(Ok(()))),
            Err(Halt::Failed(failure)) => Ok(Some(Err(failure))),
            Err(Halt::Skipped) => Ok(None),
            Err(Halt::Io(error)) => Err(error),
        }
    }

    /// A REQ as Linux sends it, from an adapter of its own. The listener is to repeat its REP
    /// every 4.096 µs × 2^`interval`, `retries` times.
    pub(super) fn attempt(&self, interval: u8, retries: u8) -> Attempt {
        let mut config = Config::default();
        config.ca_guid = Some(Guid::new(2 << 56 | fastrand::u64(..1 << 56)));
        let mut manager = Manager::new(config, fastrand::u128(..));
        let target = Target::ip(
            SocketAddr::new(self.route.local_gid.ip(), fastrand::u16(49152..)),
            self.listener,
        );
        let params = ConnectParams::new(random_qpn())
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

    pub(super) fn send(&mut self, what: &str, mad: &[u8; MAD_LEN]) -> io::Result<()> {
        self.sent.push(what.into());
        self.recorder
            .as_mut()
            .map(|recorder| recorder.sent(SystemTime::now(), &self.route, mad))
            .transpose()?;
        self.udp.send(&[Datagram::new(self.route, mad)])
    }

    /// One flipped bit makes the ICRC wrong whatever the IP identification, so any socket will do.
    pub(super) fn send_with_bad_icrc(&mut self, what: &str, mad: &Mad) -> io::Result<()> {
        self.sent.push(what.into());
        let (mut from, mut to) = (self.udp.local_addr(), self.listener);
        to.set_port(from.port());
        from.set_port(0);
        let socket = UdpSocket::bind(from)?;
        let damaged = |from, to| {
            let flow = Flow::new(from, to).map_err(io::Error::other)?;
            let mut bytes = *flow.frame(mad.as_bytes(), 0).as_bytes();
            bytes[roce::FRAME_LEN - 1] ^= 1;
            Ok::<_, io::Error>((
                bytes,
                flow.wrap(Frame::parse(&bytes).map_err(io::Error::other)?, 0),
            ))
        };
        if let Some(recorder) = &mut self.recorder {
            let (_, packet) = damaged(socket.local_addr()?, SocketAddr::new(to.ip(), roce::PORT))?;
            recorder.packet(SystemTime::now(), packet.as_bytes())?;
        }
        socket.send_to(&damaged(socket.local_addr()?, to)?.0, to).map(drop)
    }

    /// The next message for `attempt` within `limit`. MRAs only ask for more time, and are passed over.
    pub(super) fn next(&mut self, attempt: &Attempt, limit: Duration) -> io::Result<Option<Mad>> {
        self.next_that(|mad| mad.remote_comm_id() == attempt.id() && mad.kind() != Kind::Mra, limit)
    }

    /// A client's next new request.
    pub(super) fn await_request(&mut self) -> Result<Mad, Halt> {
        let (taken, port) = (std::mem::take(&mut self.taken), self.listener.port());
        let is_new = |mad: &Mad| {
            let is_for_us =
                mad.requested_service().and_then(|service| service.port()) == Some(port);
            mad.kind() == Kind::Req
                && is_for_us
                && taken.iter().all(|old| old.message() != mad.message())
        };
        let limit = self.timeout * CLIENT_TIMEOUTS;
        let request = self.next_that(is_new, limit);
        self.taken = taken;
        let Some(request) = request? else {
            return self.fail(
                "a new REQ, from a client that connects again and again",
                format!("nothing in {}", text::time(limit)),
            );
        };
        self.taken.push_front(request);
        // Its repeats so far are not the case's doing.
        self.inbox.retain(|mad| mad.message() != request.message());
        Ok(request)
    }

    pub(super) fn next_that(
        &mut self,
        wanted: impl Fn(&Mad) -> bool,
        limit: Duration,
    ) -> io::Result<Option<Mad>> {
        let deadline = Instant::now() + limit;
        loop {
            if let Some(position) = self.inbox.iter().position(&wanted) {
                return Ok(self.inbox.remove(position));
            }
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return Ok(None);
            };
            self.udp.wait(Some(left))?;
            let mut arrived = Vec::new();
            self.udp.receive(&mut |route, mad| {
                // The first host to send a REQ is the client.
                if self.is_listening
                    && !self.has_client
                    && Mad::parse(mad).is_ok_and(|it| it.kind() == Kind::Req)
                {
                    (self.route, self.has_client) = (*route, true);
                }
                arrived.extend((route.remote_gid == self.route.remote_gid).then_some(*mad))
            })?;
            arrived.iter().try_for_each(|bytes| self.take(bytes))?;
        }
    }

    fn take(&mut self, bytes: &[u8; MAD_LEN]) -> io::Result<()> {
        self.recorder
            .as_mut()
            .map(|recorder| recorder.received(SystemTime::now(), &self.route, bytes))
            .transpose()?;
        let Ok(mad) = Mad::parse(bytes) else { return Ok(()) };
        if self.inbox.len() < MAX_INBOX {
            self.inbox.push_back(*mad);
        }
        if mad.kind() == Kind::Dreq {
            let mut drep = Drep::default();
            drep.set_local_comm_id(mad.remote_comm_id()).set_remote_comm_id(mad.local_comm_id());
            self.send("", Mad::new(mad.tid(), &drep).as_bytes())?;
            self.sent.pop();
        }
        Ok(())
    }

    pub(super) fn fail<T>(&self, expected: &str, got: impl Into<String>) -> Result<T, Halt> {
        Err(Halt::Failed(Failure {
            sent: if self.sent.is_empty() { "nothing".into() } else { self.sent.join(", then ") },
            expected: expected.into(),
            got: got.into(),
        }))
    }

    /// The next message must be one that `fits`.
    pub(super) fn expect(
        &mut self,
        attempt: &Attempt,
        expected: &str,
        fits: impl Fn(&Mad) -> bool,
    ) -> Result<Mad, Halt> {
        let before = self.udp.stats();
        match self.next(attempt, self.timeout)? {
            Some(mad) if fits(&mad) => Ok(mad),
            Some(mad) => self.fail(expected, describe(&mad)),
            None if self.udp.stats().bad_icrc > before.bad_icrc => {
                self.fail(expected, "a packet with a wrong ICRC")
            }
            None if self.udp.stats().malformed > before.malformed => {
                self.fail(expected, "a packet that is not a MAD for QP 1")
            }
            None => match self.inbox.back().filter(|mad| mad.kind() != Kind::Mra) {
                Some(stray) => self.fail(
                    expected,
                    format!(
                        "{} for comm ID {}, not {}",
                        describe(stray),
                        stray.remote_comm_id(),
                        attempt.id()
                    ),
                ),
                None => self.fail(expected, format!("nothing in {}", text::time(self.timeout))),
            },
        }
    }

    pub(super) fn expect_silence(
        &mut self,
        attempt: &Attempt,
        time: Duration,
        expected: &str,
    ) -> Result<(), Halt> {
        self.next(attempt, time)?.map_or(Ok(()), |mad| self.fail(expected, describe(&mad)))
    }

    /// Repeats the REQ until something answers, which is left to be read: the listener may still be
    /// starting, and the first packet to a host is the likeliest to be lost.
    pub(super) fn knock(&mut self, attempt: &Attempt) -> io::Result<()> {
        self.track(attempt, false);
        for _ in 0..3 {
            self.send("a REQ", attempt.req.as_bytes())?;
            if let Some(answer) = self.next(attempt, self.timeout / 5)? {
                self.inbox.push_front(answer);
                break;
            }
        }
        self.sent.clear();
        Ok(())
    }

    /// Sends the REQ as `bytes`, and takes the REP.
    pub(super) fn request_as(
        &mut self,
        attempt: &mut Attempt,
        what: &str,
        bytes: &[u8; MAD_LEN],
    ) -> Result<Mad, Halt> {
        self.track(attempt, false);
        self.send(what, bytes)?;
        let is_rep = |mad: &Mad| mad.kind() == Kind::Rep && mad.local_comm_id() != CommId::UNKNOWN;
        let rep = self.expect(attempt, "a REP with a comm ID other than 0", is_rep)?;
        (attempt.peer_id, attempt.peer_qpn) =
            (rep.local_comm_id(), rep.get().map(Rep::local_qpn).unwrap_or_default());
        Ok(rep)
    }

    pub(super) fn request(&mut self, attempt: &mut Attempt) -> Result<Mad, Halt> {
        self.request_as(attempt, "a REQ", &{ *attempt.req.as_bytes() })
    }

    pub(super) fn confirm(&mut self, attempt: &Attempt) -> io::Result<()> {
        self.track(attempt, true);
        self.send("the RTU", attempt.rtu().as_bytes())
    }
}

pub(super) fn describe(mad: &Mad) -> String {
    match mad.message() {
        Message::Rej(rej) => format!("REJ {}, with the subject {}", rej.reason(), rej.subject()),
        _ => format!("{} from comm ID {}", mad.kind(), mad.local_comm_id()),
    }
}
