//! Native InfiniBand, with a subnet administrator that the test plays.

use std::time::Duration;

use rdma_cep::mad::sa::{PathRecord, SaMad, SaStatus, Subnet};
use rdma_cep::mad::{Datagram, Gid, Lid, Mtu, PKey, PacketRate, ServiceLevel};

use crate::pair::*;

const LAB: PKey = PKey::new(0x8123);
const SERVICE: ServiceId = ServiceId::tcp(PORT);

fn gid(node: u16) -> Gid {
    Gid::new(std::net::Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, node).octets())
}

fn subnet(lid: u16, sm: u16) -> Subnet {
    Subnet::active(Lid::new(lid), Lid::new(sm), ServiceLevel::masked(2))
}

fn path_to(lid: u16) -> PathRecord {
    *PathRecord::between(gid(0xa1), gid(0xb1), LAB)
        .set_local_lid(Lid::new(10))
        .set_remote_lid(Lid::new(lid))
        .set_service_level(ServiceLevel::masked(3))
        .set_mtu(Mtu::BYTES_2048)
        .set_packet_rate(PacketRate::masked(7))
        .set_packet_life(TimeExponent::masked(18))
}

struct Node {
    manager: Manager,
    now: Instant,
}

impl Node {
    fn new() -> Self {
        let mut manager = Manager::new(Config::default(), 1);
        manager.set_subnet(subnet(10, 1));
        Self { manager, now: NOW }
    }

    fn connects(&mut self, node: u16) -> Cid {
        let target = Target::gid(gid(0xa1), gid(node), LAB, SERVICE);
        self.manager.connect(self.now, &target, &ConnectParams::new(ACTIVE_QPN)).unwrap()
    }

    fn sent(&mut self) -> Vec<Datagram> {
        self.manager.poll_transmit_all().to_vec()
    }

    /// Moves on to the next timer, and gives what that sends.
    fn waits(&mut self) -> Vec<Datagram> {
        self.now = self.now.max(self.manager.poll_timeout().unwrap());
        self.manager.handle_timeout(self.now);
        self.sent()
    }

    fn is_told(
        &mut self,
        query: &Datagram,
        answer: Result<&PathRecord, SaStatus>,
    ) -> Vec<Datagram> {
        let answer = SaMad::parse(query.mad()).unwrap().answer(answer);
        self.manager.handle_mad(self.now, query.route(), answer.as_bytes());
        self.sent()
    }

    /// Connects to b, which is at `lid`, and gives the REQ.
    fn reaches(&mut self, lid: u16) -> Datagram {
        self.connects(0xb1);
        let query = only(self.waits());
        only(self.is_told(&query, Ok(&path_to(lid))))
    }

    fn outcome(&mut self) -> Option<EventKind> {
        self.manager.poll_event().map(|event| event.kind)
    }
}

#[track_caller]
fn only(sent: Vec<Datagram>) -> Datagram {
    assert_eq!(sent.len(), 1);
    sent[0]
}

fn req(datagram: &Datagram) -> mad::Req {
    *Mad::parse(datagram.mad()).unwrap().get().unwrap()
}

#[test]
fn the_query_is_rdma_cms_and_the_req_takes_all_of_its_answer() {
    let mut a = Node::new();
    let cid = a.connects(0xb1);
    assert_eq!(a.sent(), []);
    let query = only(a.waits());
    let (route, bytes) = (query.route(), query.mad());
    assert_eq!(
        (route.remote_lid.get(), route.service_level.get(), route.pkey),
        (1, 2, PKey::DEFAULT)
    );
    assert_eq!(
        (&bytes[..4], &bytes[16..18], &bytes[54..56]),
        (&[1, 3, 2, 1][..], &[0, 0x35][..], &[0x3c, 0x0f][..])
    );
    assert_eq!(
        (&bytes[56..64], &bytes[105..108]),
        (&SERVICE.get().to_be_bytes()[..], &[0x81, 0x81, 0x23][..])
    );

    let sent = only(a.is_told(&query, Ok(&path_to(20))));
    let (route, req) = (sent.route(), req(&sent));
    assert_eq!((route.remote_lid.get(), route.service_level.get(), route.pkey), (20, 3, LAB));
    let mut path = path_to(20).path();
    path.set_subnet_local(true).set_ack_timeout(TimeExponent::masked(19));
    assert_eq!((req.primary_path(), req.mtu(), req.pkey()), (path, Mtu::BYTES_2048, LAB));
    assert_eq!(Mad::parse(sent.mad()).unwrap().pdata(), [0; 92], "there is no IP CM header");
    assert_eq!(a.manager.poll_timeout(), Some(a.now + exp(20) + exp(19)));
    assert_eq!(a.manager.qp_attrs(cid, QpStage::Init).unwrap().pkey, Some(LAB));
}

