//! What Linux would hold against a connection's messages, in words.

use std::net::IpAddr;

use rdma_cep::mad::linux::{self, Checksums, Fate, Objection};
use rdma_cep::mad::roce::FrameError;
use rdma_cep::mad::{Lid, Mad, QKey, Req};

use super::finding::{Fault, Finding};
use crate::capture::{Address, Carrier, Item, Link, Seen};

/// `what` is the packet or the message, as in "this request".
pub(super) fn finding(what: &str, objection: Objection) -> Finding {
    let (fault, deed) = match objection.fate() {
        Fate::Dropped => (Fault::LinuxWouldDrop, format!("drop {what} in silence")),
        Fate::Refused(reason) => {
            (Fault::LinuxWouldRefuse, format!("refuse {what} with REJ {}", reason.get()))
        }
        Fate::Misdirected => (Fault::ReplyGoesElsewhere, "send its reply to the local GID".into()),
    };
    Finding { fault, words: format!("Linux would {deed}: {objection}.") }
}

/// The faults of a request from `source` to `destination`, in the order in which Linux checks.
pub fn between(source: IpAddr, destination: IpAddr, request: &Mad) -> Vec<Finding> {
    if has_lids(request) {
        return Vec::new();
    }
    against(source, destination, request)
}

fn against(source: IpAddr, destination: IpAddr, request: &Mad) -> Vec<Finding> {
    let objections = linux::against_request(source, destination, request);
    objections.map(|objection| finding("this request", objection)).collect()
}

fn has_lids(request: &Mad) -> bool {
    let is_unicast = |lid: Lid| (1..0xc000).contains(&lid.get());
    let path = request.get().map(Req::primary_path);
    path.is_some_and(|path| is_unicast(path.local_lid()) && is_unicast(path.remote_lid()))
}

/// Whether a request is on RoCEv2. A recording of InfiniBand as IP packets only seems to be: it has
/// `fe80::LID` or GIDs for addresses.
pub(super) fn is_roce_v2(item: &Item<'_>, seen: &Seen<'_>) -> bool {
    let is_ipv6 = matches!(item.source, Address::Ip(IpAddr::V6(_)));
    seen.carrier == Carrier::RoceV2 && !(has_lids(seen.mad) && (is_ipv6 || seen.frame.is_none()))
}

pub(super) fn request(item: &Item<'_>, seen: &Seen<'_>) -> Vec<Finding> {
    match (item.source, item.destination) {
        (Address::Ip(source), Address::Ip(destination)) if is_roce_v2(item, seen) => {
            against(source, destination, seen.mad)
        }
        _ => Vec::new(),
    }
}

/// What Linux would hold against the headers of an IP packet, if the capture has those. A checksum
/// comes last, since the capture may be what is wrong about it.
pub(super) fn headers(link: Link, packet: &[u8]) -> Option<Objection> {
    let check = || {
        if let Some(ether_type) = link.ether_type {
            linux::check_ether_type(ether_type, packet)?;
        }
        linux::check_headers(packet, Checksums::Skip)?;
        linux::check_headers(packet, Checksums::Test).map(drop)
    };
    // The user may have named another port for RoCEv2.
    let is_real = |it: &Objection| !matches!(it, Objection::Frame(FrameError::Port(_)));
    if packet.is_empty() { None } else { check().err().filter(is_real) }
}

/// The same for a whole CM message, but for its ICRC.
pub(super) fn packet(item: &Item<'_>, seen: &Seen<'_>) -> Option<Objection> {
    let qkey = seen.frame.filter(|_| seen.carrier == Carrier::RoceV2)?.qkey();
    let wrong_qkey = (qkey != QKey::MANAGEMENT).then_some(FrameError::QKey(qkey).into());
    wrong_qkey.or_else(|| headers(item.link, item.ip_packet))
}

pub(super) fn is_checksum(objection: &Objection) -> bool {
    matches!(objection, Objection::IpChecksum { .. } | Objection::UdpChecksum { .. })
}
