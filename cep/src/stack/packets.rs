//! Packets and time, in and out of a stack.

use std::time::Duration;
use std::vec::Vec;

use rdma_mad::linux::{self, Arrival, Fate};
use rdma_mad::roce::{DataPacket, Flow};
use rdma_mad::{Mad, Route};

use super::Stack;
use super::memory::Memory;
use super::outbox::Burst;
use super::values::Dropped;
use crate::Instant;

/// The QPs count their time from the manager's origin.
fn since_origin(now: Instant) -> Duration {
    now.duration_since(Instant::ORIGIN)
}

impl<M: Memory> Stack<M> {
    /// Takes a whole IP packet that is addressed to us, if Linux would take its headers.
    pub fn handle_packet(&mut self, now: Instant, packet: &[u8]) {
        match linux::receive(packet) {
            Ok((route, Arrival::Message(mad))) => self.handle_mad(now, &route, mad.as_bytes()),
            Ok((route, Arrival::Data(data))) => self.handle_data(now, &route, &data),
            Err(objection) => self.note_dropped(Dropped::Objection(objection)),
        }
    }

    /// Takes a MAD whose packet has been checked.
    pub fn handle_mad(&mut self, now: Instant, route: &Route, mad: &[u8]) {
        let (mut route, request) = (*route, Mad::parse(mad).ok());
        let request =
            request.filter(|mad| self.judges_as_linux && mad.requested_service().is_some());
        let (source, destination) = (route.remote_gid.ip(), route.local_gid.ip());
        if let Some(objection) =
            request.and_then(|mad| linux::against_request(source, destination, mad).next())
        {
            self.note_dropped(Dropped::Objection(objection));
            // An answer that goes elsewhere is silence to the sender.
            let Fate::Refused(reason) = objection.fate() else { return };
            route.refusal = Some(reason);
        }
        self.manager.handle_mad(now, &route, mad);
        self.follow_manager(now);
    }

    /// Takes a packet for a QP, whose ICRC has been checked.
    pub fn handle_data(&mut self, now: Instant, route: &Route, packet: &DataPacket<'_>) {
        let (qpn, pkey) = (packet.bth().dest_qpn(), packet.bth().pkey());
        let found = self
            .links
            .with_qpn(qpn)
            .and_then(|link| Some((link.qp.as_ref()?.attributes(), &*link)));
        let Some((attributes, link)) =
            found.filter(|(it, _)| it.path.remote_gid() == route.remote_gid)
        else {
            return self.note_dropped(Dropped::NoQp(qpn));
        };
        if !pkey.same_partition(attributes.pkey) {
            let own = attributes.pkey;
            return self.note_dropped(Dropped::PKey(pkey, own));
        }
        let id = link.id;
        // Data proves that the RTU was sent, even if that was lost.
        if let Some(cid) = link.cid.filter(|_| !link.info.was_established) {
            let _ = self.manager.notify_established(now, cid);
            self.follow_manager(now);
        }
        if let Ok((link, shared)) = self.lend(id) {
            link.with_qp(shared, |qp, host| {
                qp.handle_packet(since_origin(now), route, packet, host)
            });
            self.links.wake(id);
        }
    }

    /// Serves the timers, runs the QPs, and gives `send` their packets. It does a bounded amount of work,
    /// and any that is left shows in [`poll_timeout`](Self::poll_timeout). Send the manager's MADs after
    /// these, so that a last ACK does not come behind its DREQ.
    pub fn run(&mut self, now: Instant, send: impl FnMut(Burst<'_>)) {
        self.manager.handle_timeout(now);
        self.follow_manager(now);
        while let Some((_, id)) =
            self.links.first_due().filter(|(due, _)| *due <= now && !self.outbox.has_enough())
        {
            let (link, shared) = self.lend(id).expect("a link that is due exists");
            let next = link.with_qp(shared, |qp, host| match qp.run(since_origin(now), host) {
                // It waits behind the others that are due, so that the QPs take turns.
                true => Some(now),
                false => qp.deadline().map(|due| Instant::ORIGIN + due),
            });
            self.links.schedule(id, next.flatten());
        }
        self.outbox.drain(send);
    }

    /// Runs the stack, and gives all that it has to send as whole IP packets.
    pub fn packets(&mut self, now: Instant) -> Vec<Vec<u8>> {
        let mut packets = Vec::new();
        self.run(now, |burst| {
            let route = Route::ip(burst.path.local_gid().ip(), burst.path.remote_gid().ip());
            // A path with two IP versions leads nowhere.
            let Ok(flow) = Flow::of_adapter(&route.in_class_of(burst.path)) else { return };
            for data in burst.packets() {
                let mut packet = Vec::new();
                flow.write_data(&data, &mut packet);
                packets.push(packet);
            }
        });
        let mads = self.manager.poll_transmit_all().iter();
        packets.extend(mads.filter_map(|mad| Some(mad.packet().ok()?.as_bytes().to_vec())));
        packets
    }

    /// When to [`run`](Self::run) the stack, if no packet comes and no call is made first.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let waiting = (!self.outbox.is_empty()).then_some(Instant::ORIGIN);
        let of_qps = self.links.first_due().map(|(due, _)| due);
        [waiting, of_qps, self.manager.poll_timeout()].into_iter().flatten().min()
    }
}
