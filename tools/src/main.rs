//! `cepctl`, the command line of rdma-cep.

mod check;
mod cli;
mod live;
mod program;
mod reading;
mod serve;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use rdma_cep_emulator::launch;

use crate::cli::{Cli, Command, Misuse};
use crate::live::{bench, connect, demo, listen, ports, runtime};

fn main() -> ExitCode {
    let cli = Cli::parse();
    if cli.verbose {
        let level = tracing_subscriber::filter::LevelFilter::DEBUG;
        tracing_subscriber::fmt()
            .with_max_level(level)
            .with_writer(io::stderr)
            .log_internal_errors(false)
            .init();
    }
    let Err(error) = run(cli) else { return ExitCode::SUCCESS };
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    complain(format_args!("{error:#}"));
    let not_run = error.downcast_ref::<launch::NotRun>().map(|error| error.status);
    ExitCode::from(not_run.unwrap_or(if error.is::<Misuse>() { 2 } else { 1 }))
}

/// The line is one write, so that it does not mix with another process's output.
fn complain(words: impl Display) {
    let _ = io::stderr().write_all(format!("cepctl: {words}\n").as_bytes());
}

fn run(Cli { command, verbose }: Cli) -> anyhow::Result<()> {
    match command {
        Command::Demo => demo::run(),
        Command::Ports(args) => ports::run(&args),
        Command::Listen(args) => runtime::block_on(listen::run(args)),
        Command::Connect(args) => runtime::block_on(connect::run(args)),
        Command::Serve(args) => runtime::block_on(serve::run(args, verbose)),
        Command::Run(args) => serve::run::run(&args, verbose),
        Command::On(args) => launch::exec(&args.command, &args.server.socket, args.host),
        Command::Inject(args) => serve::inject(&args),
        Command::Faults(args) => serve::sweep::run(args),
        Command::Status(args) => serve::status::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::Decode(args) => reading::decode(&args),
        Command::Encode(args) => reading::encode(&args),
        Command::Explain(args) => reading::explain(args),
        Command::Check(args) => check::run(&args),
        Command::Completions { shell } => {
            // The generator panics if its writer fails, as a closed pipe does.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "cepctl", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        Command::Man { directory: None } => {
            Ok(clap_mangen::Man::new(Cli::command()).render(&mut io::stdout())?)
        }
        Command::Man { directory: Some(directory) } => std::fs::create_dir_all(&directory)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &directory))
            .map_err(|error| anyhow::anyhow!("cannot write to {}: {error}", directory.display())),
    }
}
