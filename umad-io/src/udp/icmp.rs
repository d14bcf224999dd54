//! What ICMP says of the packets that a socket sent.
//!
//! Linux queues each report, and also fails the socket's next call with its errno, whichever peer
//! that call is for.

use std::io;
use std::net::{IpAddr, UdpSocket};

use rdma_mad::{Route, Unreachable};
use rustix::io::Errno;

use super::sys::{self, Flag, Report};
use crate::Stats;
use crate::transport::Undelivered;

/// The most reports that are read at once.
const BATCH: usize = 64;

/// Starts the reports. An IPv6 socket needs both kinds, and an IPv4 socket refuses the second.
pub(super) fn subscribe(socket: &UdpSocket) {
    let _ = [Flag::ReportsV4, Flag::ReportsV6].map(|flag| sys::enable(socket, flag));
}

/// Whether `error` may be that of a report, and so say nothing of the call that it failed.
pub(super) fn may_be_report(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(
            Errno::CONNREFUSED
                | Errno::HOSTUNREACH
                | Errno::NETUNREACH
                | Errno::HOSTDOWN
                | Errno::NONET
                | Errno::ACCESS
                | Errno::MSGSIZE
                | Errno::PROTO
                | Errno::NOPROTOOPT
                | Errno::OPNOTSUPP
        )
    )
}

/// Makes a call on the socket, again if a report may be what failed it.
pub(super) fn despite_reports<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 0..3 {
        match call() {
            Err(error) if may_be_report(&error) => {}
            result => return result,
        }
    }
    call()
}

/// Reads a bounded number of reports, and says whether more may be waiting.
pub(super) fn read(
    socket: &UdpSocket,
    local: IpAddr,
    stats: &mut Stats,
    undelivered: &mut Undelivered,
) -> bool {
    for _ in 0..BATCH {
        let Ok(report) = sys::receive_report(socket) else { return false };
        let Some((report, why)) = report.and_then(|report| Some((report, cause(report)?))) else {
            continue;
        };
        stats.icmp_unreachable += 1;
        let mut route = Route::ip(local, report.peer.ip());
        route.scope_id = crate::source::scope_of(report.peer);
        undelivered.push(route, why);
    }
    true
}

fn cause(Report { origin, kind, code, .. }: Report) -> Option<Unreachable> {
    use libc::{SO_EE_ORIGIN_ICMP as V4, SO_EE_ORIGIN_ICMP6 as V6};
    match (origin, kind, code) {
        (V4, 3, 2 | 3) | (V6, 1, 4) => Some(Unreachable::Port),
        (V4, 3, 1 | 7 | 12) | (V6, 1, 3) => Some(Unreachable::Host),
        (V4, 3, 9 | 10 | 13) | (V6, 1, 1 | 5 | 6) => Some(Unreachable::Prohibited),
        // "Fragmentation needed" is of a data packet, since any link carries a MAD.
        (V4, 3, 4) => None,
        (V4, 3 | 11, _) | (V6, 1 | 3, _) => Some(Unreachable::Network),
        _ => None,
    }
}
