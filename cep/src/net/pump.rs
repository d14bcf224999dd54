//! What keeps an endpoint answering while nobody waits: a thread, or a tokio task.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::shared::Shared;

enum Next {
    Again,
    SleepUntil(Option<Instant>),
    Stop,
}

/// Tells the waiters if it is dropped early, as when its runtime shuts down.
struct Pump(Arc<Shared>);

impl Pump {
    /// Copies of the descriptors to sleep on, so that sleeping needs no lock.
    fn descriptors(&self) -> io::Result<[OwnedFd; 2]> {
        let engine = self.0.with(|hub| hub.engine.fd().try_clone_to_owned())?;
        Ok([engine, self.0.kick.as_fd().try_clone_to_owned()?])
    }

    fn turn(&self) -> Next {
        self.0.with(|hub| {
            let busy = hub.is_running()
                && hub.engine.process().inspect_err(|error| hub.die(error)).unwrap_or(false);
            hub.settle();
            hub.pump_due = hub.deadline();
            match (hub.is_running(), busy) {
                (false, _) => Next::Stop,
                (true, true) => Next::Again,
                (true, false) => Next::SleepUntil(hub.pump_due),
            }
        })
    }

    fn die(&self, error: &io::Error) {
        self.0.with(|hub| hub.die(error));
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        self.die(&io::Error::other("the endpoint's task was stopped: keep its runtime alive"));
    }
}

pub(super) fn on_thread(shared: Arc<Shared>) -> io::Result<JoinHandle<()>> {
    let pump = Pump(shared);
    let descriptors = pump.descriptors()?;
    thread::Builder::new().name("rdma-cep".into()).spawn(move || {
        loop {
            let deadline = match pump.turn() {
                Next::Stop => return,
                Next::Again => {
                    // Under a flood, let the application's threads have the lock too.
                    thread::yield_now();
                    continue;
                }
                Next::SleepUntil(deadline) => deadline,
            };
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let timeout = left.and_then(|left| Timespec::try_from(left).ok());
            let mut watched = descriptors.each_ref().map(|fd| PollFd::new(fd, PollFlags::IN));
            match poll(&mut watched, timeout.as_ref()) {
                Ok(_) if !watched[1].revents().is_empty() => pump.0.kick.clear(),
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => pump.die(&errno.into()),
            }
        }
    })
}

#[cfg(feature = "tokio")]
pub(super) fn on_tokio(shared: Arc<Shared>) -> io::Result<()> {
    use std::boxed::Box;
    use std::future::poll_fn;
    use std::pin::pin;
    use std::task::Poll;

    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;

    let runtime = tokio::runtime::Handle::try_current().map_err(io::Error::other)?;
    let pump = Pump(shared);
    // A umad device that is removed reports an error, and never becomes readable.
    let interest = Interest::READABLE | Interest::ERROR;
    #[allow(deprecated, reason = "it is sound for an `OwnedFd`, and its successor is unsafe")]
    let [engine, kick] = pump.descriptors()?.map(|fd| AsyncFd::with_interest(fd, interest));
    let (engine, kick) = (engine?, kick?);
    let mut timer = Box::pin(tokio::time::sleep_until(tokio::time::Instant::now()));
    runtime.spawn(async move {
        loop {
            let deadline = match pump.turn() {
                Next::Stop => return,
                Next::Again => {
                    tokio::task::yield_now().await;
                    continue;
                }
                Next::SleepUntil(deadline) => deadline,
            };
            if let Some(deadline) = deadline {
                timer.as_mut().reset(deadline.into());
            }
            let mut readiness = [pin!(engine.ready(interest)), pin!(kick.ready(interest))];
            poll_fn(|context| {
                // Readiness is cleared before the turn that drains it, so none is lost.
                let [input, kicked] = readiness.each_mut().map(|ready| {
                    ready.as_mut().poll(context).map_ok(|mut ready| ready.clear_ready())
                });
                if kicked.is_ready() {
                    pump.0.kick.clear();
                }
                if let (Poll::Ready(Err(error)), _) | (_, Poll::Ready(Err(error))) =
                    (&input, &kicked)
                {
                    pump.die(error);
                }
                let due = deadline.is_some() && timer.as_mut().poll(context).is_ready();
                if input.is_ready() || kicked.is_ready() || due {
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
