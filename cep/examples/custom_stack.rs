//! Two stacks that own their NICs, and drive the bare manager with whole IP packets.
//!
//! `cargo run -p rdma-cep --example custom_stack`

use std::error::Error;
use std::net::SocketAddr;

use rdma_cep::mad::ServiceId;
use rdma_cep::mad::roce::{Packet, PacketBuf};
use rdma_cep::{
    AcceptParams, Config, ConnectParams, EventKind, Instant, ListenParams, Manager, QpStage, Qpn,
    Target,
};

struct Stack {
    name: &'static str,
    manager: Manager,
}

impl Stack {
    /// Takes a packet from the NIC. Anything that is not an intact MAD belongs to the data path.
    fn receive(&mut self, now: Instant, bytes: &[u8]) {
        if let Ok(packet) = Packet::receive(bytes) {
            self.manager.handle_mad(now, &packet.route(), packet.frame().mad());
        }
    }

    /// The next packet for the NIC.
    fn transmit(&mut self) -> Option<PacketBuf> {
        self.manager.poll_transmit()?.packet().ok()
    }

    /// Call this after each packet, and at `manager.poll_timeout()`.
    fn work(&mut self, now: Instant) -> Result<(), Box<dyn Error>> {
        self.manager.handle_timeout(now);
        while let Some(event) = self.manager.poll_event() {
            println!("{}: {:?}", self.name, event.kind);
            match event.kind {
                EventKind::Request => {
                    self.manager.accept(now, event.cid, &AcceptParams::new(Qpn::new(0x22)?))?
                }
                EventKind::Reply => self.manager.confirm(now, event.cid, &[])?,
                EventKind::Established => {
                    // These are what a stack writes into its QP's context.
                    let attrs = self.manager.qp_attrs(event.cid, QpStage::ReadyToReceive)?;
                    println!(
                        "{}: sends to {:?}, expects {:?}",
                        self.name, attrs.dest_qp_num, attrs.rq_psn
                    );
                    self.manager.disconnect(now, event.cid, &[])?;
                }
                EventKind::Ended(_) => self.manager.destroy(now, event.cid)?,
                _ => {}
            }
        }
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    // A real stack takes its seed from a random source, and its time from a clock.
    let stack = |name, seed| Stack { name, manager: Manager::new(Config::default(), seed) };
    let (mut client, mut server, now) = (stack("client", 1), stack("server", 2), Instant::ORIGIN);
    let (from, to): (SocketAddr, SocketAddr) =
        ("192.0.2.1:50000".parse()?, "192.0.2.2:7471".parse()?);
    server.manager.listen(&ListenParams::new(ServiceId::tcp(to.port())))?;
    client.manager.connect(now, &Target::ip(from, to), &ConnectParams::new(Qpn::new(0x11)?))?;

    loop {
        let (outward, back) = (client.transmit(), server.transmit());
        if outward.is_none() && back.is_none() {
            return Ok(());
        }
        for (packet, stack) in [(outward, &mut server), (back, &mut client)] {
            packet.iter().for_each(|packet| stack.receive(now, packet.as_bytes()));
            stack.work(now)?;
        }
    }
}
