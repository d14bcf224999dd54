//! A process that pauses, and a tap that blocks.

use std::io::{self, Write};
use std::net::TcpStream;
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};
use std::thread;
use std::time::Duration;

use rdma_cep::mad::{CmRetries, Kind, ServiceId, TimeExponent};
use rdma_cep::transport::{Tap, Udp};
use rdma_cep::*;
use rdma_cep_tests::raise_descriptor_limit;

use crate::scene::*;

/// More than one read takes, and few enough for a socket's buffer without privilege.
const MANY: usize = 200;
/// Longer than the only wait that [`impatient`] allows.
const PAUSE: Duration = Duration::from_millis(700);

fn impatient() -> Config {
    let mut config = Config::default();
    (config.response_timeout, config.max_cm_retries) =
        (TimeExponent::masked(10), CmRetries::masked(0));
    config.window = MANY;
    config
}

/// Accepts [`MANY`] requests. Each REP is a packet of its own.
fn answer_all(udp: Udp) {
    let mut server = Driver::new(udp, Config::default()).unwrap();
    server.manager_mut().listen(&ListenParams::new(ServiceId::tcp(1))).unwrap();
    // It takes no turn after its first REP, or it might give up on that and send a REJ.
    let requests: Vec<_> =
        (0..MANY).map(|_| server.next_event(Some(PATIENCE)).unwrap().unwrap()).collect();
    for request in requests {
        let now = server.now();
        server.manager_mut().accept(now, request.cid, &grant()).unwrap();
        server.flush().unwrap();
    }
}

#[test]
fn after_a_pause_a_driver_reads_the_answers_before_it_gives_up_on_them() {
    let [server, client] = udp_pair();
    let mut client = Driver::new(client, impatient()).unwrap();
    let (now, target) = (client.now(), Target::ip((CLIENT, 1).into(), (SERVER, 1).into()));
    for _ in 0..=MANY {
        client.manager_mut().connect(now, &target, &offer()).unwrap();
    }
    client.flush().unwrap();
    answer_all(server);
    thread::sleep(PAUSE);

    let mut next = || client.next_event(Some(PATIENCE)).unwrap().unwrap().kind;
    assert!((0..MANY).all(|_| next() == EventKind::Reply));
    assert_eq!(next(), EventKind::Ended(Outcome::Unreachable), "one had no answer");
}

#[test]
fn after_a_pause_an_endpoint_reads_the_answers_before_it_gives_up_on_them() {
    let ([server, client], runtime) = (udp_pair(), runtime());
    let client = runtime.block_on(async { Endpoint::on_tokio(client, impatient()) }).unwrap();
    let connecting: Vec<_> =
        (0..MANY).map(|_| client.connect((SERVER, 1).into(), &offer())).collect();
    answer_all(server);
    thread::sleep(PAUSE);
    for wait in connecting {
        runtime.block_on(wait).unwrap();
    }
}

#[test]
fn after_a_pause_the_socket_cm_reads_the_confirmations_before_it_gives_up_on_them() {
    raise_descriptor_limit();
    let mut config = impatient();
    config.response_timeout = TimeExponent::masked(17);
    let runtime = runtime();
    let server =
        runtime.block_on(async { Endpoint::on_tokio(SocketCm::new(SERVER), config) }).unwrap();
    let listener = server.listen((SERVER, 0).into()).unwrap();
    let request = |_| {
        let mut peer = TcpStream::connect((SERVER, listener.local_addr().port() + 1000)).unwrap();
        peer.write_all(&crate::socket::message(1, &[])).unwrap();
        (peer, runtime.block_on(listener.request()).unwrap())
    };
    let requests: Vec<_> = (0..2 * MANY).map(request).collect();
    let accept = |(mut peer, request): (TcpStream, Request)| {
        let accepting = request.accept(&grant());
        peer.write_all(&[0, 9, 0, 5]).unwrap();
        (peer, accepting)
    };
    let (_peers, accepting): (Vec<_>, Vec<_>) = requests.into_iter().map(accept).unzip();
    thread::sleep(PAUSE);
    for wait in accepting {
        runtime.block_on(wait).unwrap();
    }
}

/// A file on a disk that hangs when it is told to. It says when it does, and until that is heard.
struct HangingDisk(Receiver<SyncSender<()>>);

impl Write for HangingDisk {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Ok(test) = self.0.try_recv() {
            let _ = [test.send(()), test.send(())];
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_tap_that_blocks_stops_no_other_thread_and_loses_nothing() {
    let ([server, client], (hang, hangs)) = (udp_pair(), channel());
    let client = Tap::of(client, HangingDisk(hangs)).unwrap();
    let scene = Scene::on([server.into(), client.into()], &Config::default());
    let [[ours, theirs], [other, others_peer]] = [(); 2].map(|()| scene.connect());

    let (disk, test) = sync_channel(0);
    hang.send(disk).unwrap();
    drop(theirs);
    test.recv().unwrap();
    let (done, calls) = channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            assert_eq!(sent(&scene.client, Kind::Req), 2);
            other.qp_attrs(QpStage::ReadyToSend).unwrap();
            let started = (other.disconnect(), scene.client.connect(scene.address, &offer()));
            done.send(started).unwrap();
        });
        let started = calls.recv_timeout(PATIENCE);
        test.recv().unwrap();
        let (disconnecting, _connecting) = started.expect("the calls waited for the tap");
        for ended in [ours.disconnected(), disconnecting, others_peer.disconnected()] {
            assert_eq!(finish(ended).unwrap(), Outcome::Disconnected);
        }
        scene.request();
    });
}

#[test]
fn a_burst_of_calls_on_a_busy_endpoint_does_not_overfill_a_small_queue() {
    let ([server, client], runtime, mut config) = (udp_pair(), runtime(), Config::default());
    (config.window, config.max_queued_datagrams) = (2 * MANY, 64);
    let client = runtime.block_on(async { Endpoint::on_tokio(client, config) }).unwrap();
    let connect = |_| client.start_connect((SERVER, 1).into(), &offer());
    let mut first: Vec<_> = (0..MANY).map(connect).collect();
    answer_all(server);
    runtime.block_on(first.swap_remove(0)).unwrap();
    let burst: Vec<_> = (0..MANY).map(connect).collect();
    assert!(burst.iter().all(|wait| wait.cid().is_some()), "a call was refused");
}
