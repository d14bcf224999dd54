//! Lines for standard output, from a thread that must never wait for whoever reads them.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::Duration;

/// The most lines that wait. More are dropped, and a later line says how many.
const MAX_WAITING: usize = 1 << 16;
/// Lines gather for this long between two writes.
const PAUSE: Duration = Duration::from_millis(20);
/// How long an exit waits for a reader that has stopped.
const PATIENCE: Duration = Duration::from_secs(2);

pub(crate) struct Log {
    lines: SyncSender<Vec<u8>>,
    dropped: Arc<AtomicU64>,
    /// Closed when the writer ends.
    written: Receiver<()>,
}

impl Log {
    pub(crate) fn start(json: bool) -> Self {
        let ((lines, waiting), (done, written)) =
            (mpsc::sync_channel(MAX_WAITING), mpsc::channel());
        let dropped = Arc::<AtomicU64>::default();
        let lost = Arc::clone(&dropped);
        thread::spawn(move || {
            let _done = done;
            while let Ok(first) = waiting.recv() {
                let mut batch: Vec<u8> = first;
                batch.extend(waiting.try_iter().take(MAX_WAITING).flatten());
                let _ = match (lost.swap(0, Relaxed), json) {
                    (0, _) => Ok(()),
                    (count, true) => writeln!(batch, r#"{{"event":"dropped","lines":{count}}}"#),
                    (count, false) => writeln!(batch, "{count} lines were dropped: read faster"),
                };
                // With nobody to read, the work goes on.
                let _ = io::stdout().write_all(&batch);
                thread::sleep(PAUSE);
            }
        });
        Self { lines, dropped, written }
    }

    /// `line` ends with its newline.
    pub(crate) fn print(&self, line: Vec<u8>) {
        self.dropped.fetch_add(self.lines.try_send(line).is_err().into(), Relaxed);
    }

    /// Says whether all was written, and so whether standard output can be used again.
    pub(crate) fn finish(self) -> bool {
        drop(self.lines);
        self.written.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Disconnected)
    }
}
