//! `cepctl demo`.

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, bail};
use rdma_cep::mad::{Kind, roce};
use rdma_cep::transport::{Tap, Udp, UdpOptions};
use rdma_cep::{
    AcceptParams, Cid, ConnectParams, Endpoint, Error, Listener, Outcome, Qpn, RejectParams, Wait,
};

use rdma_cep_diagnose::explain;
use rdma_cep_diagnose::output::text;

const PATIENCE: Duration = Duration::from_secs(20);

/// Two transports on one free port: the server's on 127.0.0.1, the client's on 127.0.0.2.
pub(crate) fn loopback_pair(options: UdpOptions) -> io::Result<[Udp; 2]> {
    let pair = || {
        let server = options.clone().port(0).bind(IpAddr::from([127, 0, 0, 1]))?;
        let client =
            options.clone().port(server.local_addr().port()).bind(IpAddr::from([127, 0, 0, 2]))?;
        Ok([server, client])
    };
    // The port that is free on one address may be taken on the other.
    pair().or_else(|_: io::Error| pair()).or_else(|_| pair())
}

/// The client's capture, in memory.
#[derive(Clone, Default)]
struct Tape(Arc<Mutex<Vec<u8>>>);

impl Write for Tape {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn run() -> anyhow::Result<()> {
    let ([server, client], tape) = (loopback_pair(UdpOptions::new())?, Tape::default());
    let (server_socket, client_socket) = (server.local_addr(), client.local_addr());
    let (server, client) =
        (Endpoint::open(server)?, Endpoint::open(Tap::of(client, tape.clone())?)?);
    let listener = server.listen(SocketAddr::new(server_socket.ip(), 7471))?;
    let notes = [
        connect_and_disconnect(&client, &server, &listener)?,
        reject(&client, &server, &listener)?,
    ];

    let recording = tape.0.lock().unwrap_or_else(PoisonError::into_inner).clone();
    let options = explain::Options { udp_port: roce::PORT, keeps_repeats: false };
    let (stories, results) = explain::read(vec![recording.as_slice()], options);
    results.into_iter().try_for_each(|result| result.map(drop))?;
    let output = &mut io::stdout();
    writeln!(output, "Two managers, on the UDP sockets {client_socket} and {server_socket}.")?;
    for (story, notes) in stories.iter().zip(notes) {
        writeln!(output)?;
        let mut ladder = story.ladder();
        ladder.notes = notes;
        ladder.write_text(output)?;
    }
    Ok(())
}

fn connect_and_disconnect(
    client: &Endpoint,
    server: &Endpoint,
    listener: &Listener,
) -> anyhow::Result<Vec<String>> {
    let offer = ConnectParams::new(Qpn::new(0x11)?).pdata(b"hello from the client");
    let mut connecting = client.connect(listener.local_addr(), &offer);
    let request = finish(&mut listener.request())??;
    let mut accepting = request.accept(&AcceptParams::new(Qpn::new(0x22)?).pdata(b"welcome"));
    let (ours, theirs) = (finish(&mut connecting)??, finish(&mut accepting)??);
    finish(&mut ours.disconnect())??;
    Ok(vec![
        read_back("server", server, theirs.cid(), Kind::Req)?,
        read_back("client", client, ours.cid(), Kind::Rep)?,
    ])
}

fn reject(
    client: &Endpoint,
    server: &Endpoint,
    listener: &Listener,
) -> anyhow::Result<Vec<String>> {
    let offer = ConnectParams::new(Qpn::new(0x12)?).pdata(b"room for one more?");
    let mut connecting = client.connect(listener.local_addr(), &offer);
    let request = finish(&mut listener.request())??;
    let asked = read_back("server", server, request.cid(), Kind::Req)?;
    request.reject(&RejectParams::new().pdata(b"sorry, we are full"))?;
    let (Err(Some(Outcome::Rejected)), Some(cid)) =
        (finish(&mut connecting)?.map_err(|e| e.outcome()), connecting.cid())
    else {
        bail!("the second request was not rejected");
    };
    Ok(vec![asked, read_back("client", client, cid, Kind::Rej)?])
}

fn finish<T>(wait: &mut Wait<T>) -> anyhow::Result<Result<T, Error>> {
    wait.wait_timeout(PATIENCE)
        .context("nothing came over loopback: does a firewall drop UDP there?")
}

fn read_back(side: &str, endpoint: &Endpoint, cid: Cid, message: Kind) -> anyhow::Result<String> {
    let pdata = endpoint
        .get_pdata_of(cid, message)?
        .with_context(|| format!("the {message} was not cached"))?;
    Ok(format!("{side}: get_pdata_of(cid {cid}, {message}) = {}", text::bytes(pdata.data())))
}
