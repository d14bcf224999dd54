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

/// A client and a server. Every message has full private data, which is read back and compared,
/// and an ICRC, which is made and checked.
#[derive(Debug)]
pub struct Cycles {
    client: Manager,
    server: Manager,
    target: Target,
    /// From the client to the server, and back: the framing, and the route as the recipient sees it.
    ways: [(Flow, Route); 2],
    wire: Vec<Frame>,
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
        let mut config = Config::default();
        config.window = Self::MAX_BATCH;
        Self {
            client: Manager::new(config, 1),
            server,
            target: Target::ip(ends[0], ends[1]),
            ways: [way(ends[0], ends[1]), way(ends[1], ends[0])],
            wire: vec![Frame::default(); Self::MAX_BATCH],
            now: Instant::ORIGIN,
            qpn: 0,
        }
    }
}

impl Cycles {
    /// How many connections go through each step together: one send with segmentation offload.
    pub const BATCH: usize = 64;
    /// The most that can.
    const MAX_BATCH: usize = 1024;

    /// Carries `count` messages of `kind` to their recipient, which reads each back and then calls `answer`.
    fn carry(&mut self, count: usize, kind: Kind, mut answer: impl FnMut(&mut Manager, Cid)) {
        let to_server = !matches!(kind, Kind::Rep | Kind::Drep);
        let (from, to) = if to_server {
            (&mut self.client, &mut self.server)
        } else {
            (&mut self.server, &mut self.client)
        };
        let (flow, route) = &self.ways[usize::from(!to_server)];
        let batch = from.poll_transmit_all();
        assert_eq!(batch.len(), count);
        for ((frame, datagram), id) in self.wire.iter_mut().zip(batch).zip(0..) {
            flow.write_frame(frame, datagram.mad(), id);
        }
        for sent in std::hint::black_box(&self.wire[..count]) {
            let frame = Frame::parse(sent.as_bytes()).unwrap();
            flow.verify(frame).unwrap();
            to.handle_mad(self.now, route, frame.mad());
        }
        for _ in 0..count {
            let cid = to.poll_event().unwrap().cid;
            assert!(
                matches!(&to.get_pdata_of(cid, kind), Ok(Some(pdata)) if pdata.data() == full(kind))
            );
            answer(to, cid);
        }
    }

    /// REQ, REP and RTU for a batch of connections. Gives the client's cids.
    pub fn open(&mut self) -> [Cid; Self::BATCH] {
        self.open_batch()
    }

    fn open_batch<const N: usize>(&mut self) -> [Cid; N] {
        // A million cycles a second, so that timewait is as full as it would be at that rate.
        self.now = self.now + Duration::from_micros(N as u64);
        let now = self.now;
        self.client.handle_timeout(now);
        self.server.handle_timeout(now);

        let cids = std::array::from_fn(|_| {
            self.qpn += 1;
            let params = ConnectParams::new(Qpn::masked(self.qpn)).pdata(full(Kind::Req));
            self.client.connect(now, &self.target, &params).unwrap()
        });
        self.carry(N, Kind::Req, |server, cid| {
            let params = AcceptParams::new(Qpn::masked(cid.number() as u32)).pdata(full(Kind::Rep));
            server.accept(now, cid, &params).unwrap();
        });
        self.carry(N, Kind::Rep, |client, cid| client.confirm(now, cid, full(Kind::Rtu)).unwrap());
        for _ in cids {
            assert!(
                self.client.poll_event().is_some_and(|event| event.kind == EventKind::Established)
            );
        }
        self.carry(N, Kind::Rtu, |_, _| {});
        cids
    }

    /// DREQ and DREP. Both sides then destroy.
    pub fn close<const N: usize>(&mut self, cids: [Cid; N]) {
        let now = self.now;
        cids.into_iter()
            .for_each(|cid| self.client.disconnect(now, cid, full(Kind::Dreq)).unwrap());
        self.carry(N, Kind::Dreq, |server, cid| {
            server
                .disconnect(now, cid, full(Kind::Drep))
                .and_then(|()| server.destroy(now, cid))
                .unwrap();
        });
        self.carry(N, Kind::Drep, |client, cid| client.destroy(now, cid).unwrap());
    }

    /// At least `count` whole cycles.
    pub fn run(&mut self, count: usize) {
        self.run_batches::<{ Self::BATCH }>(count);
    }

    /// The same, `N` at a time.
    pub fn run_batches<const N: usize>(&mut self, count: usize) {
        for _ in 0..count.div_ceil(N) {
            let cids = self.open_batch::<N>();
            self.close(cids);
        }
    }

    /// Opens at least `count` connections, which stay.
    pub fn hold(&mut self, count: usize) {
        for _ in 0..count.div_ceil(Self::BATCH) {
            self.open();
        }
    }

    /// Whether either manager has a timer running.
    pub fn has_timers(&self) -> bool {
        self.client.poll_timeout().or(self.server.poll_timeout()).is_some()
    }
}
