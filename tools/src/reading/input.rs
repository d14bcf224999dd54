//! The files that a command reads: opening them, keeping them from harm, and showing progress.

use std::fs::{self, File, Metadata};
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, bail};
use indicatif::{HumanBytes, ProgressBar, ProgressDrawTarget, ProgressStyle};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use signal_hook::consts::SIGINT;
use signal_hook::flag;

use rdma_cep_diagnose::capture::{CaptureError, Summary};

use crate::cli::Misuse;

pub(super) struct Input {
    pub(super) file: File,
    name: String,
    /// `None` for a pipe, whose messages should be shown as they come.
    len: Option<u64>,
}

pub(super) struct Inputs {
    all: Vec<Input>,
    is_stopped: Arc<AtomicBool>,
}

pub(super) fn warn(message: String) {
    let _ = writeln!(io::stderr(), "cepctl: warning: {message}");
}

fn stdout_metadata() -> Option<Metadata> {
    File::from(io::stdout().as_fd().try_clone_to_owned().ok()?).metadata().ok()
}

fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

impl Input {
    /// Opens `path`, or for `-` standard input. It fails if that is the same file as `output` or as
    /// standard output, by any name or link.
    pub(super) fn open(path: &Path, output: Option<&Path>) -> anyhow::Result<Self> {
        let (file, name) = if path.as_os_str() != "-" {
            let name = path.display().to_string();
            (File::open(path).with_context(|| format!("cannot open {name}"))?, name)
        } else {
            (io::stdin().as_fd().try_clone_to_owned()?.into(), "standard input".into())
        };
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            return Err(Misuse(format!("{name} is a directory: name a capture in it")).into());
        }
        let outputs = [output.and_then(|path| fs::metadata(path).ok()), stdout_metadata()];
        if metadata.is_file() && outputs.iter().flatten().any(|it| is_same_file(it, &metadata)) {
            return Err(Misuse(format!(
                "{name} is also the output, and would be lost: write to another file"
            ))
            .into());
        }
        let len = metadata.is_file().then_some(metadata.len());
        Ok(Self { file, name, len })
    }
}

impl Inputs {
    pub(super) fn open(paths: &[PathBuf], output: Option<&Path>) -> anyhow::Result<Self> {
        let all = paths.iter().map(|path| Input::open(path, output)).collect::<Result<_, _>>()?;
        Ok(Self { all, is_stopped: Arc::default() })
    }

    pub(super) fn are_live(&self) -> bool {
        self.all.iter().any(|input| input.len.is_none())
    }

    /// Lets `read` take the files, and tells of what it found in each. `progress` is whether a bar would
    /// disturb nothing else on the terminal.
    pub(super) fn read(
        self,
        udp_port: u16,
        progress: bool,
        read: impl FnOnce(Vec<Box<dyn Read + '_>>) -> Vec<Result<Summary, CaptureError>>,
    ) -> anyhow::Result<()> {
        let is_typed = self.all.iter().any(|input| input.file.is_terminal());
        if is_typed {
            writeln!(io::stderr(), "Paste a MAD or a frame in hex, then press Ctrl-D.")?;
        }
        let target = if progress && !is_typed {
            ProgressDrawTarget::stderr()
        } else {
            ProgressDrawTarget::hidden()
        };
        let template = if self.are_live() {
            "{spinner} {bytes}"
        } else {
            "{wide_bar} {bytes}/{total_bytes}, {eta} left"
        };
        let bar =
            ProgressBar::with_draw_target(self.all.iter().map(|input| input.len).sum(), target)
                .with_style(ProgressStyle::with_template(template)?);
        let wrap = |input| Box::new(bar.wrap_read(Stoppable(input, &self.is_stopped))) as _;
        let results = read(self.all.iter().map(|input| wrap(&input.file)).collect());
        bar.finish_and_clear();
        if self.is_stopped.load(Ordering::Relaxed) {
            let name = if let [only] = &self.all[..] { &only.name } else { "the files" };
            bail!(
                "interrupted, so this is only the first {} of {name}",
                HumanBytes(bar.position())
            );
        }
        let mut failures = Vec::new();
        for (Input { name, .. }, result) in self.all.iter().zip(results) {
            match result.and_then(|summary| summary.warnings(name, udp_port)) {
                Ok(warnings) => warnings.into_iter().for_each(warn),
                Err(CaptureError::Sink(error)) => return Err(error.into()),
                Err(error) => failures.push(format!("{name}: {error}")),
            }
        }
        if failures.is_empty() { Ok(()) } else { bail!(failures.join("; ")) }
    }

    /// From now on Ctrl-C ends the reading, and not the process. A second one ends that too.
    pub(super) fn stopping_at_ctrl_c(self) -> io::Result<Self> {
        flag::register_conditional_default(SIGINT, Arc::clone(&self.is_stopped))?;
        flag::register(SIGINT, Arc::clone(&self.is_stopped))?;
        Ok(self)
    }
}

/// A file that ends early once the flag is set, even if it is a silent pipe.
struct Stoppable<'a>(&'a File, &'a AtomicBool);

impl Read for Stoppable<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let moment = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
        while !self.1.load(Ordering::Relaxed) {
            if !matches!(
                poll(&mut [PollFd::new(self.0, PollFlags::IN)], Some(&moment)),
                Ok(0) | Err(Errno::INTR)
            ) {
                return self.0.read(buffer);
            }
        }
        Ok(0)
    }
}
