//! What must be done when a connection ends, before its peer is told: stopping its QP.
//!
//! That is a call into a device's driver, and may be slow. So it never runs under the endpoint's
//! lock, and never holds up the worker while the endpoint is open: if the application ends the
//! connection its own thread runs it, and if the peer does a helper thread.

use std::boxed::Box;
use std::collections::BTreeMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, OnceLock};

use super::sync::thread::{self, ThreadId};
use super::sync::{self, Mutex, mpsc};
use crate::{Cid, Outcome};

pub(super) struct EndAction {
    action: Mutex<Option<Box<dyn FnOnce() + Send>>>,
    /// The thread that has begun to run it.
    runner: OnceLock<ThreadId>,
}

impl EndAction {
    pub(super) fn new(action: impl FnOnce() + Send + 'static) -> Arc<Self> {
        Arc::new(Self { action: Mutex::new(Some(Box::new(action))), runner: OnceLock::new() })
    }

    /// Runs the action, unless it has run. If another thread is running it, this waits for that,
    /// because the application may destroy the QP as soon as it has dropped the connection.
    pub(super) fn run(&self) {
        let thread = thread::current().id();
        // The action may itself disconnect or drop its connection, which leads back here.
        if self.runner.get() == Some(&thread) {
            return;
        }
        let mut action = sync::lock(&self.action);
        if let Some(action) = action.take() {
            self.runner.get_or_init(|| thread);
            if panic::catch_unwind(AssertUnwindSafe(action)).is_err() {
                tracing::warn!("an `on_end` action panicked, and its connection ends all the same");
            }
        }
    }

    /// Makes sure that the action is not running on another thread, and never will.
    pub(super) fn discard(&self) {
        if self.runner.get() != Some(&thread::current().id()) {
            *sync::lock(&self.action) = None;
        }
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
