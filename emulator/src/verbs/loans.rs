//! The server's side of the direct path: closing a loan, whatever its borrower is doing.

use std::rc::Rc;

use rdma_cep::Qpn;
use rustc_hash::FxHashMap;

use super::rings::RingMemory;
use crate::abi::loan::Loan;
use crate::abi::protocol::ChannelKey;
use crate::abi::ring::{Arming, Holder, Index};
use crate::memory::{System, ThreadState};

/// The server pauses this often for a borrower before it looks at the borrower's thread.
const QUICK_PAUSES: u32 = 16;
/// A copy takes microseconds, so a thread that has run through this many pauses, or two seconds, is
/// busy with something else, such as a signal handler.
const MAX_PAUSES: u32 = 20_000;

/// A QP that is lent. It keeps each ring that its borrower may touch.
pub(super) struct Lent {
    pub(super) peer: Qpn,
    /// The contexts of the QP and of its peer.
    pub(super) contexts: [ChannelKey; 2],
    pub(super) sends: Rc<RingMemory>,
    pub(super) own_cq: Rc<RingMemory>,
    pub(super) receives: Rc<RingMemory>,
    pub(super) peer_cq: Rc<RingMemory>,
    /// Whether the borrower has lost the peer's receive queue before it could deliver.
    pub(super) is_undone: bool,
    /// Whether the copy has been blanked, and the borrower seen outside it.
    pub(super) is_revoked: bool,
}

/// Where a closed loan's borrower is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Borrower {
    /// It has given the loan back.
    Returned,
    /// It is stopped in the middle of a message. It can no longer touch the peer, but the QP's own
    /// queues are its own until it goes on.
    Away,
    /// It has ended in the middle of a message, which may or may not have arrived.
    Dead,
}

impl Lent {
    pub(super) fn loan(&self) -> &Loan {
        self.sends.work().loan
    }

    /// Closes the loan. Afterwards the borrower changes nothing of the peer's.
    fn close(&mut self, qpn: Qpn, system: &mut dyn System) -> Borrower {
        self.loan().close();
        let mut state = ThreadState::Running;
        for pauses in 0..MAX_PAUSES {
            let Some(thread) = self.loan().borrower() else { return Borrower::Returned };
            if pauses >= QUICK_PAUSES || self.is_revoked {
                self.loan().revoke();
                state = system.state_of(thread);
                if state != ThreadState::Running || self.is_revoked {
                    break;
                }
            }
            system.pause(pauses);
        }
        self.is_revoked = true;
        self.take_indexes_back(qpn);
        // The thread may have given the loan back just before it ended.
        match (self.loan().borrower(), state) {
            (None, _) => Borrower::Returned,
            (Some(_), ThreadState::Gone) => {
                self.own_cq.completions().header.producer.release(Holder::Requester(qpn.get()));
                Borrower::Dead
            }
            (Some(_), _) => Borrower::Away,
        }
    }

    /// A borrower takes the receive queue first, and on a failure lets go of it last. So one that
    /// holds only the CQ has consumed its receive, and its completion is published for it.
    fn take_indexes_back(&mut self, qpn: Qpn) {
        let (holder, cq) = (Holder::Sender(qpn.get()), self.peer_cq.completions());
        let holds_cq = cq.header.producer.mark().holder == Some(holder);
        self.is_undone |= self.receives.work().header.consumer.release(holder);
        if self.is_undone {
            cq.header.producer.release(holder);
        } else if holds_cq {
            cq.produce(holder, Arming::needed_by(self.loan().is_solicited.get() != 0));
        } else if cq.header.producer.mark().holder == Some(holder) {
            // The borrower has moved on between the two looks.
            self.take_indexes_back(qpn);
        }
    }
}

/// The QPs that are lent, and the system that their borrowers run on.
pub(super) struct Loans {
    pub(super) all: FxHashMap<Qpn, Lent>,
    /// Loans that were closed to get at an index, and whose counts have yet to be taken.
    pub(super) evicted: Vec<Qpn>,
    pub(super) system: Box<dyn System>,
}

impl Loans {
    pub(super) fn new(system: Box<dyn System>) -> Self {
        Self { all: FxHashMap::default(), evicted: Vec::new(), system }
    }

    /// Closes the loan of a QP, if it has one.
    pub(super) fn close(&mut self, qpn: Qpn) -> Option<Borrower> {
        Some(self.all.get_mut(&qpn)?.close(qpn, &mut *self.system))
    }

    /// Takes an index for the server. It fails only for a CQ whose own process is stopped while it
    /// writes an entry, or whose program keeps scribbling on it.
    pub(super) fn seize(&mut self, index: &Index) -> bool {
        for pauses in 0..2 * QUICK_PAUSES {
            let Err(holder) = index.hold(Holder::Server) else { return true };
            let lent = match holder {
                Holder::Requester(qpn) | Holder::Sender(qpn) => Some(Qpn::masked(qpn)),
                Holder::Server => None,
            };
            match lent.filter(|qpn| self.all.contains_key(qpn)) {
                Some(qpn) if pauses < QUICK_PAUSES && self.all[&qpn].loan().is_open() => {
                    self.system.pause(pauses)
                }
                Some(qpn) => {
                    self.evicted.push(qpn);
                    if self.close(qpn) == Some(Borrower::Away)
                        && matches!(holder, Holder::Requester(_))
                    {
                        return false;
                    }
                }
                // The program has written this itself.
                None => _ = index.release(holder),
            }
        }
        false
    }
}
