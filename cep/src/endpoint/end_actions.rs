//! What must be done when a connection ends, before its peer is told: stopping its QP.
//!
//! That is a call into a device's driver, and may be slow. So it never runs under the endpoint's
//! lock, and never holds up the worker while the endpoint is open: if the application ends the
//! connection its own thread runs it, and if the peer does a helper thread.

use std::boxed::Box;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::sync::{self, Mutex, mpsc};
use crate::{Cid, Outcome};

pub(super) struct EndAction(Mutex<Option<Box<dyn FnOnce() + Send>>>);

impl EndAction {
    pub(super) fn new(action: impl FnOnce() + Send + 'static) -> Arc<Self> {
        Arc::new(Self(Mutex::new(Some(Box::new(action)))))
    }

    /// Runs it, unless it has run. If another thread is running it, this waits for that, because
    /// the application may destroy the QP as soon as it has dropped the connection.
    pub(super) fn run(&self) {
        let mut action = sync::lock(&self.0);
        if let Some(action) = action.take() {
            action();
        }
    }

    /// Makes sure that it is not running, and never will.
    pub(super) fn discard(&self) {
        *sync::lock(&self.0) = None;
    }
}

/// Invariant: an action stays here until it has finished.
#[derive(Default)]
pub(super) struct EndActions {
    by_cid: BTreeMap<Cid, Arc<EndAction>>,
    /// The way to the helper thread, which starts with the first action.
    pub(super) helper: Option<mpsc::Sender<(Cid, Outcome)>>,
}

impl EndActions {
    /// Gives the action that this one replaces.
    pub(super) fn set(&mut self, cid: Cid, action: Arc<EndAction>) -> Option<Arc<EndAction>> {
        self.by_cid.insert(cid, action)
    }

    /// The unfinished action of `cid`, or with `None` that of any connection.
    pub(super) fn unfinished(&self, cid: Option<Cid>) -> Option<(Cid, Arc<EndAction>)> {
        let (&cid, action) = match cid {
            Some(cid) => self.by_cid.get_key_value(&cid),
            None => self.by_cid.first_key_value(),
        }?;
        Some((cid, Arc::clone(action)))
    }

    pub(super) fn note_finished(&mut self, cid: Cid, action: &Arc<EndAction>) {
        if self.by_cid.get(&cid).is_some_and(|current| Arc::ptr_eq(current, action)) {
            self.by_cid.remove(&cid);
        }
    }

    /// Hands the end of a connection to the helper, if it has an action to run first.
    pub(super) fn defers(&self, cid: Cid, outcome: Outcome) -> bool {
        self.by_cid.contains_key(&cid)
            && self.helper.as_ref().is_some_and(|helper| helper.send((cid, outcome)).is_ok())
    }
}
