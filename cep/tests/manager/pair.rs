//! Two managers, and a test that carries their messages by hand.

use std::net::{IpAddr, SocketAddr};
use std::ops::{Deref, DerefMut};
use std::time::Duration;

pub(crate) use rdma_cep::EventKind::{Ended, Established, Reply};
pub(crate) use rdma_cep::mad::Kind::*;
pub(crate) use rdma_cep::mad::{self, Kind, Mad, RejectReason, Route, ServiceId, TimeExponent};
pub(crate) use rdma_cep::*;

pub(crate) const PORT: u16 = 7471;
pub(crate) const NOW: Instant = Instant::ORIGIN;
pub(crate) const ACTIVE_QPN: Qpn = Qpn::masked(0x11);
pub(crate) const PASSIVE_QPN: Qpn = Qpn::masked(0x22);

pub(crate) fn ip(host: u8) -> IpAddr {
    [192, 0, 2, host].into()
}

pub(crate) fn exp(exponent: u8) -> Duration {
    TimeExponent::masked(exponent).duration()
}

pub(crate) fn config(change: impl FnOnce(&mut Config)) -> Config {
    let mut config = Config::default();
    change(&mut config);
    config
}

pub(crate) struct Side {
    manager: Manager,
    pub(crate) route: Route,
    pub(crate) now: Instant,
    /// Its newest connection.
    cid: Option<Cid>,
    /// The listener that took the request of the events last polled, if there was one.
    pub(crate) taken_by: Option<Cid>,
    /// All that it has sent.
    pub(crate) log: Vec<Mad>,
}

impl Deref for Side {
    type Target = Manager;

    fn deref(&self) -> &Manager {
        &self.manager
    }
}

impl DerefMut for Side {
    fn deref_mut(&mut self) -> &mut Manager {
        &mut self.manager
    }
}

impl Side {
    pub(crate) fn new(host: u8, peer: u8, config: Config) -> Self {
        let manager = Manager::new(config, host.into());
        Self {
            manager,
            route: Route::ip(ip(host), ip(peer)),
            now: NOW,
            cid: None,
            taken_by: None,
            log: Vec::new(),
        }
    }

    pub(crate) fn cid(&self) -> Cid {
        self.cid.unwrap()
    }

    /// Makes a call on the newest connection.
    pub(crate) fn call<T>(&mut self, call: impl FnOnce(&mut Manager, Instant, Cid) -> T) -> T {
        call(&mut self.manager, self.now, self.cid.unwrap())
    }

    pub(crate) fn listen_on(&mut self, port: u16) -> Cid {
        self.listen(&ListenParams::new(ServiceId::tcp(port))).unwrap()
    }

    pub(crate) fn target(&self, port: u16) -> Target {
        Target::ip(
            SocketAddr::new(self.route.local_gid.ip(), 50000),
            SocketAddr::new(self.route.remote_gid.ip(), port),
        )
    }

    pub(crate) fn open_to(&mut self, target: &Target, params: &ConnectParams<'_>) -> Cid {
        *self.cid.insert(self.manager.connect(self.now, target, params).unwrap())
    }

    pub(crate) fn open(&mut self, qpn: u32) -> Cid {
        self.open_to(&self.target(PORT), &ConnectParams::new(Qpn::masked(qpn)))
    }

    pub(crate) fn look_up(&mut self, port: u16, params: &ResolveParams<'_>) -> Cid {
        let target = Target::ip(
            (self.route.local_gid.ip(), 50000).into(),
            (self.route.remote_gid.ip(), port).into(),
        );
        *self.cid.insert(self.manager.resolve(self.now, &target, params).unwrap())
    }

    pub(crate) fn accepts(&mut self) {
        self.call(|m, now, cid| m.accept(now, cid, &AcceptParams::new(PASSIVE_QPN))).unwrap();
    }

    pub(crate) fn confirms(&mut self) {
        self.call(|m, now, cid| m.confirm(now, cid, &[])).unwrap();
    }

    pub(crate) fn rejects(&mut self) {
        self.call(|m, now, cid| m.reject(now, cid, &RejectParams::new())).unwrap();
    }

    pub(crate) fn disconnects(&mut self) {
        self.call(|m, now, cid| m.disconnect(now, cid, &[])).unwrap();
    }

    pub(crate) fn destroys(&mut self) {
        self.call(Manager::destroy).unwrap();
    }

    pub(crate) fn sent(&mut self) -> Vec<Mad> {
        let sent: Vec<_> = std::iter::from_fn(|| self.poll_transmit())
            .map(|datagram| *Mad::parse(datagram.mad()).unwrap())
            .collect();
        self.log.extend(&sent);
        sent
    }

