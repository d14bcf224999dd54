//! Two devices over loopback.

use std::thread;
use std::time::Duration;

use rdma_cep::device::{Link, Listener};
use rdma_cep::mad::{RejectReason, TimeExponent};
use rdma_cep::stack::{Access, Remote};
use rdma_cep::transport::UdpOptions;
use rdma_cep::{
    AcceptParams, ConnectParams, Device, DisconnectReason, Error, Outcome, RejectParams,
};

/// A client's device, and a server's with its listener.
fn devices() -> (Device, Device, Listener) {
    let open = |udp| Device::with_config(udp, Device::default_config()).unwrap();
    loop {
        let server = UdpOptions::new().port(0).bind([127, 0, 0, 1].into()).unwrap();
        // Another test may have this port on the second address.
        if let Ok(client) =
            UdpOptions::new().port(server.local_addr().port()).bind([127, 0, 0, 2].into())
        {
            let server = open(server);
            let listener = server.listen("127.0.0.1:0".parse().unwrap()).unwrap();
            return (open(client), server, listener);
        }
    }
}

fn connect(client: &Device, listener: &Listener) -> [Link; 2] {
    let connecting = client.connect(listener.local_addr(), &ConnectParams::default());
    let far = listener.request().wait().unwrap().accept(&AcceptParams::default());
    [connecting.wait().unwrap(), far.wait().unwrap()]
}

#[test]
fn a_device_serves_its_memory_while_its_program_makes_no_call() {
    let (client, server, listener) = devices();
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
    let region = server.register(vec![0; 1 << 20], access).unwrap();
    let [link, _far] = connect(&client, &listener);
    let data: Vec<u8> = (0..1 << 20).map(|n| (n % 251) as u8).collect();
    let (writing, reading) =
        (link.write(region.remote(), data.clone()), link.read(region.remote(), 1 << 20));
    assert!(reading.wait().unwrap() == data && writing.wait().is_ok());
    region.write(8, &5u64.to_ne_bytes()).unwrap();
    let word = Remote { address: 8, key: region.key() };
    assert_eq!(
        [link.fetch_add(word, 2).wait().unwrap(), link.compare_swap(word, 7, 1).wait().unwrap()],
        [5, 7]
    );
    assert_eq!(region.read(8..16).unwrap(), 1u64.to_ne_bytes());
    assert!(region.read(1..(1 << 20) + 1).is_err());

    drop(region);
    assert!(
        link.read(word, 1).wait().unwrap_err().to_string().contains("refused access to its memory")
    );
    assert!(
        link.send("later").wait().unwrap_err().to_string().contains("refused access to its memory")
    );
}

#[test]
fn many_threads_share_two_devices() {
    let (client, _server, listener) = devices();
    thread::scope(|scope| {
        for [link, far] in (0..6).map(|_| connect(&client, &listener)) {
            scope.spawn(move || {
                while let Ok(message) = far.receive().wait() {
                    drop(far.send(message.data));
                }
                assert_eq!(far.closed().wait().unwrap().why, Some(DisconnectReason::ByPeer));
            });
            scope.spawn(move || {
                for number in 0..300u32 {
                    link.send(number.to_be_bytes()).wait().unwrap();
                    assert_eq!(link.receive().wait().unwrap().data, number.to_be_bytes());
                }
            });
        }
    });
}

#[tokio::test]
async fn waits_are_futures_and_one_that_is_dropped_loses_no_message() {
    let (client, _server, listener) = devices();
    let address = listener.local_addr();
    let serving = tokio::spawn(async move {
        let request = listener.request().await.unwrap();
        let pdata = request.pdata().data()[..2].to_vec();
        request.accept(&AcceptParams::default().pdata(&pdata)).await.unwrap()
    });
    let link = client.connect(address, &ConnectParams::default().pdata(b"hi")).await.unwrap();
    let far = serving.await.unwrap();
    assert!(link.pdata().data().starts_with(b"hi\0"));
    assert!(tokio::time::timeout(Duration::from_millis(10), far.receive()).await.is_err());
    link.send("kept").await.unwrap();
    assert_eq!(far.receive().await.unwrap().data, b"kept");
    assert_eq!(link.disconnect().await.unwrap().why, Some(DisconnectReason::ByUs));
}

#[test]
fn a_request_is_delayed_refused_or_dropped() {
    let (client, _server, listener) = devices();
    let address = listener.local_addr();
    let (connecting, request) =
        (client.connect(address, &ConnectParams::default()), listener.request().wait().unwrap());
    request.delay(TimeExponent::masked(22)).unwrap();
    request.reject(&RejectParams::new().reason(RejectReason::NO_RESOURCES).pdata(b"full")).unwrap();
    let Err(Error::Ended(ending)) = connecting.wait() else { panic!("it was refused") };
    assert_eq!(ending.outcome, Outcome::Refused(RejectReason::NO_RESOURCES));
    assert!(ending.pdata.unwrap().data().starts_with(b"full"));
    assert_eq!(client.counters()[rdma_cep::Counter::Rx(rdma_cep::mad::Kind::Mra)], 1);

    let connecting = client.connect(address, &ConnectParams::default());
    drop(listener.request().wait().unwrap());
    assert_eq!(connecting.wait().unwrap_err().outcome(), Some(Outcome::Rejected));
    let waiting = listener.request();
    drop(listener);
    assert!(matches!(waiting.wait(), Err(Error::Closed)));
    let refused = client.connect(address, &ConnectParams::default()).wait().unwrap_err();
    assert!(refused.to_string().contains("nothing listens"), "{refused}");
}

#[test]
fn a_close_disconnects_wakes_every_wait_and_frees_the_port() {
    let udp = UdpOptions::new().port(0).bind([127, 0, 0, 9].into()).unwrap();
    let address = udp.local_addr();
    let device = Device::with_config(udp, Device::default_config()).unwrap();
    let listener = device.listen(address).unwrap();
    let [link, _far] = connect(&device, &listener);
    let (requesting, receiving) = (listener.request(), link.receive());
    let blocked =
        [thread::spawn(|| requesting.wait().is_err()), thread::spawn(|| receiving.wait().is_err())];
    thread::sleep(Duration::from_millis(150));
    device.close(Duration::from_secs(5));
    assert!(blocked.into_iter().all(|thread| thread.join().unwrap()));
    assert!(matches!(link.send("late").wait(), Err(Error::Closed)));
    std::net::UdpSocket::bind(address).unwrap();
}
