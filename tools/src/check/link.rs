//! Carrying a check's packets over UDP, on the real clock.

use std::fs::File;
use std::io::{self, BufWriter};
use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant, SystemTime};

use rdma_cep::mad::Datagram;
use rdma_cep::mad::roce::Flow;
use rdma_cep::transport::{Recorder, Transport, Udp};
use rdma_cep_diagnose::check::{Check, Transmit};

use super::drops::Drops;

pub(super) struct Link {
    pub(super) drops: Drops,
    pub(super) udp: Udp,
    /// The listener's address, for its zone.
    pub(super) listener: SocketAddr,
    pub(super) recorder: Option<Recorder<BufWriter<File>>>,
    pub(super) began: Instant,
}

impl Link {
    /// Runs the next case to its end.
    pub(super) fn run_case(&mut self, check: &mut Check, was_reset: bool) -> io::Result<()> {
        check.begin(self.began.elapsed(), was_reset);
        loop {
            while let Some(transmit) = check.poll_transmit() {
                self.send(&transmit)?;
            }
            let Some(deadline) = check.deadline() else { break };
            self.receive(check, deadline.saturating_sub(self.began.elapsed()))?;
            check.handle_timeout(self.began.elapsed());
        }
        self.recorder.as_mut().map_or(Ok(()), Recorder::flush)
    }

    /// Waits for up to `limit`, and gives the check what has come.
    pub(super) fn receive(&mut self, check: &mut Check, limit: Duration) -> io::Result<()> {
        self.udp.wait(Some(limit))?;
        // The check judges whole packets, with those that the transport would drop.
        self.udp.receive(&mut |_, _| {})?;
        for packet in self.udp.take_packets().unwrap_or_default() {
            if let Some(recorder) = &mut self.recorder {
                recorder.packet(SystemTime::now(), &packet)?;
            }
            check.handle_packet(self.began.elapsed(), &packet);
        }
        if let Some(header) = self.drops.newly_dropped() {
            check.note_dropped(format_args!(
                "this host has counted a packet with {header} meanwhile, which a capture would show"
            ));
        }
        Ok(())
    }

    fn send(&mut self, transmit: &Transmit) -> io::Result<()> {
        if let Some(recorder) = &mut self.recorder {
            recorder.packet(
                SystemTime::now(),
                transmit.packet().map_err(io::Error::other)?.as_bytes(),
            )?;
        }
        if !transmit.is_damaged {
            let mut route = *transmit.datagram.route();
            if let SocketAddr::V6(listener) = self.listener {
                route.scope_id = listener.scope_id();
            }
            self.udp.send(&[Datagram::new(route, transmit.datagram.mad())])?;
            // Our own packet is not for the check.
            self.udp.take_packets();
            return Ok(());
        }
        // The transport sends only what is right, so this takes a socket of its own.
        let (mut from, mut to) = (self.udp.local_addr(), self.listener);
        to.set_port(from.port());
        from.set_port(0);
        let socket = UdpSocket::bind(from)?;
        let flow = Flow::new(socket.local_addr()?, to).map_err(io::Error::other)?;
        socket.send_to(transmit.frame(&flow).as_bytes(), to).map(drop)
    }
}