#[test]
fn one_query_serves_all_who_wait_and_all_who_come_later() {
    let mut a = Node::new();
    (0..100).for_each(|_| _ = a.connects(0xb1));
    let query = only(a.waits());
    assert_eq!(a.is_told(&query, Ok(&path_to(20))).len(), 100);
    a.connects(0xb1);
    assert_eq!(req(&only(a.waits())).primary_path().remote_lid().get(), 20);
    assert_eq!(a.manager.counters()[Counter::PathQueries], 1);
}

#[test]
fn ten_thousand_peers_are_asked_for_eight_at_a_time() {
    let mut a = Node::new();
    (0..10_000).for_each(|node| _ = a.connects(node));
    let mut queries = a.waits();
    assert_eq!(queries.len(), 8);
    let mut answered = 0;
    while let Some(query) = queries.pop() {
        queries.extend(a.is_told(&query, Err(SaStatus::NO_RECORDS)));
        assert_eq!(a.outcome(), Some(Ended(Outcome::NoPath(PathError::NoPath))));
        assert!(queries.len() <= 8);
        answered += 1;
    }
    assert_eq!(answered, 10_000);
}

#[test]
fn a_busy_answer_is_retried_soon_and_is_named_at_the_deadline() {
    let mut a = Node::new();
    a.connects(0xb1);
    let mut query = only(a.waits());
    for status in [SaStatus::BUSY, SaStatus::NO_RESOURCES] {
        let before = (a.now, *query.mad());
        assert_eq!(a.is_told(&query, Err(status)), []);
        query = only(a.waits());
        assert_eq!(a.now.duration_since(before.0), Duration::from_millis(250));
        assert_ne!(query.mad()[12..16], before.1[12..16], "umad refuses a TID that is in flight");
    }
    req(&only(a.is_told(&query, Ok(&path_to(20)))));

    let mut a = Node::new();
    a.connects(0xb1);
    while let [query] = a.waits()[..] {
        a.is_told(&query, Err(SaStatus::BUSY));
    }
    assert_eq!(a.outcome(), Some(Ended(Outcome::NoPath(PathError::Busy))));
}

#[test]
fn silence_a_refusal_and_a_port_that_is_down_are_told_apart() {
    let mut a = Node::new();
    a.connects(0xb1);
    let queries = std::iter::from_fn(|| a.waits().pop()).count();
    assert_eq!((queries, a.now), (10, NOW + Duration::from_secs(10)));
    assert_eq!(a.outcome(), Some(Ended(Outcome::NoPath(PathError::NoAnswer))));

    a.connects(0xb1);
    let query = only(a.waits());
    assert_eq!(a.is_told(&query, Err(SaStatus::DENIED)), [], "no peer has to be told");
    assert_eq!(a.outcome(), Some(Ended(Outcome::NoPath(PathError::Refused(SaStatus::DENIED)))));

    a.manager.set_subnet(Subnet::default());
    a.connects(0xb1);
    assert_eq!(a.waits(), []);
    assert_eq!(a.outcome(), Some(Ended(Outcome::NoPath(PathError::PortDown))));
}

#[test]
fn an_answer_from_elsewhere_or_for_another_peer_is_not_believed() {
    let mut a = Node::new();
    a.connects(0xb1);
    let query = only(a.waits());
    let elsewhere = Datagram::new(subnet(10, 30).route_to_sa(gid(0xa1)), query.mad());
    assert_eq!(a.is_told(&elsewhere, Ok(&path_to(30))), []);
    assert_eq!(a.is_told(&query, Ok(path_to(30).set_remote_gid(gid(0xc1)))), []);
    assert_eq!(a.is_told(&query, Ok(&path_to(0xffff))), []);
    assert_eq!(a.manager.counters()[Counter::Unexpected], 3);
}

#[test]
fn a_peer_whose_lid_has_changed_is_reached_by_the_same_connect() {
    let mut a = Node::new();
    let first = req(&a.reaches(20));
    assert_eq!(only(a.waits()).route().remote_lid.get(), 20);
    let query = only(a.waits());
    let moved = only(a.is_told(&query, Ok(&path_to(21))));
    assert_eq!(
        (moved.route().remote_lid.get(), req(&moved).primary_path().remote_lid().get()),
        (21, 21)
    );
    assert_eq!(req(&moved).local_comm_id(), first.local_comm_id());

    let (mut b, back) = (Manager::new(Config::default(), 2), path_to(21).path().reversed());
    b.listen(&ListenParams::new(SERVICE).address(gid(0xb1).ip())).unwrap();
    b.handle_mad(NOW, &Route::infiniband(&back, LAB), moved.mad());
    let request = b.poll_event().unwrap().cid;
    b.accept(NOW, request, &AcceptParams::new(PASSIVE_QPN)).unwrap();
    a.manager.handle_mad(a.now, moved.route(), b.poll_transmit().unwrap().mad());
    assert_eq!(a.outcome(), Some(Reply));
}

