//! rping with no RDMA device and no root: a reliable QP in software, on the CM's own UDP socket.
//!
//! `cargo run -p rdma-cep --example soft_rping -- -c -a 192.0.2.2 -C 10 -v -V`
//!
//! For each ping the client offers a buffer, which the server reads, and then a second, into which
//! the server writes the same bytes back. An offer is a SEND that holds a RETH.

#[path = "../rping/ping.rs"]
mod ping;
mod qp;

use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use clap::Parser;
use rdma_cep::mad::roce::Reth;
use rdma_cep::transport::Udp;
use rdma_cep::{AcceptParams, Config, ConnectParams, Connection, DisconnectReason, Endpoint};
use zerocopy::FromBytes;

use crate::ping::{Args, show};
use crate::qp::Qp;

type Fallible<T = ()> = Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    run(&Args::parse()).map_or_else(
        |error| {
            eprintln!("soft_rping: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(args: &Args) -> Fallible {
    let mut udp = Udp::bind(if args.server { args.address } else { client_address(args)? })?;
    // The two halves of sharing the port, before the endpoint takes the transport.
    let qp = Arc::new(Qp::new(udp.data_sender())?);
    let receiving = Arc::clone(&qp);
    udp.on_data(move |route, packet| receiving.on_packet(route, packet));

    let mut config = Config::default();
    config.keepalive = Some(Duration::from_secs(1));
    let endpoint = Endpoint::with_config(udp, config)?;
    let result = if args.server { serve(args, &endpoint, &qp) } else { ping(args, &endpoint, &qp) };
    // Linux answers a DREQ only when its application lets go, so none coming is no failure.
    let _ = endpoint.shutdown(Duration::from_secs(5)).wait();
    result
}

/// Both sides need the same UDP port, so on one host they need different addresses.
fn client_address(args: &Args) -> io::Result<IpAddr> {
    match args.address {
        IpAddr::V4(server) if server.is_loopback() => {
            Ok([127, 0, 0, server.octets()[3] ^ 3].into())
        }
        _ => args.local_address(),
    }
}

/// Stops the QP when the connection ends, which fails whatever waits on it.
fn stop_with(
    qp: &Arc<Qp>,
    connection: impl FnOnce() -> Result<Connection, rdma_cep::Error> + Send + 'static,
) -> thread::JoinHandle<Result<Option<DisconnectReason>, rdma_cep::Error>> {
    let qp = Arc::clone(qp);
    thread::spawn(move || {
        let reason = connection().and_then(|connection| {
            connection.disconnected().wait().map(|_| connection.disconnect_reason())
        });
        qp.stop();
        reason
    })
}

fn ping(args: &Args, endpoint: &Endpoint, qp: &Arc<Qp>) -> Fallible {
    let params = ConnectParams::new(qp.qpn()).initiator_depth(1).responder_resources(1);
    let reply = endpoint.start_connect(SocketAddr::new(args.address, args.port), &params).wait()?;
    // The server may send as soon as it has our RTU, so the QP comes first.
    qp.bring_up(|stage| reply.qp_attrs(stage))?;
    let connection = reply.confirm()?;
    stop_with(qp, || Ok(connection));

    let size = usize::from(args.size);
    let (source, sink) = (0..size, size..2 * size);
    for (number, text) in args.pings() {
        qp.with_memory(|memory| memory[source.clone()].copy_from_slice(&text));
        for area in [&source, &sink] {
            qp.send(qp.offer(area).as_bytes())?;
            qp.receive()?;
        }
        args.check_echo(number, &text, &qp.with_memory(|memory| memory[sink.clone()].to_vec()))?;
    }
    Ok(())
}

fn serve(args: &Args, endpoint: &Endpoint, qp: &Arc<Qp>) -> Fallible {
    let listener = endpoint.listen(SocketAddr::new(args.address, args.port))?;
    eprintln!("listening on {}", listener.local_addr());
    let request = listener.request().wait()?;
    drop(listener);
    // The client may send as soon as it has our REP, so the QP comes first.
    qp.bring_up(|stage| request.qp_attrs(stage))?;
    let cid = request.cid();
    let accepting = request.accept(&AcceptParams::new(qp.qpn()));
    let watcher = stop_with(qp, || accepting.wait());

    let next_offer = || {
        let invalid = |_| io::Error::other("the client's message is not the offer of a buffer");
        Reth::read_from_bytes(&qp.receive()?).map_err(invalid)
    };
    let echo = || {
        let source = next_offer()?;
        // Data proves that the RTU was sent, even if that was lost. It fails once the client is gone.
        let _ = endpoint.notify_established(cid);
        let text = qp.read(&source)?;
        if args.verbose {
            show("server ping data", &text);
        }
        qp.send(source.as_bytes())?;
        let sink = next_offer()?;
        qp.write(&sink, &text)?;
        qp.send(sink.as_bytes())
    };
    loop {
        match echo() {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::NotConnected => break,
            Err(error) => return Err(error.into()),
        }
    }
    match watcher.join().expect("the watcher does not panic")? {
        Some(DisconnectReason::ByPeer) => println!("disconnected"),
        Some(reason) => return Err(format!("disconnected {reason}").into()),
        None => return Err("the transport failed".into()),
    }
    Ok(())
}
