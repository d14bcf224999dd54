//! What Linux would hold against a RoCEv2 request.

use std::net::IpAddr;

use rdma_cep::mad::roce::Frame;
use rdma_cep::mad::{Gid, IpCmError, Lid, Mad, PKey, QKey, Req};

use super::finding::Finding;
use crate::capture::{Address, Carrier, Item, Seen};

pub(super) fn request(item: &Item<'_>, seen: &Seen<'_>) -> Vec<Finding> {
    match (seen.carrier, seen.mad.requested_service(), item.source, item.destination) {
        (Carrier::RoceV2, Some(_), Address::Ip(source), Address::Ip(destination)) => {
            between(source, destination, seen.mad, seen.frame)
        }
        _ => Vec::new(),
    }
}

/// The faults of a request from `source` to `destination`, in the order in which Linux checks.
pub fn between(
    source: IpAddr,
    destination: IpAddr,
    mad: &Mad,
    frame: Option<&Frame>,
) -> Vec<Finding> {
    let (qkey, pkey) = frame.map_or((QKey::MANAGEMENT, PKey::DEFAULT), |it| (it.qkey(), it.pkey()));
    // A recording of InfiniBand as IP packets has `fe80::LID` or GIDs for addresses.
    let is_unicast = |lid: Lid| (1..0xc000).contains(&lid.get());
    let lids = mad
        .get()
        .map(|req: &Req| [req.primary_path().local_lid(), req.primary_path().remote_lid()]);
    if lids.is_some_and(|lids| lids.into_iter().all(is_unicast))
        && (source.is_ipv6() || frame.is_none())
    {
        return Vec::new();
    }
    let mut faults = Vec::new();
    let mut fault = |holds: bool, reason: Option<u16>, why: &dyn Fn() -> String| {
        let (name, fate) = match reason {
            Some(reason) => {
                ("linux_would_refuse", format!("refuse this request with REJ {reason}"))
            }
            None => ("linux_would_drop", "drop this request in silence".into()),
        };
        faults.extend(
            holds.then(|| Finding { name, words: format!("Linux would {fate}: {}.", why()) }),
        );
    };
    let foreign = |pkey: PKey| !pkey.same_partition(PKey::DEFAULT);

    fault(qkey != QKey::MANAGEMENT, None, &|| {
        format!("its Q_Key is {}, not {}", qkey, QKey::MANAGEMENT)
    });
    fault(foreign(pkey), None, &|| format!("the packet's P_Key is {}, not 0xffff", pkey));
    if let Some(req) = mad.get::<Req>() {
        let (local, remote) = (req.primary_path().local_gid(), req.primary_path().remote_gid());
        fault(foreign(req.pkey()), Some(12), &|| {
            format!("its P_Key is {}, not 0xffff", req.pkey())
        });
        fault(remote != Gid::from(destination), Some(12), &|| {
            format!("its remote GID is {remote}, not {}", Gid::from(destination))
        });
        let mixed = local.ip().is_ipv4() != remote.ip().is_ipv4();
        fault(mixed, Some(12), &|| {
            format!("its GIDs {local} and {remote} are of different IP versions")
        });
        fault(req.alternate_path().is_some(), Some(18), &|| {
            "RoCE has no alternate paths, so its local LID must be 0".into()
        });
        fault(req.qp_type().is_none(), Some(28), &|| {
            "its transport type is not RC, UC or XRC".into()
        });
    }
    match mad.ip_pdata() {
        Err(IpCmError::NotIpRequest) => {}
        Err(error) => fault(true, Some(28), &|| error.to_string()),
        Ok((header, _)) => {
            let (from, to) = (header.source().ip(), header.destination());
            // A packet that is itself on loopback was not meant for Linux.
            let unusable = |ip: IpAddr| {
                ip.is_unspecified()
                    || ip.is_multicast()
                    || ip == IpAddr::from([255; 4])
                    || (ip.is_loopback() && ip != source)
            };
            fault(unusable(from), Some(28), &|| {
                format!("its IP CM header names the source {from}, which no peer can have")
            });
            fault(to != destination, Some(28), &|| {
                format!("its IP CM header asks for {to}, and the packet goes to {destination}")
            });
        }
    }
    if let Some(local) = mad
        .get::<Req>()
        .map(|req| req.primary_path().local_gid())
        .filter(|gid| *gid != Gid::from(source))
    {
        let words = format!(
            "Linux would send its reply to the local GID {local}, not to the packet's source {source}."
        );
        faults.push(Finding { name: "reply_goes_elsewhere", words });
    }
    faults
}
