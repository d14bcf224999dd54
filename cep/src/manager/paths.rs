//! The application's calls about alternate paths.

use rdma_mad::{Apr, AprStatus, Kind, Lap, Mad, Path};

use super::table::{Direction, PeerKey};
use super::{Manager, compose};
use crate::cid::Slot;
use crate::machine::Call;
use crate::{CallError, Cid, Instant, State};

impl Manager {
    /// Proposes an alternate path with a LAP, which holds up to 168 bytes. Only the active side
    /// may. Linux never answers one.
    pub fn propose_path(
        &mut self,
        now: Instant,
        cid: Cid,
        path: &Path,
        pdata: &[u8],
    ) -> Result<(), CallError> {
        if let Some(counter) = self.full_queue() {
            return Err(self.busy(counter));
        }
        let packet_life = self.cep(cid).map(|cep| cep.packet_life).unwrap_or_default();
        let path = compose::offered(*path, packet_life, &self.config);
        self.call(now, cid, Call::ProposePath, |mad| {
            if let Some(lap) = mad.set_pdata(pdata)?.get_mut::<Lap>() {
                lap.set_alternate_path(path);
            }
            Ok(())
        })
    }

    /// Answers a proposed path with an APR, which holds up to 148 bytes. Success loads the path.
    pub fn answer_path(
        &mut self,
        now: Instant,
        cid: Cid,
        status: AprStatus,
        pdata: &[u8],
    ) -> Result<(), CallError> {
        self.call(now, cid, Call::AnswerPath, |mad| {
            if let Some(apr) = mad.set_pdata(pdata)?.get_mut::<Apr>() {
                apr.set_status(status);
            }
            Ok(())
        })?;
        if status == AprStatus::SUCCESS {
            self.load_proposed_path(cid.slot, Direction::Received);
        }
        Ok(())
    }

    /// Records that the QP failed over: the alternate path becomes the primary, for CM messages too.
    pub fn migrate(&mut self, now: Instant, cid: Cid) -> Result<(), CallError> {
        self.call(now, cid, Call::Migrate, |_| Ok(()))?;
        let cep = self.at_mut(cid.slot);
        let path = cep.alternate_path().ok_or(Call::Migrate.refused_in(State::Established))?;
        let route = cep.route_along(&path);
        let previous = PeerKey::of(&core::mem::replace(&mut cep.route, route));
        let failover = cep.failover.get_or_insert_default();
        (failover.primary, failover.alternate) = (Some(path), None);
        failover.previous = Some(previous);
        Ok(())
    }

    pub(super) fn load_proposed_path(&mut self, slot: Slot, direction: Direction) {
        let lap =
            self.store.get(self.at(slot).history, direction, Kind::Lap).and_then(Mad::get::<Lap>);
        let path = lap.map(Lap::alternate_path);
        let path = if direction == Direction::Sent { path } else { path.map(Path::reversed) };
        self.at_mut(slot).set_alternate_path(path);
    }
}
