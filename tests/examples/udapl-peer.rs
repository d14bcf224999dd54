//! The other side of uDAPL's `dtestcm`, on the address-level API:
//! `udapl-peer udp|socket IP GID COUNT [SERVER]`. With a server it is the client.
//!
//! `dtestcm` first passes the server's address and provider over a TCP side channel. Its requests
//! carry the bytes 1 to 48, and its replies 2 to 49.

use std::error::Error;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};

use rdma_cep::mad::{Gid, RejectReason};
use rdma_cep::transport::Udp;
use rdma_cep::{AcceptParams, ConnectParams, Endpoint, Outcome, Qpn, SocketCm};
use rdma_cep_tests::lab::eventually;

const SIDE_CHANNEL: u16 = 15828;
const QUALIFIER: u16 = 45248;

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [via, ip, gid, count, server @ ..] = args.as_slice() else {
        return Err("too few arguments".into());
    };
    let (ip, gid, count): (Ipv4Addr, Ipv6Addr, u32) = (ip.parse()?, gid.parse()?, count.parse()?);
    let (endpoint, provider) = match via.as_str() {
        "udp" => (Endpoint::open(Udp::bind(ip.into())?)?, "cma"),
        _ => (Endpoint::open(SocketCm::new(ip.into()).gid(Gid::new(gid.octets())))?, "scm"),
    };
    let (question, answer): (Vec<u8>, Vec<u8>) = ((1..=48).collect(), (2..=49).collect());
    let mut connections = Vec::new();

    if let [server] = server {
        let mut side_channel = eventually("the side channel", || {
            TcpStream::connect((server.as_str(), SIDE_CHANNEL)).ok()
        });
        side_channel.read_exact(&mut [0; 128])?;
        let server = SocketAddr::new(server.parse()?, QUALIFIER);
        for qpn in (0x100..).map(Qpn::masked).take(count as usize) {
            // The server listens only some time after it has spoken.
            let connection = eventually("the listener", || {
                let result =
                    endpoint.connect(server, &ConnectParams::new(qpn).pdata(&question)).wait();
                let outcome = result.as_ref().err().and_then(rdma_cep::Error::outcome);
                (outcome != Some(Outcome::Refused(RejectReason::INVALID_SERVICE_ID)))
                    .then_some(result)
            })?;
            assert!(connection.pdata().data().starts_with(&answer), "{:?}", connection.pdata());
            connections.push(connection);
        }
        // `dtestcm` fails if a connection closes before it has counted them all, so wait to be told.
        std::io::stdin().read_line(&mut String::new())?;
        connections.iter().for_each(|connection| drop(connection.disconnect()));
    } else {
        let listener = endpoint.listen((ip, QUALIFIER).into())?;
        let side_channel = TcpListener::bind((ip, SIDE_CHANNEL))?;
        println!("listening");
        let greeting =
            format!("0000:00000000:00000000:{:08x}:{provider}", u32::from_ne_bytes(ip.octets()));
        side_channel.accept()?.0.write_all(format!("{greeting:\0<128}").as_bytes())?;
        for qpn in (0x100..).map(Qpn::masked).take(count as usize) {
            let request = listener.request().wait()?;
            assert!(request.pdata().data().starts_with(&question), "{:?}", request.pdata());
            connections.push(request.accept(&AcceptParams::new(qpn).pdata(&answer)).wait()?);
        }
    }
    for connection in &connections {
        assert_eq!(connection.disconnected().wait()?, Outcome::Disconnected);
    }
    println!("completed {}", connections.len());
    Ok(())
}
