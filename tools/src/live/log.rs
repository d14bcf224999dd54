//! Lines for standard output, from a thread that must never wait for whoever reads them.

use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, thread};

use tokio::sync::Notify;

/// The most bytes that wait. More lines are dropped, and a later one says how many.
const MAX_WAITING: usize = 16 << 20;
/// Lines gather for this long between two writes.
const PAUSE: Duration = Duration::from_millis(10);
/// How long an exit waits for a reader that has stopped.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Queue {
    waiting: Vec<u8>,
    dropped: u64,
    is_writing: bool,
    /// How many pieces have been written, so that a slow reader is told from a stopped one.
    progress: u64,
    failure: Option<io::Error>,
}

impl Queue {
    fn is_busy(&self) -> bool {
        self.is_writing || !self.waiting.is_empty()
    }
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
    failed: Notify,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn write_for_ever(&self, json: bool) {
        loop {
            let idle = self.changed.wait_while(self.lock(), |queue| queue.waiting.is_empty());
            let mut queue = idle.unwrap_or_else(PoisonError::into_inner);
            let mut batch = mem::take(&mut queue.waiting);
            batch.extend(
                match (mem::take(&mut queue.dropped), json) {
                    (0, _) => String::new(),
                    (count, true) => format!("{{\"event\":\"dropped\",\"lines\":{count}}}\n"),
                    (count, false) => format!("{count} lines were dropped: read faster\n"),
                }
                .into_bytes(),
            );
            queue.is_writing = true;
            drop(queue);
            let written = batch.chunks(1 << 14).try_for_each(|piece| {
                io::stdout().write_all(piece).map(|()| self.lock().progress += 1)
            });
            let mut queue = self.lock();
            queue.is_writing = false;
            if let Err(error) = written {
                queue.failure = Some(error);
                self.failed.notify_one();
            }
            drop(queue);
            self.changed.notify_all();
            thread::sleep(PAUSE);
        }
    }
}

pub(crate) struct Log(Arc<Shared>);

impl Log {
    pub(crate) fn start(json: bool) -> Self {
        let shared = Arc::<Shared>::default();
        let writer = Arc::clone(&shared);
        thread::spawn(move || writer.write_for_ever(json));
        Self(shared)
    }

    /// `line` ends with its newline.
    pub(crate) fn print(&self, line: Vec<u8>) {
        let mut queue = self.0.lock();
        if queue.waiting.is_empty() {
            self.0.changed.notify_all();
        }
        match queue.waiting.len() < MAX_WAITING {
            true => queue.waiting.extend(line),
            false => queue.dropped += 1,
        }
    }

    /// Waits until a write fails, as it does once the output is closed or its disk is full.
    pub(crate) async fn failure(&self) -> io::Error {
        self.0.failed.notified().await;
        self.0.lock().failure.take().unwrap_or(io::ErrorKind::BrokenPipe.into())
    }

    /// Waits for all to be written, however long the reader takes.
    pub(crate) async fn drained(&self) {
        while self.0.lock().is_busy() {
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// Waits for all to be written, unless the reader has stopped. Says whether it was.
    pub(crate) fn flush(&self) -> bool {
        let is_busy = |queue: &mut Queue| queue.is_busy();
        loop {
            let before = self.0.lock().progress;
            let waited = self.0.changed.wait_timeout_while(self.0.lock(), PATIENCE, is_busy);
            let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
            if !is_busy(&mut queue) || queue.progress == before {
                return !is_busy(&mut queue);
            }
        }
    }
}
