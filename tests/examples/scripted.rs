//! Plays a script from standard input on two managers, and prints every packet, event and error.
//! `tests/tools/scripted` has the script, and the same program in C and Python.
//!
//! A line is `VERB SIDE NUMBER QPN PDATA`. The number is a port, or for `wait` milliseconds. A call
//! acts on the side's newest connection. `carry` and `lose` take the side's packets.

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use rdma_cep::mad::Mtu;
use rdma_cep::mad::roce::Packet;
use rdma_cep::*;

struct Scene {
    managers: [Manager; 2],
    cids: [u64; 2],
    now: Instant,
}

impl Scene {
    fn play(&mut self, line: &str) -> Result<(), Box<dyn Error>> {
        let [verb, side, number, qpn, pdata] = line.split(' ').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let (side, number, qpn): (usize, u16, _) =
            (side.parse()?, number.parse()?, Qpn::new(qpn.parse()?)?);
        let at = |side: usize, port| SocketAddr::from(([192, 0, 2, side as u8 + 1], port));
        let [manager, other] = self.managers.get_disjoint_mut([side, 1 - side])?;
        let (now, pdata, cid) =
            (self.now, pdata.as_bytes(), manager.cid(self.cids[side]).ok_or("no cid"));
        match verb {
            "listen" => _ = manager.listen_at(at(side, number))?,
            "connect" => {
                let params = ConnectParams::new(qpn).pdata(pdata).traffic_class(104);
                let target = manager.target(at(side, 0), at(1 - side, number))?;
                self.cids[side] =
                    manager.connect(now, &target, &params.mtu(Mtu::BYTES_512))?.to_bits();
            }
            "accept" => manager.accept(now, cid?, &AcceptParams::new(qpn).pdata(pdata))?,
            "reject" => manager.reject(now, cid?, &RejectParams::new().pdata(pdata))?,
            "confirm" => manager.confirm(now, cid?, &[])?,
            "disconnect" => manager.disconnect(now, cid?, &[])?,
            "destroy" => manager.destroy(now, cid?)?,
            "wait" => {
                self.now = now + Duration::from_millis(number.into());
                manager.handle_timeout(self.now);
            }
            "attrs" => {
                let a = manager.flat_qp_attrs(cid?)?;
                print!(
                    "attrs {} {} {} {} {} {}",
                    a.dest_qp_num, a.rq_psn, a.sq_psn, a.flow_label, a.pkey, a.path_mtu
                );
                println!(
                    " {} {} {} {} {}",
                    a.traffic_class, a.max_rd_atomic, a.timeout, a.retry_cnt, a.hop_limit
                );
            }
            _ => {
                while let Some(datagram) = manager.poll_transmit() {
                    let bytes = datagram.packet()?;
                    println!("packet {}", const_hex::encode(bytes.as_bytes()));
                    if verb == "carry" {
                        let packet = Packet::receive(bytes.as_bytes())?;
                        other.handle_mad(now, &packet.route(), packet.frame().mad());
                    }
                }
            }
        }
        Ok(())
    }
}

fn main() {
    let managers = [1, 2].map(|seed| Manager::new(Config::default(), seed));
    let mut scene = Scene { managers, cids: [0; 2], now: Instant::ORIGIN };
    for line in std::io::stdin().lines() {
        scene.play(&line.unwrap()).unwrap_or_else(|_| println!("error"));
        for (manager, cid) in scene.managers.iter_mut().zip(&mut scene.cids) {
            while let Some(event) = manager.poll_event() {
                let (kind, reason) = match event.kind {
                    EventKind::Request => ("request", None),
                    EventKind::Reply => ("reply", None),
                    EventKind::Established => ("established", None),
                    EventKind::Ended(outcome) => ("ended", outcome.reject_reason()),
                    EventKind::TimewaitExit => ("timewait_exit", None),
                    _ => continue,
                };
                *cid = event.cid.to_bits();
                let pdata =
                    const_hex::encode(manager.get_pdata(event.cid).unwrap().unwrap().data());
                println!("event {cid} {kind} {} {pdata}", reason.map_or(0, |it| it.get()));
            }
        }
    }
}
