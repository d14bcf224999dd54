//! The file that `decode` and `explain` read: opening it, progress, and what to say of it afterwards.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, bail};
use indicatif::{HumanBytes, ProgressBar, ProgressDrawTarget, ProgressStyle};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use signal_hook::consts::SIGINT;
use signal_hook::flag;

use crate::capture::read::{self, CaptureError, Item};
use crate::cli::{InputArgs, Misuse};
use crate::output::text;

pub(crate) struct Input {
    file: File,
    name: String,
    /// `None` for a pipe, whose messages should be shown as they come.
    len: Option<u64>,
    udp_port: u16,
    is_stopped: Arc<AtomicBool>,
}

pub(crate) fn warn(message: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "cepctl: warning: {message}");
}

impl Input {
    pub(crate) fn open(args: &InputArgs) -> anyhow::Result<Self> {
        let (file, name) = if args.file.as_os_str() != "-" {
            let name = args.file.display().to_string();
            (File::open(&args.file).with_context(|| format!("cannot open {name}"))?, name)
        } else {
            if io::stdin().is_terminal() {
                writeln!(io::stderr(), "Paste a MAD or a frame in hex, then press Ctrl-D.")?;
            }
            (io::stdin().as_fd().try_clone_to_owned()?.into(), "standard input".into())
        };
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            return Err(Misuse(format!("{name} is a directory: name a capture in it")).into());
        }
        Ok(Self {
            len: metadata.is_file().then_some(metadata.len()),
            file,
            name,
            udp_port: args.udp_port,
            is_stopped: Arc::default(),
        })
    }

    pub(crate) fn is_live(&self) -> bool {
        self.len.is_none()
    }

    /// Feeds `sink`. `progress` is whether a bar would disturb nothing else on the terminal.
    pub(crate) fn read(
        self,
        progress: bool,
        sink: &mut dyn FnMut(Item<'_>) -> io::Result<()>,
    ) -> anyhow::Result<()> {
        let shown = progress && !self.file.is_terminal();
        let target =
            if shown { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        let template = if self.is_live() {
            "{spinner} {bytes}"
        } else {
            "{wide_bar} {bytes}/{total_bytes}, {eta} left"
        };
        let bar = ProgressBar::with_draw_target(self.len, target)
            .with_style(ProgressStyle::with_template(template)?);
        let reader: Box<dyn Read> = Box::new(bar.wrap_read(Stoppable(self.file, &self.is_stopped)));
        let result = read::read(reader, self.udp_port, sink);
        bar.finish_and_clear();
        if self.is_stopped.load(Ordering::Relaxed) {
            bail!(
                "interrupted, so this is only the first {} of {}",
                HumanBytes(bar.position()),
                self.name
            );
        }
        let (name, summary) = match result {
            Err(CaptureError::Sink(error)) => return Err(error.into()),
            result => (&self.name, result.with_context(|| self.name.clone())?),
        };

        let mut causes = Vec::new();
        if summary.cut_short {
            warn(format_args!(
                "{name} is cut short, after {}",
                text::count(summary.frames, "whole frame")
            ));
        }
        if let Some(snap_len) = summary.snap_len {
            let frames = text::count(summary.snapped, "frame");
            causes.push(format!("a snap length of {snap_len} bytes cut {frames} of a CM message's size: capture again with `-s 0`"));
        }
        if let Some(link_type) = summary.unknown_link_type {
            causes.push(format!("link type {link_type} is not supported: capture Ethernet, Linux cooked, raw IP or InfiniBand"));
        }
        if summary.messages == 0 && !causes.is_empty() {
            bail!("{name}: {}", causes.join("; "));
        }
        causes.iter().for_each(|cause| warn(format_args!("{name}: {cause}")));
        summary.unread.iter().for_each(|why| warn(format_args!("{name}: {why}")));
        if let more @ 1.. = summary.unread_count - summary.unread.len() as u64 {
            warn(format_args!("{name}: {more} more parts could not be read either"));
        }
        if summary.messages == 0 {
            let (frames, port) = (text::count(summary.frames, "frame"), self.udp_port);
            let why = match summary.data_packets {
                _ if summary.has_iwarp => {
                    "it has iWARP, which connects over TCP and has no such CM".into()
                }
                0 => format!(
                    "capture UDP port {port} from before the connect. Hardware RoCE bypasses the network \
                     device, so capture on the RDMA device, with `tcpdump -i mlx5_0` or `ibdump`"
                ),
                data => format!(
                    "it has {}, so it began after the connect, or the QPs were connected without a CM",
                    text::count(data, "RDMA data packet")
                ),
            };
            warn(format_args!("{name} has no CM traffic in its {frames}: {why}"));
        }
        Ok(())
    }

    /// From now on Ctrl-C ends the reading, and not the process. A second one ends that too.
    pub(crate) fn stopping_at_ctrl_c(self) -> io::Result<Self> {
        flag::register_conditional_default(SIGINT, Arc::clone(&self.is_stopped))?;
        flag::register(SIGINT, Arc::clone(&self.is_stopped))?;
        Ok(self)
    }
}

/// A file that ends early once the flag is set, even if it is a silent pipe.
struct Stoppable<'a>(File, &'a AtomicBool);

impl Read for Stoppable<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let moment = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };
        while !self.1.load(Ordering::Relaxed) {
            if !matches!(
                poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&moment)),
                Ok(0) | Err(Errno::INTR)
            ) {
                return self.0.read(buffer);
            }
        }
        Ok(0)
    }
}
