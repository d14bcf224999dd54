//! Events.

use core::ffi::c_int;

use rdma_cep::{Cid, DisconnectReason, EventKind, Outcome};

use crate::handle::{enter, rcep_manager};
use crate::pointers::{Growable, Output};
use crate::types::rcep_cid;

/// A request reached a listener. Call `rcep_accept` or `rcep_reject`.
pub const RCEP_EVENT_REQUEST: u32 = 1;
/// The peer accepted. Ready the QP and call `rcep_confirm`, or call `rcep_reject`.
pub const RCEP_EVENT_REPLY: u32 = 2;
/// The connection is up.
pub const RCEP_EVENT_ESTABLISHED: u32 = 3;
/// The final event, of which each connection has exactly one. Call `rcep_destroy`.
pub const RCEP_EVENT_ENDED: u32 = 4;
/// After the end, if the cid is still held: no packet is left, so the QP may be used again.
pub const RCEP_EVENT_TIMEWAIT_EXIT: u32 = 5;
/// A look-up reached a listener. Call `rcep_answer` or `rcep_refuse_lookup`.
pub const RCEP_EVENT_LOOKUP: u32 = 6;

/// One side disconnected.
pub const RCEP_OUTCOME_DISCONNECTED: u32 = 1;
/// The peer's application refused. Its private data can be read.
pub const RCEP_OUTCOME_REJECTED: u32 = 2;
/// The peer's CM refused, as with reason 8 when nothing listens.
pub const RCEP_OUTCOME_REFUSED: u32 = 3;
/// The peer answered none of the retries.
pub const RCEP_OUTCOME_UNREACHABLE: u32 = 4;
/// `timeout_ms` passed.
pub const RCEP_OUTCOME_TIMED_OUT: u32 = 5;
/// We rejected or withdrew.
pub const RCEP_OUTCOME_CANCELLED: u32 = 6;
/// The subnet administrator gave no path.
pub const RCEP_OUTCOME_NO_PATH: u32 = 7;
/// The look-up has found its service. Call `rcep_get_answer`.
pub const RCEP_OUTCOME_RESOLVED: u32 = 8;
/// The look-up was refused.
pub const RCEP_OUTCOME_UNRESOLVED: u32 = 9;

/// The peer disconnected.
pub const RCEP_WHY_PEER: u32 = 1;
/// We disconnected, and the peer answered.
pub const RCEP_WHY_US: u32 = 2;
/// We disconnected, and the peer never answered.
pub const RCEP_WHY_NO_ANSWER: u32 = 3;
/// The peer offered its QP again, as after a reboot, so it has forgotten the connection.
pub const RCEP_WHY_STALE: u32 = 4;
/// The peer stopped answering the keepalive.
pub const RCEP_WHY_KEEPALIVE: u32 = 5;

/// Something happened to a connection. Later releases may add kinds and outcomes.
#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct rcep_event {
    /// The connection. For a request, it is a new one.
    pub cid: rcep_cid,
    /// The listener that took its request, or 0 if we connected.
    pub listener: rcep_cid,
    /// One of `RCEP_EVENT_`.
    pub kind: u32,
    /// If it ended, one of `RCEP_OUTCOME_`.
    pub outcome: u16,
    /// If the peer's REJ ended it, the reason. For a look-up that was refused, the status.
    pub reject_reason: u16,
    /// If it ended as disconnected, one of `RCEP_WHY_`.
    pub why: u32,
    /// Always 0.
    pub reserved: u32,
}

impl Growable for rcep_event {
    const LEAST: usize = 24;
}

fn number_of(outcome: Outcome) -> u32 {
    match outcome {
        Outcome::Disconnected => RCEP_OUTCOME_DISCONNECTED,
        Outcome::Rejected => RCEP_OUTCOME_REJECTED,
        Outcome::Refused(_) => RCEP_OUTCOME_REFUSED,
        Outcome::TimedOut => RCEP_OUTCOME_TIMED_OUT,
        Outcome::Cancelled => RCEP_OUTCOME_CANCELLED,
        Outcome::NoPath(_) => RCEP_OUTCOME_NO_PATH,
        Outcome::Resolved => RCEP_OUTCOME_RESOLVED,
        Outcome::Unresolved(_) => RCEP_OUTCOME_UNRESOLVED,
        _ => RCEP_OUTCOME_UNREACHABLE,
    }
}

fn reason_of(outcome: Outcome) -> u16 {
    match outcome {
        Outcome::Unresolved(status) => status.get().into(),
        _ => outcome.reject_reason().map_or(0, |reason| reason.get()),
    }
}

fn number_of_why(why: DisconnectReason) -> u32 {
    match why {
        DisconnectReason::ByPeer => RCEP_WHY_PEER,
        DisconnectReason::ByUs => RCEP_WHY_US,
        DisconnectReason::Stale => RCEP_WHY_STALE,
        DisconnectReason::Keepalive => RCEP_WHY_KEEPALIVE,
        _ => RCEP_WHY_NO_ANSWER,
    }
}

/// Gives 1 and the next event, or 0 if there is none. `size` is `sizeof *event`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rcep_poll_event(
    manager: *mut rcep_manager,
    event: *mut rcep_event,
    size: usize,
) -> c_int {
    let give = |it: &mut rcep_manager, output: Output| {
        while let Some(event) = it.manager().poll_event() {
            let (kind, outcome) = match event.kind {
                EventKind::Request => (RCEP_EVENT_REQUEST, None),
                EventKind::Lookup => (RCEP_EVENT_LOOKUP, None),
                EventKind::Reply => (RCEP_EVENT_REPLY, None),
                EventKind::Established => (RCEP_EVENT_ESTABLISHED, None),
                EventKind::Ended(outcome) => (RCEP_EVENT_ENDED, Some(outcome)),
                EventKind::TimewaitExit => (RCEP_EVENT_TIMEWAIT_EXIT, None),
                _ => continue,
            };
            let why = it.manager().disconnect_reason(event.cid)?;
            output.put(&rcep_event {
                cid: event.cid.to_bits(),
                listener: event.listener.map_or(0, Cid::to_bits),
                kind,
                outcome: outcome.map_or(0, number_of) as u16,
                reject_reason: outcome.map_or(0, reason_of),
                why: why
                    .filter(|_| outcome == Some(Outcome::Disconnected))
                    .map_or(0, number_of_why),
                reserved: 0,
            });
            return Ok(1);
        }
        Ok(0)
    };
    // SAFETY: as the header demands.
    unsafe { enter(manager, |it| give(it, Output::new(event, size, rcep_event::LEAST)?)) }
}
