//! Alternate paths: loading one, migrating to it, and telling a new proposal from an old one.

use rdma_mad::{Kind, Lap, Mad, MraSubject, Path, Route};

use super::compose;
use super::history::{Direction, MessageStore};
use super::machine::receive::Received;
use super::peer_address::PeerAddress;
use super::record::Cep;

impl Cep {
    pub(crate) fn alternate_path(&self) -> Option<Path> {
        self.alternate.as_ref()?.loaded
    }

    pub(crate) fn load_path(&mut self, path: Option<Path>) {
        if path.is_some() || self.alternate.is_some() {
            self.alternate.get_or_insert_default().loaded = path;
        }
    }

    /// Loads the path of the newest LAP that went in `direction`.
    pub(crate) fn load_proposed_path(&mut self, messages: &MessageStore, direction: Direction) {
        let lap = messages.newest(&self.history, direction, &[Kind::Lap]);
        let path = lap.and_then(Mad::get).map(Lap::alternate_path);
        self.load_path(if direction == Direction::Sent { path } else { path.map(Path::reversed) });
    }

    /// Makes `path` the primary one, for CM messages too.
    pub(crate) fn migrate_to(&mut self, path: Path) {
        let former_peer = PeerAddress::of(&self.route);
        self.route = self.route_along(&path);
        let paths = self.alternate.get_or_insert_default();
        (paths.migrated_to, paths.loaded, paths.former_peer) =
            (Some(path), None, Some(former_peer));
    }

    /// The route of CM messages along another path of this connection, in the same partition.
    fn route_along(&self, path: &Path) -> Route {
        if !self.route.is_roce() {
            return Route::infiniband(path, self.route.pkey);
        }
        let mut route = self.route.in_class_of(path);
        (route.local_gid, route.remote_gid) = (path.local_gid(), path.remote_gid());
        if !core::net::Ipv6Addr::from(route.remote_gid.octets()).is_unicast_link_local() {
            route.scope_id = 0;
        }
        route
    }

    /// Whether a packet that came by `route` is from this connection's peer. Each side migrates
    /// when its own QP does, so the peer may be one path ahead of us, or one behind.
    pub(crate) fn is_from_peer(&self, route: &Route) -> bool {
        let source = PeerAddress::of(route);
        source == PeerAddress::of(&self.route)
            || self.alternate.as_ref().is_some_and(|paths| {
                let ahead = paths.loaded.map(|path| PeerAddress::of(&self.route_along(&path)));
                [paths.former_peer, ahead].contains(&Some(source))
            })
    }

    /// Tells the messages of the current proposal from copies and from those of earlier ones. They
    /// all have the same comm IDs, so here alone the TID counts.
    pub(crate) fn classify(
        &self,
        messages: &MessageStore,
        mad: &Mad,
        message: Received,
    ) -> Received {
        let Some(paths) = &self.alternate else { return message };
        match message {
            Received::Lap => {
                match messages.newest(&self.history, Direction::Received, &[Kind::Lap]) {
                    Some(newest) if newest == mad => Received::RepeatedLap,
                    // Some peers give all their LAPs one TID, so that of the newest proves nothing.
                    Some(newest) if newest.tid() == mad.tid() => message,
                    _ if paths.earlier_tids.contains(&Some(mad.tid())) => Received::Outdated,
                    _ => message,
                }
            }
            // A peer that echoes no TID of ours is taken to mean the current proposal.
            Received::Apr(_) | Received::Mra(MraSubject::LAP) => {
                let proposal = compose::proposal_of(self.local_id, mad.tid());
                let is_earlier = proposal < paths.proposals.saturating_sub(1);
                if is_earlier { Received::Outdated } else { message }
            }
            _ => message,
        }
    }

    pub(crate) fn note_own_proposal(&mut self) {
        let paths = self.alternate.get_or_insert_default();
        paths.proposals = paths.proposals.wrapping_add(1);
    }

    /// The peer's next LAP is about to replace the one that is kept.
    pub(crate) fn note_peers_proposal(&mut self, messages: &MessageStore) {
        let replaced = messages.newest(&self.history, Direction::Received, &[Kind::Lap]);
        let tids = &mut self.alternate.get_or_insert_default().earlier_tids;
        tids.rotate_right(1);
        tids[0] = replaced.map(Mad::tid);
    }
}
