//! What keeps an endpoint answering while nobody waits, and stops it: a thread, or a tokio task.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::core::Core;
use super::notifier::Notifier;
use super::state::{EndpointState, Life};
use crate::driver::input::Batch;

pub(super) enum Next {
    Again,
    SleepUntil(Option<Instant>),
    Stop,
}

/// Dropping it stops the endpoint, so that happens also if its runtime shuts down.
pub(super) struct Worker {
    core: Arc<Core>,
    batch: Batch,
    /// Whether it was asked to close, and has waited for the peers as long as it should.
    has_closed: bool,
    /// Still set after a turn that panicked.
    is_in_turn: bool,
}

impl Worker {
    pub(super) fn new(core: Arc<Core>) -> Self {
        Self { core, batch: Batch::default(), has_closed: false, is_in_turn: false }
    }

    /// Receives a batch, serves it and the timers, and sends what is queued.
    pub(super) fn turn(&mut self) -> Next {
        // A child can inherit a tokio runtime and run it. The packets are still its parent's.
        if self.core.is_forked() {
            return Next::Stop;
        }
        self.is_in_turn = true;
        let began = Instant::now();
        let received = self.core.transport.receive(&mut self.batch);
        let (next, has_outgoing) = self.core.with(|state| {
            state.begin_turn(began);
            let processed = received.and_then(|()| state.backend.process(began, &self.batch));
            let processed = processed.inspect_err(|error| state.fail(error)).unwrap_or_default();
            if processed.has_shrunk {
                state.shrink();
            }
            let has_more_to_end = state.backend.continue_shutdown();
            state.take_events();
            let due = state.end_turn(began, self.batch.packets);
            if let Life::Closing(deadline) = state.life {
                let is_done = !has_more_to_end && state.backend.unanswered_disconnects() == 0;
                self.has_closed = is_done || deadline.is_some_and(|deadline| began >= deadline);
            }
            let next = if self.has_closed || matches!(state.life, Life::Failing(_)) {
                Next::Stop
            } else if processed.has_more || has_more_to_end {
                Next::Again
            } else {
                Next::SleepUntil(due)
            };
            (next, state.backend.has_outgoing())
        });
        if has_outgoing {
            self.core.send(self.core.transport.sender());
        }
        self.is_in_turn = false;
        next
    }

    fn fail(&self, error: &io::Error) {
        self.core.with(|state| state.fail(error));
    }

    /// Tells every peer that has not been told, without waiting for any.
    fn tell_the_rest(&self) {
        self.core.ending_command(None, |state| {
            state.stop_listening();
            state.backend.begin_shutdown(Duration::ZERO);
        });
        let mut has_more = true;
        while has_more {
            has_more = self.core.command(|state| state.backend.continue_shutdown());
            self.core.send(self.core.transport.sender());
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.core.is_forked() {
            return;
        }
        if !self.has_closed {
            self.fail(&io::Error::other("the endpoint's task was stopped: keep its runtime alive"));
        }
        if self.is_in_turn {
            // The transport may be what panicked, and a second panic would abort.
            self.core.transport.close();
        }
        self.tell_the_rest();
        // Whoever learns that the endpoint has stopped may bind its port at once.
        self.core.transport.close();
        self.core.with(announce_stop);
        let mut next = Some(0);
        while let Some(first) = next {
            next = self.core.with(|state| state.wake_from(first));
        }
    }
}

fn announce_stop(state: &mut EndpointState) {
    let unanswered = state.backend.unanswered_disconnects();
    if unanswered > 0 {
        tracing::warn!(unanswered, "the endpoint stopped before every disconnect was acknowledged");
    }
    state.backend.abandon_disconnects();
    state.life = match &state.life {
        Life::Failing(failure) => Life::Failed(failure.clone()),
        _ => Life::Closed(unanswered),
    };
    state.end_actions.helper = None;
}

/// Runs `worker` on a new thread. It sleeps until `input` or `woken` is readable.
pub(super) fn on_thread(
    mut worker: Worker,
    input: OwnedFd,
    woken: Notifier,
) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name("rdma-cep".into()).spawn(move || {
        loop {
            let deadline = match worker.turn() {
                Next::Stop => break,
                Next::Again => continue,
                Next::SleepUntil(deadline) => deadline,
            };
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let timeout = left.and_then(|left| Timespec::try_from(left).ok());
            let mut watched = [input.as_fd(), woken.as_fd()]
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            match poll(&mut watched, timeout.as_ref()) {
                Ok(_) if !watched[1].revents().is_empty() => woken.clear(),
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => worker.fail(&errno.into()),
            }
        }
        // This copy of the socket holds its port too.
        drop(input);
        drop(worker);
    })
}

/// The same, as a task of the current tokio runtime.
#[cfg(feature = "tokio")]
pub(super) fn on_tokio(worker: Worker, input: OwnedFd, woken: Notifier) -> io::Result<()> {
    use std::boxed::Box;
    use std::future::poll_fn;
    use std::pin::pin;
    use std::task::Poll;

    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;

    let runtime = tokio::runtime::Handle::try_current().map_err(io::Error::other)?;
    // A umad device that is removed reports an error, and never becomes readable.
    let interest = Interest::READABLE | Interest::ERROR;
    #[allow(deprecated, reason = "it is sound for an `OwnedFd`, and its successor is unsafe")]
    let [input, woken_fd] =
        [input, woken.as_fd().try_clone_to_owned()?].map(|fd| AsyncFd::with_interest(fd, interest));
    let (input, woken_fd) = (input?, woken_fd?);
    let mut timer = Box::pin(tokio::time::sleep_until(tokio::time::Instant::now()));
    // `input` holds the port too, so it is dropped first, wherever the task ends.
    let in_drop_order = (input, worker);
    runtime.spawn(async move {
        let mut owned = in_drop_order;
        let (input, worker) = &mut owned;
        loop {
            let deadline = match worker.turn() {
                Next::Stop => break,
                Next::Again => {
                    tokio::task::yield_now().await;
                    continue;
                }
                Next::SleepUntil(deadline) => deadline,
            };
            if let Some(deadline) = deadline {
                timer.as_mut().reset(deadline.into());
            }
            let mut readiness = [pin!(input.ready(interest)), pin!(woken_fd.ready(interest))];
            poll_fn(|context| {
                // Readiness is cleared before the turn that drains it, so none is lost.
                let [has_input, is_woken] = readiness.each_mut().map(|ready| {
                    ready.as_mut().poll(context).map_ok(|mut ready| ready.clear_ready())
                });
                if is_woken.is_ready() {
                    woken.clear();
                }
                if let (Poll::Ready(Err(error)), _) | (_, Poll::Ready(Err(error))) =
                    (&has_input, &is_woken)
                {
                    worker.fail(error);
                }
                let is_due = deadline.is_some() && timer.as_mut().poll(context).is_ready();
                if has_input.is_ready() || is_woken.is_ready() || is_due {
                    Poll::Ready(())
                } else {
                    Poll::Pending
                }
            })
            .await;
        }
    });
    Ok(())
}
