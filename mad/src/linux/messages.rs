//! The tests of Linux's CM, and of the QP that it then brings up.

use core::net::IpAddr;

use super::objection::{MAX_READS, Objection};
use super::packet::can_be_peer;
use crate::{Gid, IpCmError, Mad, PKey, Rep, Req};

/// All that Linux holds against a REQ or a SIDR_REQ from `source` to `destination`. The first decides
/// what it does.
pub fn against_request(
    source: IpAddr,
    destination: IpAddr,
    request: &Mad,
) -> impl Iterator<Item = Objection> + use<> {
    let req = request.get::<Req>();
    let of_path = req.map(|req| against_path(req, destination.into())).unwrap_or_default();
    let of_header = match request.ip_pdata() {
        Err(IpCmError::NotIpRequest) => [None; 2],
        Err(error) => [Some(Objection::IpCm(error)), None],
        Ok((header, _)) => {
            let (from, found) = (header.source().ip(), header.destination());
            let wrong_end = Objection::IpCmDestination { found, expected: destination };
            [
                (!can_be_peer(from, from == source)).then_some(Objection::IpCmSource(from)),
                (found != destination).then_some(wrong_end),
            ]
        }
    };
    let local = req.map(|req| req.primary_path().local_gid());
    let elsewhere = local.filter(|gid| *gid != Gid::from(source));
    let elsewhere = elsewhere.map(|found| Objection::LocalGid { found, sender: source });
    of_path.into_iter().chain(of_header).chain([elsewhere]).flatten()
}

fn against_path(req: &Req, own: Gid) -> [Option<Objection>; 5] {
    let (local, remote) = (req.primary_path().local_gid(), req.primary_path().remote_gid());
    let is_mixed = local.ip().is_ipv4() != remote.ip().is_ipv4();
    [
        (!req.pkey().same_partition(PKey::DEFAULT)).then_some(Objection::RequestPKey(req.pkey())),
        (remote != own).then_some(Objection::RemoteGid { found: remote, expected: own }),
        is_mixed.then_some(Objection::MixedGids { local, remote }),
        req.alternate_path().map(|_| Objection::AlternatePath),
        req.qp_type().is_none().then_some(Objection::TransportType),
    ]
}

/// What Linux holds against the answer `rep` to its REQ, whose initiator depth was `asked`. It gives the REP's depths to its QP as they
/// are, so it takes more than it asked for, but only as much as a QP can have.
pub fn against_reply(asked: u8, rep: &Rep) -> Option<Objection> {
    let found = rep.responder_resources();
    (found > asked.max(MAX_READS)).then_some(Objection::ResponderResources { found, asked })
}
