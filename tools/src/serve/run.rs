//! `cepctl run`.

use std::os::unix::process::ExitStatusExt;

use rdma_cep::transport::OutputFile;
use rdma_cep_emulator::launch::{self, private::Private};
use rdma_cep_emulator::machine::{Ports, Settings};
use rdma_cep_emulator::report::LogEntry;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::cli::RunArgs;

/// It returns only if the program could not be run, or be served to its end.
pub(crate) fn run(args: &RunArgs) -> anyhow::Result<()> {
    if !args.soft {
        return launch::exec(&args.command, &args.server.socket);
    }
    let (file, recording) = args.pcap.as_deref().map(OutputFile::create).transpose()?.unzip();
    let (faults, time_scale) = (args.faults.injector(), args.faults.time_scale);
    let settings =
        Settings { recording, faults: faults.clone(), time_scale, ..Settings::of(Ports::Private) };
    let private = Private::start(&args.command, settings, |_| {})?;
    file.map(OutputFile::keep).transpose()?;
    let status = private.serve(|entry| {
        if let LogEntry::Fault(_) | LogEntry::Warning(_) = entry {
            crate::complain(entry);
        }
    })?;
    super::report_unfired(&faults);
    if let Some(signal) = status.signal() {
        // We die as the program did, but leave no core of our own.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    std::process::exit(status.code().unwrap_or(128 + status.signal().unwrap_or(0)))
}
