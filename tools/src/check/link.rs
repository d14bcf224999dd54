//! Carrying a check's packets over UDP, on the real clock.

use std::fs::File;
use std::io::{self, BufWriter};
use std::net::{SocketAddr, UdpSocket};
use std::time::{Duration, Instant, SystemTime};

use rdma_cep::mad::roce::Flow;
use rdma_cep::transport::{Recorder, Transport, Udp};
use rdma_cep_diagnose::check::{Check, Transmit, Unreadable};

pub(super) struct Link {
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
        let (before, mut arrived) = (self.udp.stats(), Vec::new());
        self.udp.wait(Some(limit))?;
        self.udp.receive(&mut |route, mad| arrived.push((*route, *mad)))?;
        let after = self.udp.stats();
        if after.bad_icrc > before.bad_icrc {
            check.note_unreadable(Unreadable::BadIcrc);
        } else if after.malformed > before.malformed {
            check.note_unreadable(Unreadable::NoMad);
        }
        for (route, mad) in &arrived {
            self.recorder
                .iter_mut()
                .try_for_each(|it| it.received(SystemTime::now(), route, mad))?;
            check.handle_mad(self.began.elapsed(), route, mad);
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
            return self.udp.send(&[transmit.datagram]);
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
