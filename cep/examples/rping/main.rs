//! rping on this CM: real QPs that move verified data to and from the stock `rping`.
//!
//! `cargo build -p rdma-cep --features verbs --example rping`
//!
//! For each ping the client offers a buffer, which the server reads, and then a second, into which
//! the server writes the same bytes back.

mod ping;
mod queue;

use std::error::Error;
use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;

use clap::Parser;
use rdma_cep::transport::Umad;
use rdma_cep::{AcceptParams, ConnectParams, Endpoint, SocketCm};

use crate::ping::{Args, show};
use crate::queue::{Area, Queue, Stopped};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    args: Args,
    /// Use the socket CM in place of umad, which works while ib_cm is loaded
    #[arg(long)]
    socket: bool,
}

fn main() -> ExitCode {
    let Flags { args, socket } = Flags::parse();
    match if args.server { serve(&args, socket) } else { ping(&args, socket) } {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rping: {error}");
            ExitCode::FAILURE
        }
    }
}

fn open(socket: bool, ip: IpAddr) -> std::io::Result<Endpoint> {
    if socket { Endpoint::open(SocketCm::new(ip)) } else { Endpoint::open(Umad::open(ip)?) }
}

fn ping(args: &Args, socket: bool) -> Result<(), Box<dyn Error>> {
    let server = SocketAddr::new(args.address, args.port);
    let local = args.local_address()?;

    let mut queue = Queue::new(local)?;
    let params = ConnectParams::new(queue.qp().qpn()).initiator_depth(1).responder_resources(1);
    let reply = open(socket, local)?.start_connect(server, &params).wait()?;
    queue.qp().bring_up(|stage| reply.qp_attrs(stage))?;
    queue.post_receive()?;
    let connection = reply.confirm()?;
    queue.qp().attach(&connection);

    for (number, text) in args.pings() {
        queue.fill(Area::Source, &text);
        for area in [Area::Source, Area::Sink] {
            queue.send(queue.advertise(area, text.len()))?;
            queue.receive()?;
        }
        args.check_echo(number, &text, &queue.contents(Area::Sink, text.len()))?;
    }
    connection.disconnect().wait()?;
    Ok(())
}

fn serve(args: &Args, socket: bool) -> Result<(), Box<dyn Error>> {
    let listener = open(socket, args.address)?.listen(SocketAddr::new(args.address, args.port))?;
    eprintln!("listening on {}", listener.local_addr());
    let request = listener.request().wait()?;
    let mut queue = Queue::new(request.local_addr().ip())?;
    queue.qp().bring_up(|stage| request.qp_attrs(stage))?;
    queue.post_receive()?;
    let connection = request.accept(&AcceptParams::new(queue.qp().qpn())).wait()?;
    queue.qp().attach(&connection);

    let mut echo = || {
        let source = queue.receive()?;
        let len = queue.read(source)?;
        if args.verbose {
            show("server ping data", &queue.contents(Area::Sink, len));
        }
        queue.send(source)?;
        let sink = queue.receive()?;
        queue.write(sink, len)?;
        queue.send(sink)
    };
    loop {
        match echo() {
            Ok(()) => {}
            // The disconnect put the QP into the error state.
            Err(Stopped::Flushed) => break,
            Err(error) => return Err(error.into()),
        }
    }
    println!("{}", connection.disconnected().wait()?);
    Ok(())
}
