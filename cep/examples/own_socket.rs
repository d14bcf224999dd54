//! A stack whose own loop has the UDP socket, and hands the CM's packets to a bare manager.
//! It accepts one connection, and prints the data packets that come until that ends.
//!
//! `cargo run -p rdma-cep --example own_socket -- 127.0.0.1:7471`

use std::error::Error;
use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::time::{self, Duration};

use rdma_cep::mad::roce::{self, DataPacket, Flow, Frame};
use rdma_cep::mad::{Route, ServiceId};
use rdma_cep::{AcceptParams, Config, EventKind, Instant, ListenParams, Manager, Qpn};
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery};

fn main() -> Result<(), Box<dyn Error>> {
    let service = std::env::args().nth(1).ok_or("give an IPv4 address and a port to listen on")?;
    let service: SocketAddr = service.parse()?;
    let local = SocketAddr::new(service.ip(), roce::PORT);
    let socket = UdpSocket::bind(local)?;
    // The ICRC covers the IP header. With this, Linux sends identification 0 and "don't fragment".
    sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO)?;

    let mut seed = [0; 16];
    getrandom::fill(&mut seed)?;
    let mut manager = Manager::new(Config::default(), u128::from_ne_bytes(seed));
    manager.listen(&ListenParams::new(ServiceId::tcp(service.port())))?;
    println!("listening on {service}");

    let start = time::Instant::now();
    let now = || Instant::ORIGIN + start.elapsed();
    let (mut buffer, mut has_ended) = ([0; 8192], false);
    while !has_ended {
        let sleep = manager.poll_timeout().map(|due| due.duration_since(now()));
        socket.set_read_timeout(sleep.map(|sleep| sleep.max(Duration::from_millis(1))))?;
        match socket.recv_from(&mut buffer) {
            Ok((len, from)) => {
                let (bytes, flow) = (&buffer[..len], Flow::new(from, local)?);
                if let Some(frame) =
                    Frame::parse(bytes).ok().filter(|frame| flow.verify(frame).is_ok())
                {
                    let route = Route::answering(from, local.ip(), frame.pkey(), 0);
                    manager.handle_mad(now(), &route, frame.mad());
                } else if let Ok(packet) = DataPacket::parse(bytes)
                    && flow.verify_data(&packet).is_ok()
                {
                    println!("data for QP {}: {}", packet.bth().dest_qpn(), packet.bth().opcode());
                }
            }
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error.into()),
        }
        manager.handle_timeout(now());

        while let Some(event) = manager.poll_event() {
            println!("{:?}", event.kind);
            match event.kind {
                EventKind::Request => {
                    manager.accept(now(), event.cid, &AcceptParams::new(Qpn::new(0x22)?))?;
                }
                EventKind::Ended(_) => has_ended = manager.destroy(now(), event.cid).is_ok(),
                _ => {}
            }
        }
        for datagram in manager.poll_transmit_all() {
            let route = datagram.route();
            let to = SocketAddr::new(route.remote_gid.ip(), roce::PORT);
            let frame = Flow::along(route, roce::PORT, roce::PORT)?.frame(datagram.mad(), 0);
            sockopt::set_ip_tos(&socket, route.traffic_class)?;
            // A message that cannot be sent is as good as lost, and the retries cover that.
            let _ = socket.send_to(frame.as_bytes(), to);
        }
    }
    Ok(())
}
