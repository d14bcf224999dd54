//! The side that accepts.

use std::time::Duration;

use rdma_cep::mad::Kind;
use rdma_cep::transport::Transport;
use rdma_cep::{
    AcceptParams, CallError, Driver, Event, EventKind, Instant, Manager, Outcome, Qpn, State,
};

use super::payload;

pub(super) type AnyDriver = Driver<Box<dyn Transport>>;

#[derive(Default)]
pub(super) struct Server {
    qpn: Qpn,
    pub(super) mismatches: u64,
}

impl Server {
    /// Answers one batch, and returns how many packets it had.
    pub(super) fn serve(
        &mut self,
        driver: &mut AnyDriver,
        timeout: Duration,
    ) -> anyhow::Result<usize> {
        let packets = driver.turn(Some(timeout))?;
        let now = driver.now();
        while let Some(event) = driver.manager_mut().poll_event() {
            self.on_event(driver.manager_mut(), now, event)?;
        }
        driver.flush()?;
        Ok(packets)
    }

    pub(super) fn on_event(
        &mut self,
        manager: &mut Manager,
        now: Instant,
        Event { cid, kind, .. }: Event,
    ) -> Result<(), CallError> {
        let mut compare = |manager: &Manager, kind| {
            self.mismatches += u64::from(!payload::arrived(manager, cid, kind))
        };
        match kind {
            EventKind::Request if manager.state(cid)? == State::ReqReceived => {
                compare(manager, Kind::Req);
                self.qpn = self.qpn.next_connectable();
                manager.accept(
                    now,
                    cid,
                    &AcceptParams::new(self.qpn).pdata(payload::of(Kind::Rep)),
                )?;
            }
            EventKind::Established => compare(manager, Kind::Rtu),
            EventKind::Ended(outcome) => {
                if outcome == Outcome::Disconnected {
                    compare(manager, Kind::Dreq);
                }
                manager.disconnect(now, cid, payload::of(Kind::Drep))?;
                manager.destroy(now, cid)?;
            }
            _ => {}
        }
        Ok(())
    }
}
