//! Two managers joined in memory, with real framing between them.

use std::net::SocketAddr;
use std::time::Duration;

use rdma_cep::mad::roce::{Flow, Frame};
use rdma_cep::mad::{Kind, Route, ServiceId};
use rdma_cep::{
    AcceptParams, Cid, Config, ConnectParams, EventKind, Instant, ListenParams, Manager, Qpn,
    Target,
};

const PDATA: [u8; 224] = [0x5a; 224];

/// Private data that fills a `kind` of message.
pub fn full(kind: Kind) -> &'static [u8] {
    &PDATA[..if kind == Kind::Req { 56 } else { kind.pdata_len() }]
}

fn compare(manager: &Manager, cid: Cid, kind: Kind) {
    assert_eq!(manager.get_pdata_of(cid, kind).unwrap().unwrap().data(), full(kind));
}

/// A client and a server. Every message has full private data, which is read back and compared,
/// and an ICRC, which is made and checked.
#[derive(Debug)]
pub struct Cycles {
    client: Manager,
    server: Manager,
    target: Target,
    /// From the client to the server, and back: the framing, and the route as the recipient sees it.
    ways: [(Flow, Route); 2],
    now: Instant,
    qpn: u32,
}

impl Default for Cycles {
    fn default() -> Self {
        let ends: [SocketAddr; 2] =
            ["192.0.2.1:4791".parse().unwrap(), "192.0.2.2:4791".parse().unwrap()];
        let way = |from: SocketAddr, to: SocketAddr| {
            (Flow::new(from, to).unwrap(), Route::ip(to.ip(), from.ip()))
        };
        let mut server = Manager::new(Config::default(), 2);
        server.listen(&ListenParams::new(ServiceId::tcp(ends[1].port()))).unwrap();
        Self {
            client: Manager::new(Config::default(), 1),
            server,
            target: Target::tcp(ends[0], ends[1]),
            ways: [way(ends[0], ends[1]), way(ends[1], ends[0])],
            now: Instant::ORIGIN,
            qpn: 0,
        }
    }
}

impl Cycles {
    /// Carries one message, and gives the cid of the recipient's event.
    fn carry(&mut self, to_server: bool) -> Cid {
        let (from, to) = if to_server {
            (&mut self.client, &mut self.server)
        } else {
            (&mut self.server, &mut self.client)
        };
        let (flow, route) = &self.ways[usize::from(!to_server)];
        let wire = flow.frame(from.poll_transmit().unwrap().mad(), 0);
        let frame = Frame::parse(std::hint::black_box(wire.as_bytes())).unwrap();
        flow.verify(frame).unwrap();
        to.handle_mad(self.now, route, frame.mad());
        to.poll_event().unwrap().cid
    }

    /// REQ, REP and RTU. Gives the client's cid.
    pub fn open(&mut self) -> Cid {
        // A million cycles a second, so that timewait is as full as it would be at that rate.
        self.now = self.now + Duration::from_micros(1);
        self.qpn += 1;
        let (now, qpn) = (self.now, Qpn::masked(self.qpn));
        self.client.handle_timeout(now);
        self.server.handle_timeout(now);

        self.client
            .connect(now, &self.target, &ConnectParams::new(qpn).pdata(full(Kind::Req)))
            .unwrap();
        let theirs = self.carry(true);
        compare(&self.server, theirs, Kind::Req);
        self.server.accept(now, theirs, &AcceptParams::new(qpn).pdata(full(Kind::Rep))).unwrap();
        let ours = self.carry(false);
        compare(&self.client, ours, Kind::Rep);
        self.client.confirm(now, ours, full(Kind::Rtu)).unwrap();
        assert_eq!(self.client.poll_event().map(|event| event.kind), Some(EventKind::Established));
        self.carry(true);
        compare(&self.server, theirs, Kind::Rtu);
        ours
    }

    /// DREQ and DREP. Both sides then destroy.
    pub fn close(&mut self, ours: Cid) {
        self.client.disconnect(self.now, ours, full(Kind::Dreq)).unwrap();
        let theirs = self.carry(true);
        compare(&self.server, theirs, Kind::Dreq);
        self.server.disconnect(self.now, theirs, full(Kind::Drep)).unwrap();
        self.server.destroy(self.now, theirs).unwrap();
        self.carry(false);
        compare(&self.client, ours, Kind::Drep);
        self.client.destroy(self.now, ours).unwrap();
    }

    /// One whole cycle.
    pub fn cycle(&mut self) {
        let cid = self.open();
        self.close(cid);
    }

    /// Whether either manager has a timer running.
    pub fn has_timers(&self) -> bool {
        self.client.poll_timeout().or(self.server.poll_timeout()).is_some()
    }
}