    /// The one message that is queued, which must be a `kind`.
    #[track_caller]
    pub(crate) fn sends(&mut self, kind: Kind) -> Mad {
        let sent = self.sent();
        assert_eq!(kinds(&sent), [kind]);
        sent[0]
    }

    #[track_caller]
    pub(crate) fn is_silent(&mut self) {
        assert_eq!((kinds(&self.sent()), self.events()), (vec![], vec![]));
    }

    pub(crate) fn hears(&mut self, mad: &Mad) -> &mut Self {
        self.manager.handle_mad(self.now, &self.route, mad.as_bytes());
        self
    }

    pub(crate) fn events(&mut self) -> Vec<EventKind> {
        let events: Vec<_> = std::iter::from_fn(|| self.poll_event()).collect();
        let request = events
            .iter()
            .rfind(|event| matches!(event.kind, EventKind::Request | EventKind::Lookup));
        self.cid = request.map(|event| event.cid).or(self.cid);
        self.taken_by = request.and_then(|event| event.listener);
        events.iter().map(|event| event.kind).collect()
    }

    pub(crate) fn is_in(&self) -> State {
        self.state(self.cid()).unwrap()
    }

    /// Moves its clock to the next timer, serves that, and says how long it was.
    #[track_caller]
    pub(crate) fn waits(&mut self) -> Duration {
        let before = self.now;
        self.now = self.poll_timeout().expect("no timer runs").max(before);
        self.manager.handle_timeout(self.now);
        self.now.duration_since(before)
    }

    pub(crate) fn waits_out(&mut self) {
        while self.poll_timeout().is_some() {
            self.waits();
        }
    }

    pub(crate) fn count(&self, counter: Counter) -> u64 {
        self.counters()[counter]
    }
}

pub(crate) fn kinds(mads: &[Mad]) -> Vec<Kind> {
    mads.iter().map(Mad::kind).collect()
}

pub(crate) fn reason(rej: &Mad) -> (u16, mad::RejSubject) {
    rej.get::<mad::Rej>().map(|rej| (rej.reason().get(), rej.subject())).unwrap()
}

/// Carries the one message that `from` has queued, and gives the recipient's events.
#[track_caller]
pub(crate) fn pass(from: &mut Side, kind: Kind, to: &mut Side) -> Vec<EventKind> {
    to.hears(&from.sends(kind)).events()
}

/// Carries all that `from` has queued.
pub(crate) fn pass_all(from: &mut Side, to: &mut Side) -> Vec<Kind> {
    let sent = from.sent();
    sent.iter().for_each(|mad| _ = to.hears(mad));
    kinds(&sent)
}

/// The active side, and a passive one that listens on [`PORT`].
pub(crate) fn pair_with(config: Config) -> (Side, Side) {
    let (active, mut passive) = (Side::new(1, 2, config.clone()), Side::new(2, 1, config));
    passive.listen_on(PORT);
    (active, passive)
}

pub(crate) fn pair() -> (Side, Side) {
    pair_with(Config::default())
}

pub(crate) fn requested() -> (Side, Side) {
    let (mut a, mut p) = pair();
    a.open(ACTIVE_QPN.get());
    pass(&mut a, Req, &mut p);
    (a, p)
}

pub(crate) fn replied() -> (Side, Side) {
    let (mut a, mut p) = requested();
    p.accepts();
    assert_eq!(pass(&mut p, Rep, &mut a), [Reply]);
    (a, p)
}

/// From a REQ that `a` has queued to the RTU.
pub(crate) fn handshake(a: &mut Side, p: &mut Side, accept: &AcceptParams<'_>) {
    pass(a, Req, p);
    p.call(|m, now, cid| m.accept(now, cid, accept)).unwrap();
    assert_eq!(pass(p, Rep, a), [Reply]);
    a.confirms();
    assert_eq!((pass(a, Rtu, p), a.events()), (vec![Established], vec![Established]));
}

pub(crate) fn established() -> (Side, Side) {
    let (mut a, mut p) = pair();
    a.open(ACTIVE_QPN.get());
    handshake(&mut a, &mut p, &AcceptParams::new(PASSIVE_QPN));
    (a, p)
}

/// A path between two hosts, for a LAP.
pub(crate) fn other_path() -> mad::Path {
    *mad::Path::default()
        .set_local_gid(ip(11).into())
        .set_remote_gid(ip(12).into())
        .set_hop_limit(64)
}
