//! `cepctl run`.

use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use rdma_cep::transport::OutputFile;
use rdma_cep_emulator::launch::private::Private;
use rdma_cep_emulator::launch::{self, Signals};
use rdma_cep_emulator::log::LogEntry;
use rdma_cep_emulator::node::Ports;
use rdma_cep_emulator::strict::Finding;
use rdma_cep_emulator::verbs::Likeness;
use rdma_cep_emulator::world::Settings;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::cli::RunArgs;
use crate::complain;

const MAX_LIKE_LEN: u64 = 4 << 20;
const NO_TRAFFIC: &str = "no QP has moved data: the command may have fallen back to TCP, cleared its environment, \
                          or loaded libibverbs statically or with RTLD_DEEPBIND";

/// It returns only if the program could not be run, or be served to its end.
pub(crate) fn run(args: &RunArgs, explains: bool) -> anyhow::Result<()> {
    if !args.soft {
        return launch::exec(&args.command, &args.server.socket, 1);
    }
    let likeness = args.like.as_deref().map(read_likeness).transpose()?.unwrap_or_default();
    let signals = Signals::catch()?;
    let (pcap, recording) = args.pcap.as_deref().map(OutputFile::create).transpose()?.unzip();
    let (file, writer) = args.findings.as_deref().map(OutputFile::create).transpose()?.unzip();
    let settings = args.faults.settings(Ports::Private(args.cluster.cluster()));
    let settings = Settings { recording, likeness, explains, is_strict: args.strict, ..settings };
    let mut private = Private::start(&args.command, settings, &signals, |_| {})?;
    // The command runs by now, so no failure may end its device.
    let mut has_failed = false;
    for error in pcap.into_iter().chain(file).filter_map(|file| file.keep().err()) {
        complain(error);
        has_failed = true;
    }
    let mut findings = Findings { writer, count: 0 };
    let mut has_fired = false;
    let status = private.serve(&signals, |entry| match entry {
        LogEntry::Finding(finding) if !args.allow.contains(&finding.kind) => findings.add(&finding),
        LogEntry::Fault(_) => {
            has_fired = true;
            complain(entry);
        }
        LogEntry::Warning(_) | LogEntry::Explanation(_) => complain(entry),
        _ => {}
    })?;

    super::report_unfired(private.world().faults());
    // A fault is the likelier cause, and has been named.
    if !private.world().has_moved_data() && (args.require_traffic || !has_fired) {
        complain(NO_TRAFFIC);
        has_failed |= args.require_traffic;
    }
    has_failed |= super::check_recording(private.world()).map_err(complain).is_err();
    drop(private);
    match status.signal() {
        Some(signal) if findings.count == 0 => {
            // We die as the program did, but leave no core of our own.
            set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
            signals.die_of(signal);
        }
        _ => drop(signals),
    }
    std::process::exit(match status.code().unwrap_or(128 + status.signal().unwrap_or(0)) {
        _ if findings.count > 0 => 1,
        0 => has_failed.into(),
        own => own,
    })
}

struct Findings {
    writer: Option<BufWriter<File>>,
    count: usize,
}

impl Findings {
    fn add(&mut self, finding: &Finding) {
        complain(finding);
        self.count += 1;
        let write = |writer: &mut BufWriter<File>| {
            writeln!(writer, "{}", finding.to_json()).and_then(|()| writer.flush())
        };
        if let Some(Err(error)) = self.writer.as_mut().map(write) {
            complain(format_args!("the file of findings ends here: {error}"));
            self.writer = None;
        }
    }
}

fn read_likeness(path: &Path) -> anyhow::Result<Likeness> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_LIKE_LEN + 1).read_to_end(&mut bytes));
    let len = read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        len as u64 <= MAX_LIKE_LEN,
        "{} is over 4 MiB: give only the output of `ibv_devinfo -v`",
        path.display()
    );
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let likeness =
        Likeness::read(&text).map_err(|why| anyhow!("cannot use {}: {why}", path.display()))?;
    for remark in &likeness.remarks {
        complain(format_args!("{}: {remark}", path.display()));
    }
    Ok(likeness)
}