#[test]
fn a_new_lid_or_a_new_subnet_manager_drops_the_paths() {
    for changed in [subnet(11, 1), subnet(10, 2)] {
        let mut a = Node::new();
        a.reaches(20);
        a.manager.set_subnet(changed);
        a.connects(0xb1);
        assert_eq!(only(a.waits()).route().remote_lid, changed.sm_lid);
    }
}

#[test]
fn a_connect_that_is_destroyed_before_it_has_a_path_leaves_nothing_behind() {
    let mut a = Node::new();
    let cid = a.connects(0xb1);
    let query = only(a.waits());
    a.manager.destroy(a.now, cid).unwrap();
    assert_eq!(a.is_told(&query, Ok(&path_to(20))), []);
    assert!(a.manager.is_idle() && a.manager.poll_timeout().is_none());
}

/// Gives b a REQ that came from LID 99 on SL 1 in the default partition, and gives b's answer.
fn passive_side(
    change: fn(&mut mad::Path),
    refusal: Option<RejectReason>,
) -> (Datagram, Option<QpAttrs>) {
    let mut mad = *Mad::parse(Node::new().reaches(20).mad()).unwrap();
    let req = mad.get_mut::<mad::Req>().unwrap();
    let mut path = req.primary_path();
    change(&mut path);
    req.set_primary_path(path);
    let mut route = Route::infiniband(&path_to(20).path().reversed(), PKey::DEFAULT);
    (route.remote_lid, route.service_level, route.refusal) =
        (Lid::new(99), ServiceLevel::masked(1), refusal);

    let mut b = Manager::new(Config::default(), 2);
    b.listen(&ListenParams::new(SERVICE).address([0; 4].into())).unwrap();
    b.handle_mad(NOW, &route, mad.as_bytes());
    let attrs = b.poll_event().map(|request| {
        b.accept(NOW, request.cid, &AcceptParams::new(PASSIVE_QPN)).unwrap();
        b.qp_attrs(request.cid, QpStage::ReadyToReceive).unwrap()
    });
    (b.poll_transmit().unwrap(), attrs)
}

#[test]
fn mads_go_to_the_packets_lid_and_data_to_the_reqs() {
    // How the REQ's path is changed; then the data's LID, and the SL of both the data and the REP.
    let rows: [(fn(&mut mad::Path), _, _); 4] = [
        (|_| {}, 10, 3),
        (|path| _ = path.set_local_lid(Lid::NONE), 99, 3),
        (|path| _ = path.set_local_lid(Lid::PERMISSIVE), 99, 3),
        (|path| _ = path.set_local_lid(Lid::PERMISSIVE).set_subnet_local(false), 99, 1),
    ];
    for (change, lid, level) in rows {
        let (rep, attrs) = passive_side(change, None);
        let (route, data) = (rep.route(), attrs.unwrap().path.unwrap());
        assert_eq!(
            (route.remote_lid.get(), route.service_level.get(), route.pkey),
            (99, level, LAB)
        );
        assert_eq!(
            (data.remote_lid().get(), data.service_level().get(), data.hop_limit()),
            (lid, level, 0)
        );
    }
}

#[test]
fn a_req_that_the_port_cannot_serve_is_refused_along_the_packets_own_way() {
    let (rej, attrs) = passive_side(|_| {}, Some(RejectReason::INVALID_GID));
    let (route, mad) = (rej.route(), Mad::parse(rej.mad()).unwrap());
    assert_eq!((reason(mad).0, attrs), (12, None));
    assert_eq!(mad.get::<mad::Rej>().unwrap().ari(), gid(0xb1).octets());
    assert_eq!(
        (route.remote_lid.get(), route.service_level.get(), route.pkey),
        (99, 1, PKey::DEFAULT)
    );
}

#[test]
fn an_alternate_path_has_a_subnet_local_bit_of_its_own() {
    for (hop_limit, is_local, lid) in [(0, true, 10), (255, false, 0xffff)] {
        let mut a = Node::new();
        let params = ConnectParams::new(ACTIVE_QPN)
            .alternate_path(*path_to(21).path().set_hop_limit(hop_limit));
        a.manager.connect(NOW, &Target::path(&path_to(20), SERVICE), &params).unwrap();
        let req = req(&only(a.sent()));
        let alternate = req.alternate_path().unwrap();
        assert!(req.primary_path().subnet_local());
        assert_eq!((alternate.subnet_local(), alternate.local_lid().get()), (is_local, lid));
    }
}
