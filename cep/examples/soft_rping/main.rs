//! rping with no RDMA device and no root, on a `Device`.
//!
//! `cargo run -p rdma-cep --features stack --example soft_rping -- -c -a 192.0.2.2 -C 10 -v -V`
//!
//! For each ping the client offers a buffer, which the server reads, and then a second, into which
//! the server writes the same bytes back. An offer is a SEND that holds a RETH.

#[path = "../rping/ping.rs"]
mod ping;

use std::error::Error;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use rdma_cep::device::Link;
use rdma_cep::mad::roce::Reth;
use rdma_cep::stack::{Access, Remote, Status};
use rdma_cep::transport::Udp;
use rdma_cep::{AcceptParams, ConnectParams, Device, DisconnectReason};
use zerocopy::FromBytes;

use crate::ping::{Args, show};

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
    let udp = Udp::bind(if args.server { args.address } else { client_address(args)? })?;
    let mut config = Device::default_config();
    config.keepalive = Some(Duration::from_secs(1));
    let (device, address) = (Device::with_config(udp, config)?, (args.address, args.port).into());
    let result =
        if args.server { serve(args, &device, address) } else { ping(args, &device, address) };
    // Linux answers a DREQ only when its application lets go, so none coming is no failure.
    device.close(Duration::from_secs(5));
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

fn ping(args: &Args, device: &Device, server: SocketAddr) -> Fallible {
    let size = usize::from(args.size);
    let source = device.register(vec![0; size], Access::REMOTE_READ)?;
    let sink = device.register(vec![0; size], Access::REMOTE_WRITE)?;
    let params = ConnectParams::default().initiator_depth(1).responder_resources(1);
    let link = device.connect(server, &params).wait()?;
    for (number, text) in args.pings() {
        source.write(0, &text)?;
        for region in [&source, &sink] {
            link.send(Reth::new(0, region.key(), args.size.into()).as_bytes()).wait()?;
            link.receive().wait()?;
        }
        args.check_echo(number, &text, &sink.read(0..size)?)?;
    }
    Ok(())
}

fn serve(args: &Args, device: &Device, address: SocketAddr) -> Fallible {
    let listener = device.listen(address)?;
    eprintln!("listening on {}", listener.local_addr());
    let link = listener.request().wait()?.accept(&AcceptParams::default()).wait()?;
    drop(listener);
    loop {
        let Err(error) = echo(args, &link) else { continue };
        // Work is flushed when the connection ends, and any other failure is one of our own.
        match error.downcast_ref() {
            Some(rdma_cep::Error::Work(work)) if work.status == Status::Flushed => break,
            _ => return Err(error),
        }
    }
    let end = link.disconnect().wait()?;
    match end.why {
        Some(DisconnectReason::ByPeer) => println!("disconnected"),
        Some(reason) => return Err(format!("disconnected {reason}").into()),
        None => return Err(end.outcome.into()),
    }
    Ok(())
}

fn echo(args: &Args, link: &Link) -> Fallible {
    let next_offer = || -> Fallible<(Reth, Remote)> {
        let message = link.receive().wait()?;
        let offer = Reth::read_from_bytes(&message.data)
            .or(Err("the client's message is not the offer of a buffer"))?;
        Ok((offer, Remote { address: offer.address(), key: offer.rkey() }))
    };
    let (offer, source) = next_offer()?;
    // The stock rping's pings are shorter than 64 KiB too.
    let len = u16::try_from(offer.dma_len()).or(Err("the client's buffer is over 65,535 bytes"))?;
    let text = link.read(source, len.into()).wait()?;
    if args.verbose {
        show("server ping data", &text);
    }
    link.send(offer.as_bytes()).wait()?;
    let (offer, sink) = next_offer()?;
    link.write(sink, text).wait()?;
    Ok(link.send(offer.as_bytes()).wait()?)
}
