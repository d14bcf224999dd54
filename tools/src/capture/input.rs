//! The file that `decode` and `explain` read: opening it, progress, and what to say of it afterwards.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;

use anyhow::{Context, bail};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::capture::read::{self, CaptureError, Item};
use crate::cli::{InputArgs, Misuse};
use crate::output::text;

pub(crate) struct Input {
    file: File,
    name: String,
    /// `None` for a pipe, whose messages should be shown as they come.
    len: Option<u64>,
    udp_port: u16,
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
        let reader: Box<dyn Read> = Box::new(bar.wrap_read(self.file));
        let result = read::read(reader, self.udp_port, sink);
        bar.finish_and_clear();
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
        if summary.messages == 0 {
            let frames = text::count(summary.frames, "frame");
            warn(format_args!(
                "{name} has no CM traffic in its {frames}: capture UDP port {} from before the connect",
                self.udp_port
            ));
        }
        Ok(())
    }
}
