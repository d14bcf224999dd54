//! Closing on a network that loses packets, and stopping a QP in time.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use rdma_cep::mad::{Datagram, Kind, Mad, Route};
use rdma_cep::transport::{Deliver, Transport, Udp};
use rdma_cep::*;

use crate::scene::*;

/// Drops each packet, in or out, that the function picks.
struct Lossy<F>(Udp, F);

impl<F> AsFd for Lossy<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<F: FnMut(Kind) -> bool + Send> Transport for Lossy<F> {
    fn send(&mut self, batch: &[Datagram]) -> io::Result<()> {
        let kept = batch.iter().filter(|sent| !self.1(Mad::parse(sent.mad()).unwrap().kind()));
        self.0.send(&kept.copied().collect::<Vec<_>>())
    }

    fn receive(&mut self, deliver: &mut Deliver<'_>) -> io::Result<usize> {
        self.0.receive(&mut |route, mad| {
            if !self.1(Mad::parse(mad).unwrap().kind()) {
                deliver(route, mad);
            }
        })
    }

    fn route(&mut self, peer: IpAddr) -> io::Result<Route> {
        self.0.route(peer)
    }

    fn local_ip(&self) -> IpAddr {
        self.0.local_ip()
    }
}

#[test]
fn a_listener_that_stops_under_loss_tells_all_its_peers() {
    let ([server, client], is_closing) = (udp_pair(), Arc::new(AtomicBool::new(false)));
    let (flag, mut random) = (Arc::clone(&is_closing), fastrand::Rng::with_seed(1));
    // A tenth of the RTUs are lost too, so that the listener finds those connections half open.
    let loses =
        move |kind| (flag.load(Ordering::Relaxed) || kind == Kind::Rtu) && random.u8(..10) == 0;
    let (server, client) =
        (Endpoint::open(Lossy(server, loses)).unwrap(), Endpoint::open(client).unwrap());
    let listener = server.listen((SERVER, 7471).into()).unwrap();
    let connect = |_| {
        let connecting = client.connect(listener.local_addr(), &offer());
        (finish(listener.request()).unwrap().accept(&grant()), finish(connecting).unwrap())
    };
    let pairs: Vec<_> = (0..2000).map(connect).collect();

    is_closing.store(true, Ordering::Relaxed);
    let _ = server.shutdown(Duration::from_secs(6)).wait();
    for (_, connection) in &pairs {
        finish(connection.disconnected()).unwrap();
    }
}

#[test]
fn an_end_action_runs_before_the_drep_and_may_drop_its_connection_or_panic() {
    let [server, client] = udp_pair().map(|udp| Endpoint::open(udp).unwrap());
    let listener = server.listen((SERVER, 7471).into()).unwrap();
    for (round, panics) in [(0, false), (1, true), (2, false)] {
        let connecting = client.connect(listener.local_addr(), &offer());
        let (request, endpoint) = (finish(listener.request()).unwrap(), server.clone());
        let ((give, take), (tell, told)) = (mpsc::channel::<Connection>(), mpsc::channel());
        request.on_end(move || {
            tell.send(sent(&endpoint, Kind::Drep)).unwrap();
            drop(take.recv());
            assert!(!panics, "on purpose");
        });
        give.send(finish(request.accept(&grant())).unwrap()).unwrap();
        finish(finish(connecting).unwrap().disconnect()).unwrap();
        assert_eq!(told.recv(), Ok(round));
    }
}

#[test]
fn parameters_that_do_not_fit_leave_the_request_unanswered() {
    let [server, client] = udp_pair().map(|udp| Endpoint::open(udp).unwrap());
    let listener = server.listen((SERVER, 7471).into()).unwrap();
    let connecting = client.connect(listener.local_addr(), &offer());
    let request = finish(listener.request()).unwrap();
    request.reject(&RejectParams::new().pdata(&[1; 149])).unwrap_err();
    let request = request.try_accept(&grant().pdata(&[1; 197])).unwrap_err().handle;
    let _accepting = request.accept(&grant().pdata(b"yes"));
    assert!(finish(connecting).unwrap().pdata().data().starts_with(b"yes"));
}
