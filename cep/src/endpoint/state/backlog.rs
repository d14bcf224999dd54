//! A listener's requests that nobody has taken.

use std::collections::VecDeque;

use crate::Cid;
use crate::endpoint::waiters::Waiters;

#[derive(Default)]
pub(super) struct Backlog {
    /// They are in the order of their cids, which is that of their ages.
    requests: VecDeque<Cid>,
    /// The waits for a request.
    pub(super) waiters: Waiters,
}

impl Backlog {
    pub(super) fn insert(&mut self, cid: Cid) {
        match self.requests.back() {
            // The socket CM's peers may send their requests in another order than they connected in.
            Some(&newest) if cid < newest => {
                self.requests.insert(self.requests.partition_point(|&other| other < cid), cid)
            }
            _ => self.requests.push_back(cid),
        }
    }

    /// Says whether `cid` was there.
    pub(super) fn remove(&mut self, cid: Cid) -> bool {
        self.requests.binary_search(&cid).is_ok_and(|at| self.requests.remove(at).is_some())
    }

    pub(super) fn pop_oldest(&mut self) -> Option<Cid> {
        self.requests.pop_front()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub(super) fn shrink(&mut self) {
        self.requests.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use core::{array, iter};

    use super::*;
    use crate::values::cid::{Serials, Slot};

    #[test]
    fn requests_are_found_and_taken_by_age_in_whatever_order_they_came() {
        let (mut serials, mut backlog) = (Serials::default(), Backlog::default());
        let [a, b, c, d] = array::from_fn(|_| Cid { serial: serials.next(), slot: Slot::new(0) });
        for cid in [c, d, a, b] {
            backlog.insert(cid);
        }
        assert!(backlog.remove(b) && !backlog.remove(b));
        assert!(iter::from_fn(|| backlog.pop_oldest()).eq([a, c, d]));
    }
}
