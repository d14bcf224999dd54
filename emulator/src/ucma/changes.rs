//! What happens to the host: adapters come and go, links fail over, and neighbours answer or move.

use std::net::IpAddr;

use rustix::io::Errno;

use super::Cm;
use super::abi::IdKey;
use super::abi::response::EventKind;
use super::host::{Adapter, AdapterKey, Host, Mac};
use super::id::{Id, Place, Stage};

impl<H: Host> Cm<'_, H> {
    /// The host must have the adapter's manager already. Wildcard listeners now take its requests too.
    pub fn add_adapter(&mut self, adapter: Adapter) {
        self.adapters.push(adapter);
        self.listen_on_new_adapter(adapter.key);
    }

    /// Ends the IDs that are on an adapter. The host may drop its manager afterwards.
    pub fn remove_adapter(&mut self, adapter: AdapterKey) {
        self.react();
        let (requests, others): (Vec<_>, _) = self
            .placed_where(|_, place| place.adapter.key == adapter)
            .into_iter()
            .partition(|key| self.ids[key].is_hidden);
        for key in requests {
            let id = &self.device.ids[&key];
            let listener = id.listener.expect("a hidden request has its listener");
            self.device.events.remove_if(id.channel, listener, |event| {
                (event.kind, event.subject) == (EventKind::Request, key)
            });
            self.destroy(key);
        }
        for key in others {
            self.detach(key);
            let id = self.id(key);
            (id.stage, id.place) = (Stage::Removed, None);
            self.post(key, EventKind::DeviceRemoval, 0);
        }
        self.adapters.retain(|it| it.key != adapter);
        self.forget_listeners_of(adapter);
    }

    /// A bond has changed its active link, and now has the address `mac`. Only IDs that knew it by
    /// another are told. `None` stands for an address that is new to all.
    pub fn note_failover(&mut self, interface: u32, mac: Option<Mac>) {
        for key in self.placed_where(|_, place| {
            place.interface == interface && (mac.is_none() || place.mac != mac)
        }) {
            self.post(key, EventKind::AddressChange, 0);
        }
    }

    /// A neighbour has the Ethernet address `mac`. QPs that were made for another can no longer reach it.
    pub fn note_neighbour(&mut self, interface: u32, ip: IpAddr, mac: Mac) {
        self.resume_resolutions(None);
        let has_lost_its_peer = |id: &Id, place: Place| {
            matches!(id.stage, Stage::RouteResolved | Stage::Connecting)
                && (place.interface, place.route.remote_gid) == (interface, ip.into())
                && id.peer_mac.is_some_and(|known| known != mac)
        };
        for key in self.placed_where(has_lost_its_peer) {
            self.id(key).peer_mac = None;
            self.post(key, EventKind::Unreachable, -Errno::TIMEDOUT.raw_os_error());
        }
    }

    /// A link has come up, so the addresses that could not be resolved may be now.
    pub fn note_link_up(&mut self) {
        self.resume_resolutions(None);
    }

    /// The bond under an adapter has failed over to an address that is new to all of its IDs.
    pub fn note_new_address(&mut self, adapter: AdapterKey) {
        for key in self.placed_where(|_, place| place.adapter.key == adapter) {
            self.post(key, EventKind::AddressChange, 0);
        }
    }

    fn placed_where(&self, is_wanted: impl Fn(&Id, Place) -> bool) -> Vec<IdKey> {
        let wanted =
            self.ids.iter().filter(|(_, id)| id.place.is_some_and(|place| is_wanted(id, place)));
        wanted.map(|(key, _)| *key).collect()
    }
}
