//! What the handles and the worker share.
//!
//! There are two locks. The state's is held only for work in memory. The [`SharedTransport`]'s is held for
//! I/O, and may be taken first, but never second. Wakers and end actions run under neither.
//!
//! A forked child has a copy of all this, but no worker, and the locks may be held by threads that
//! it lacks. So a child takes neither lock: its calls fail, and its drops do nothing.

use std::boxed::Box;
use std::mem;
use std::sync::Arc;
use std::task::Waker;

use umad_io::Transport;

use super::backend::Backend;
use super::end_actions::EndAction;
use super::error::Error;
use super::shared_transport::{Sender, SharedTransport};
use super::state::{EndpointState, Life};
use super::sync::{self, Mutex, mpsc, thread};
use crate::{CallError, Cid, Outcome};

pub(super) struct Core {
    state: Mutex<EndpointState>,
    pub(super) transport: SharedTransport,
    opened_in: forkguard::Guard,
}

impl Core {
    /// `worker` makes the worker take a turn.
    pub(super) fn new(
        backend: Box<dyn Backend>,
        transport: Option<Box<dyn Transport>>,
        worker: Waker,
    ) -> Arc<Self> {
        let state = Mutex::new(EndpointState::new(backend, worker));
        Arc::new(Self {
            state,
            transport: SharedTransport::new(transport),
            opened_in: forkguard::new(),
        })
    }

    /// Whether this process is a child of the one that opened the endpoint.
    pub(super) fn is_forked(&self) -> bool {
        self.opened_in.clone().detected_fork()
    }

    /// The way in for every call of the application that can fail.
    pub(super) fn own(&self) -> Result<&Self, Error> {
        if self.is_forked() { Err(Error::Forked) } else { Ok(self) }
    }

    /// Asks the backend something.
    pub(super) fn query<T>(
        &self,
        ask: impl FnOnce(&dyn Backend) -> Result<T, CallError>,
    ) -> Result<T, Error> {
        Ok(self.own()?.with(|state| ask(&*state.backend))?)
    }

    /// Runs `work` under the state's lock, then wakes whoever it concerns.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut EndpointState) -> T) -> T {
        let mut state = sync::lock(&self.state);
        let result = work(&mut state);
        if !state.wakeups.is_empty() {
            let wakeups = mem::take(&mut state.wakeups);
            drop(state);
            wakeups.deliver();
        }
        result
    }

    /// Runs `work` that may call the backend, and sends its messages. If the worker is busy, or the
    /// transport in use, the worker sends them, so a burst of calls shares one batch.
    pub(super) fn command<T>(&self, work: impl FnOnce(&mut EndpointState) -> T) -> T {
        let (result, must_send) = self.with(|state| {
            let now = state.begin_command();
            let result = work(state);
            state.take_events();
            let must_send = state.caller_sends(now);
            state.wake_worker_if_needed();
            (result, must_send)
        });
        if must_send {
            match self.transport.try_sender() {
                Some(sender) => self.send(sender),
                None => self.with(EndpointState::wake_worker),
            }
        }
        result
    }

    /// Sends all that the backend has queued.
    pub(super) fn send(&self, mut sender: Sender<'_>) {
        sender.load(sync::lock(&self.state).backend.take_outgoing());
        if let Err(error) = sender.send() {
            self.with(|state| state.fail(&error));
        }
    }

    /// Runs a command that ends the connection `cid`, or with `None` all of them. The end actions
    /// run first, on this thread.
    pub(super) fn ending_command(&self, cid: Option<Cid>, work: impl Fn(&mut EndpointState)) {
        if self.is_forked() {
            return;
        }
        let work_unless_unfinished = |state: &mut EndpointState| {
            let unfinished = state.end_actions.unfinished(cid);
            if unfinished.is_none() {
                work(state);
            }
            unfinished
        };
        while let Some((cid, action)) = self.command(work_unless_unfinished) {
            action.run();
            self.with(|state| state.end_actions.note_finished(cid, &action));
        }
    }

    /// Gives `cid` an end action in place of any other, or runs it now if that is too late.
    pub(super) fn on_end(self: &Arc<Self>, cid: Cid, action: impl FnOnce() + Send + 'static) {
        if self.is_forked() {
            return;
        }
        let action = EndAction::new(action);
        let replaced = self.with(|state| {
            let is_up = state.progress(cid).is_some_and(|progress| progress.outcome.is_none());
            (is_up && matches!(state.life, Life::Open)).then(|| {
                if state.end_actions.helper.is_none() {
                    state.end_actions.helper = self.start_helper();
                }
                state.end_actions.set(cid, Arc::clone(&action))
            })
        });
        match replaced {
            Some(replaced) => replaced.iter().for_each(|replaced| replaced.discard()),
            None => action.run(),
        }
    }

    /// The thread ends when the endpoint stops, and drops the sender.
    fn start_helper(self: &Arc<Self>) -> Option<mpsc::Sender<(Cid, Outcome)>> {
        let ((sender, ended), core) = (mpsc::channel(), Arc::clone(self));
        let started = thread::Builder::new().name("rdma-cep-qp".into()).spawn(move || {
            while let Ok((cid, outcome)) = ended.recv() {
                core.ending_command(Some(cid), |state| state.end(cid, outcome));
            }
        });
        if let Err(error) = &started {
            tracing::warn!(%error, "no thread to stop QPs: each stops when its connection is dropped");
        }
        started.ok().map(|_| sender)
    }
}
