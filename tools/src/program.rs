//! Running a user's program with no shell, and within limits.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use tokio::process::Command;
use tokio::sync::Semaphore;

/// This is less than the time that an MRA asks for.
const MAX_TIME: Duration = Duration::from_secs(60);
const MAX_OUTPUT: u64 = 1 << 16;
/// So many may run at once, whatever the peers send. Others wait their turn.
const MAX_RUNNING: usize = 256;

#[derive(Debug, Clone)]
pub(crate) struct Program {
    path: PathBuf,
    arguments: Vec<String>,
    places: Arc<Semaphore>,
}

/// Unlike a pipe, it neither waits for a reader nor stays open in a child that the program leaves running.
fn file_with(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("cepctl", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes).and_then(|()| file.rewind()).and(Ok(file))
}

impl Program {
    /// `text` is a program's name, or that and its arguments, quoted as for a shell.
    pub(crate) fn find(text: &str) -> Result<Self, String> {
        let words = shlex::split(text).filter(|_| which::which(text).is_err());
        let mut words = words.unwrap_or(vec![text.into()]).into_iter();
        let name = words.next().unwrap_or_default();
        let path = which::which(&name).map_err(|_| {
            format!("there is no program {name:?}: give its path, and make it executable")
        })?;
        Ok(Self { path, arguments: words.collect(), places: Semaphore::new(MAX_RUNNING).into() })
    }

    /// Gives its output, if it succeeds. Its errors go where ours do. It is killed if this is dropped.
    pub(crate) async fn run(&self, input: &[u8]) -> anyhow::Result<Vec<u8>> {
        let (_place, name) = (self.places.acquire().await?, self.path.display());
        let (mut output, mut command) = (file_with(&[])?, Command::new(&self.path));
        command.args(&self.arguments).stdin(file_with(input)?).stdout(output.try_clone()?);
        // In a group of its own, it can still stop a QP after a Ctrl-C.
        let child = command.process_group(0).kill_on_drop(true).spawn();
        let mut child = child.with_context(|| format!("cannot run {name}"))?;
        let status = tokio::time::timeout(MAX_TIME, child.wait()).await;
        let status =
            status.map_err(|_| anyhow!("{name} took over {MAX_TIME:?}, and was killed"))??;
        ensure!(status.success(), "{name} failed with {status}");
        ensure!(output.metadata()?.len() <= MAX_OUTPUT, "{name} printed over {MAX_OUTPUT} bytes");
        let mut bytes = Vec::new();
        output.rewind().and_then(|()| output.take(MAX_OUTPUT).read_to_end(&mut bytes))?;
        Ok(bytes)
    }
}
