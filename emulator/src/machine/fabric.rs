//! Carrying the software QPs' packets: past the recording and the faults, and then to another QP of
//! the device, or out of a UDP socket.

use std::io;
use std::mem;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use rdma_cep::Qpn;
use rdma_cep::mad::roce::{self, DataPacket, Flow};
use rdma_cep::mad::{Gid, Route};
use rdma_cep::transport::{DataSender, Udp};
use rdma_qp::Outgoing;

use super::SharedRecorder;
use crate::faults::transport::{Delayed, fate};
use crate::faults::{Action, Faults, Subject};
use crate::uverbs::{Network, Verbs};

/// About how many packets one turn carries, before the server looks for other work.
const PACKETS_AT_ONCE: usize = 1024;
/// The UDP source port of the recorded packets.
const SOURCE_PORT: u16 = 0xc000;

/// Packets, end to end in one buffer, each with its route as its recipient sees it.
#[derive(Default)]
struct Packets {
    bytes: Vec<u8>,
    ends: Vec<(Route, usize)>,
}

impl Packets {
    fn push(&mut self, route: Route, write: impl FnOnce(&mut Vec<u8>)) {
        write(&mut self.bytes);
        self.ends.push((route, self.bytes.len()));
    }

    fn iter(&self) -> impl Iterator<Item = (&Route, &[u8])> {
        self.ends.iter().scan(0, |start, (route, end)| {
            Some((route, &self.bytes[mem::replace(start, *end)..*end]))
        })
    }
}

#[derive(Default)]
pub(crate) struct Fabric {
    queue: Packets,
    /// Its memory is kept for the next batch.
    spare: Packets,
    /// What the sockets have received. Each turn empties it.
    arrived: Arc<Mutex<Packets>>,
    /// The socket of each address. The private device has none.
    senders: Vec<(Gid, DataSender)>,
    delayed: Delayed<(Route, Vec<u8>)>,
    pub(super) recorder: Option<SharedRecorder>,
    pub(super) faults: Faults,
    /// The faults that a packet has set off for the server to carry out, with the QP that it was for.
    pub(crate) strikes: Vec<(Action, Qpn)>,
}

impl Network for Fabric {
    fn transmit(&mut self, packet: &Outgoing<'_>) {
        let route = Route::ip(packet.path.remote_gid().ip(), packet.path.local_gid().ip());
        self.queue.push(route.in_class_of(packet.path), |bytes| packet.write_to(bytes));
    }

    fn injects(&mut self, subject: Subject) -> bool {
        !self.faults.strike(subject).is_empty()
    }
}

impl Fabric {
    /// Shares a socket with the CM.
    pub(super) fn attach(&mut self, udp: &mut Udp) {
        self.senders.push((udp.local_addr().ip().into(), udp.data_sender()));
        let arrived = Arc::clone(&self.arrived);
        udp.on_data(move |route, packet| {
            arrived
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .push(*route, |bytes| bytes.extend(packet.as_bytes()));
        });
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        if self.queue.ends.is_empty() { self.delayed.deadline() } else { Some(Instant::now()) }
    }

    /// Runs the QPs that are due and carries their packets, until all is quiet or enough is done.
    pub(crate) fn turn(&mut self, now: Duration, verbs: &mut Verbs) -> io::Result<()> {
        if !self.senders.is_empty() {
            let arrived = Arc::clone(&self.arrived);
            self.carry_all(
                now,
                &mut arrived.lock().unwrap_or_else(PoisonError::into_inner),
                verbs,
            )?;
        }
        while let Some((route, bytes)) = self.delayed.pop_due() {
            DataPacket::parse(&bytes)
                .iter()
                .for_each(|packet| self.pass_on(now, &route, packet, verbs));
        }
        let mut done = 0;
        while done < PACKETS_AT_ONCE
            && self.strikes.is_empty()
            && (!self.queue.ends.is_empty() || verbs.run_next(now, self))
        {
            let mut batch = mem::replace(&mut self.queue, mem::take(&mut self.spare));
            done += 1 + batch.ends.len();
            self.carry_all(now, &mut batch, verbs)?;
            self.spare = batch;
        }
        self.recorder
            .as_ref()
            .map_or(Ok(()), |it| it.lock().unwrap_or_else(PoisonError::into_inner).flush())
    }

    /// Empties `batch`.
    fn carry_all(
        &mut self,
        now: Duration,
        batch: &mut Packets,
        verbs: &mut Verbs,
    ) -> io::Result<()> {
        for (route, bytes) in batch.iter() {
            let Ok(packet) = DataPacket::parse(bytes) else { continue };
            let actions = self.faults.strike(Subject::Data);
            let of_device = actions.iter().filter(|it| {
                matches!(it, Action::Disconnect | Action::RemoveDevice | Action::ChangeAddress)
            });
            self.strikes.extend(of_device.map(|&action| (action, packet.bth().dest_qpn())));
            let (copies, delay) = fate(&actions);
            (0..copies.max(1)).try_for_each(|_| self.record(route, &packet))?;
            for _ in 0..copies {
                match delay {
                    Some(delay) => self.delayed.push(delay, (*route, bytes.into())),
                    None => self.pass_on(now, route, &packet, verbs),
                }
            }
        }
        batch.bytes.clear();
        batch.ends.clear();
        Ok(())
    }

    fn pass_on(
        &mut self,
        now: Duration,
        route: &Route,
        packet: &DataPacket<'_>,
        verbs: &mut Verbs,
    ) {
        let socket_of = |gid| self.senders.iter().find(|(own, _)| *own == gid);
        let stays_here =
            route.local_gid.ip().is_multicast() || socket_of(route.local_gid).is_some();
        match socket_of(route.remote_gid).filter(|_| !stays_here) {
            // A packet that the socket refuses is lost, as on a full link.
            Some((_, sender)) => {
                _ = sender.send(
                    &route.reversed().path(),
                    packet.bth(),
                    packet.extension(),
                    packet.data(),
                )
            }
            None => verbs.handle_packet(now, route, packet, self),
        }
    }

    fn record(&self, route: &Route, packet: &DataPacket<'_>) -> io::Result<()> {
        let Some(recorder) = &self.recorder else { return Ok(()) };
        let Ok(flow) = Flow::along(&route.reversed(), SOURCE_PORT, roce::PORT) else {
            return Ok(());
        };
        let mut whole = Vec::new();
        flow.write_data(packet, &mut whole);
        recorder.lock().unwrap_or_else(PoisonError::into_inner).packet(SystemTime::now(), &whole)
    }
}
