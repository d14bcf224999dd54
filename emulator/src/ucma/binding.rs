//! An ID's local address, its port and its options.

use rdma_cep::mad::{Gid, PKey, Route};
use zerocopy::FromBytes;

use super::Cm;
use super::abi::address::Address;
use super::abi::response::FlaggedPath;
use super::abi::{IdKey, qp_type};
use super::host::Host;
use super::id::{Place, Stage, local_route};
use super::ports::Port;
use crate::refusal::{Result, refusal, require};

const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

impl<H: Host> Cm<'_, H> {
    pub(super) fn bind(&mut self, key: IdKey, address: Address) -> Result<()> {
        self.id(key).require(Stage::Idle)?;
        require!(!address.lacks_scope(), "{address} is link-local, so it needs its sin6_scope_id");
        let (owner, place) = (self.owner_of(key), self.place_of(key, address)?);
        let id = self.id(key);
        id.local = Some(address);
        let space = match address {
            Address::Ip(_) => id.space,
            Address::Ib(address) => address.space(id.space).ok_or_else(|| {
                refusal!(PROTONOSUPPORT, "sib_sid is in no port space that the ID allows")
            })?,
        };
        let (reuses_address, peer) = (id.reuses_address, id.peer);
        let port = match address.port() {
            0 => {
                // As in Linux, connections to different peers can share an ephemeral port.
                let goes_elsewhere = |other| {
                    peer.zip(self.device.ids[&other].peer)
                        .is_some_and(|(ours, theirs)| ours != theirs)
                };
                self.device
                    .ports
                    .next_free(space, goes_elsewhere)
                    .ok_or_else(|| refusal!(ADDRNOTAVAIL, "every ephemeral port is taken"))?
            }
            port @ ..FIRST_UNPRIVILEGED_PORT if !owner.is_privileged => {
                return Err(refusal!(ACCESS, "the port is {port}, and one below 1024 needs root"));
            }
            port => self.check_sharing(key, (space, port), reuses_address).and(Ok(port))?,
        };
        self.ports.add((space, port), key);
        let id = self.id(key);
        (id.local, id.port) = (Some(address.at(space, port)), Some((space, port)));
        (id.place, id.stage) = (place, Stage::Bound);
        Ok(())
    }

    /// The adapter that has a local address. A wildcard is on none yet.
    fn place_of(&mut self, key: IdKey, address: Address) -> Result<Option<Place>> {
        let pkey = if let Address::Ib(address) = address { address.pkey } else { PKey::DEFAULT };
        let mut route = local_route(Gid::from(address.host()), pkey);
        route.scope_id = address.scope();
        let is_ip = matches!(address, Address::Ip(_));
        let is_foreign = is_ip && self.owner_of(key).foreign_network.is_some();
        match self
            .find_place(route, is_ip)
            .filter(|_| !address.host().is_unspecified() && !is_foreign)
        {
            Some(place) => Ok(Some(place)),
            None if address.is_any() && !self.host.is_of_another_host(address.host()) => Ok(None),
            None if is_foreign || (is_ip && !self.host.has_address(address.host())) => {
                Err(refusal!(ADDRNOTAVAIL, "{} is not an address of this host", address.host()))
            }
            None => Err(refusal!(
                NODEV,
                "no RDMA device has {}: see the GIDs in `ibv_devinfo -v`",
                address.host()
            )),
        }
    }

    /// The adapter, on Ethernet or on InfiniBand, that has the local end of `route`.
    pub(super) fn find_place(&mut self, route: Route, is_roce: bool) -> Option<Place> {
        self.device.adapters.iter().filter(|adapter| adapter.is_roce == is_roce).find_map(
            |&adapter| {
                let interface = self.host.locate(adapter.key, &route)?.interface;
                let is_in_scope = route.scope_id == 0 || [0, route.scope_id].contains(&interface);
                is_in_scope.then_some(Place {
                    adapter,
                    route,
                    interface,
                    mac: self.host.mac(interface),
                })
            },
        )
    }

    /// Whether the ID can have `port` beside its other holders.
    pub(super) fn check_sharing(&self, key: IdKey, port: Port, reuses_address: bool) -> Result<()> {
        let (id, network) = (&self.ids[&key], self.owner_of(key).foreign_network);
        let is_rival =
            |&other: &IdKey| other != key && self.owner_of(other).foreign_network == network;
        for other in self.ports.holders(port).filter(is_rival) {
            let other = &self.ids[&other];
            let Some((ours, theirs)) = id.local.zip(other.local) else { continue };
            let is_same_family = ours.family() == theirs.family();
            let are_apart = id.keeps_to_its_family() && other.keeps_to_its_family();
            if (reuses_address && other.reuses_address) || (are_apart && !is_same_family) {
                continue;
            }
            if ours.is_any() || theirs.is_any() {
                return Err(refusal!(
                    ADDRNOTAVAIL,
                    "another ID has {theirs}, and a wildcard shares its port with none"
                ));
            }
            if is_same_family && ours.host() == theirs.host() {
                return Err(refusal!(ADDRINUSE, "another ID has {theirs}"));
            }
        }
        Ok(())
    }

    pub(super) fn unbind(&mut self, key: IdKey) {
        let Some(port) = self.id(key).port.take() else { return };
        self.ports.remove(port, key);
        if self.id(key).stage == Stage::Listening {
            self.stop_listening(port);
        }
    }

    pub(super) fn set_option(
        &mut self,
        key: IdKey,
        level: u32,
        name: u32,
        value: &[u8],
    ) -> Result<()> {
        let wrong_len =
            |right| refusal!(INVAL, "optlen is {}, and this option has {right}", value.len());
        let byte = u8::read_from_bytes(value).map_err(|_| wrong_len("1 byte"));
        let flag =
            i32::read_from_bytes(value).map(|flag| flag != 0).map_err(|_| wrong_len("4 bytes"));
        let id = self.id(key);
        match (level, name) {
            (0, 0) => id.type_of_service = Some(byte?),
            (0, 1) => {
                let flag = flag?;
                require!(
                    (flag && id.stage != Stage::Listening) || id.stage == Stage::Idle,
                    "RDMA_OPTION_ID_REUSEADDR is set before rdma_listen, and cleared before the ID is bound"
                );
                id.reuses_address = flag;
            }
            (0, 2) => {
                require!(
                    matches!(id.stage, Stage::Idle | Stage::Bound),
                    "RDMA_OPTION_ID_AFONLY comes before rdma_listen or rdma_resolve_addr"
                );
                id.is_one_family = Some(flag?);
            }
            (0, 3) => {
                require!(
                    matches!(id.qp_type, qp_type::RC | qp_type::XRC_INITIATOR),
                    "RDMA_OPTION_ID_ACK_TIMEOUT is only for an ID of a reliable QP"
                );
                id.ack_timeout = Some(byte?);
            }
            (1, 1) => {
                let paths = <[FlaggedPath]>::ref_from_bytes(value)
                    .map_err(|_| wrong_len("72 bytes for each path"))?;
                let primary = paths.iter().find(|path| path.flags.get() == FlaggedPath::FLAGS);
                let mut path = primary
                    .ok_or_else(|| {
                        refusal!(INVAL, "no path has the flags GMP, PRIMARY and BIDIRECTIONAL")
                    })?
                    .record;
                let route = id.require(Stage::AddressResolved).and(id.placed())?.route;
                // A program may choose the way, but not pass for another port or partition.
                path.set_local_gid(route.local_gid).set_pkey(route.pkey);
                self.settle_path(key, Ok(path));
            }
            _ => {
                return Err(refusal!(
                    NOSYS,
                    "level is {level} and optname is {name}, which is no option"
                ));
            }
        }
        Ok(())
    }
}
