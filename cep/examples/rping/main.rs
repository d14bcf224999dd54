//! rping on this CM: real QPs that move verified data to and from the stock `rping`.
//!
//! `cargo build -p rdma-cep --features verbs --example rping`
//!
//! For each ping the client offers a buffer, which the server reads, and then a second, into which
//! the server writes the same bytes back.

mod queue;

use std::error::Error;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::process::ExitCode;

use clap::Parser;
use rdma_cep::transport::Umad;
use rdma_cep::{AcceptParams, ConnectParams, Endpoint, SocketCm};

use crate::queue::{Area, Queue, Stopped};

#[derive(Parser)]
#[command(group = clap::ArgGroup::new("role").required(true))]
struct Args {
    /// Be the server
    #[arg(short, group = "role")]
    server: bool,
    /// Be the client
    #[arg(short, group = "role", requires = "address")]
    client: bool,
    /// The server's address
    #[arg(short, default_value = "::")]
    address: IpAddr,
    /// The server's port
    #[arg(short, default_value_t = 7174)]
    port: u16,
    /// How many pings the client sends; 0 is without end
    #[arg(short = 'C', default_value_t = 0)]
    count: u64,
    /// The size of a ping
    #[arg(short = 'S', default_value_t = 64, value_parser = clap::value_parser!(u16).range(32..))]
    size: u16,
    /// Print each ping
    #[arg(short)]
    verbose: bool,
    /// Compare what comes back with what was sent
    #[arg(short = 'V')]
    validate: bool,
    /// Use the socket CM in place of umad, which works while ib_cm is loaded
    #[arg(long)]
    socket: bool,
}

fn main() -> ExitCode {
    let args = Args::parse();
    match if args.server { serve(&args) } else { ping(&args) } {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rping: {error}");
            ExitCode::FAILURE
        }
    }
}

fn open(args: &Args, ip: IpAddr) -> std::io::Result<Endpoint> {
    if args.socket { Endpoint::open(SocketCm::new(ip)) } else { Endpoint::open(Umad::open(ip)?) }
}

fn show(label: &str, bytes: &[u8]) {
    let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    // Only control bytes need escapes, and the stock tool's pings hold backslashes.
    println!("{label}: {}", text.escape_ascii().to_string().replace(r"\\", r"\"));
}

fn ping(args: &Args) -> Result<(), Box<dyn Error>> {
    let server = SocketAddr::new(args.address, args.port);
    let any: IpAddr = if server.is_ipv4() { [0; 4].into() } else { [0; 16].into() };
    let route = UdpSocket::bind((any, 0))?;
    route.connect(server)?;
    let local = route.local_addr()?.ip();

    let mut queue = Queue::new(local)?;
    let params = ConnectParams::new(queue.qp().qpn()).initiator_depth(1).responder_resources(1);
    let reply = open(args, local)?.start_connect(server, &params).wait()?;
    queue.qp().bring_up(|stage| reply.qp_attrs(stage))?;
    queue.post_receive()?;
    let connection = reply.confirm()?;
    queue.qp().attach(&connection);

    for number in (0..).take_while(|&number| args.count == 0 || number < args.count) {
        let letters = (b'A'..=b'z').cycle().skip(number as usize % 58);
        let mut text: Vec<_> = format!("rdma-ping-{number}: ")
            .bytes()
            .chain(letters)
            .take(usize::from(args.size) - 1)
            .collect();
        text.push(0);
        queue.fill(Area::Source, &text);
        for area in [Area::Source, Area::Sink] {
            queue.send(queue.advertise(area, text.len()))?;
            queue.receive()?;
        }
        let echo = queue.contents(Area::Sink, text.len());
        if args.validate && echo != text {
            return Err(format!("ping {number} came back changed").into());
        }
        if args.verbose {
            show("ping data", &echo);
        }
    }
    connection.disconnect().wait()?;
    Ok(())
}

fn serve(args: &Args) -> Result<(), Box<dyn Error>> {
    let listener = open(args, args.address)?.listen(SocketAddr::new(args.address, args.port))?;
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
