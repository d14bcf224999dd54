//! The flags of `serve`, `run`, `status` and `faults`.

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use rdma_cep_emulator::faults::{Faults, Rule};
use rdma_cep_emulator::protocol::{DEFAULT_SOCKET, SOCKET_VARIABLE};

use super::{LinkArgs, RepeatArgs, parse_address, parse_ip, parse_timeout};

#[derive(Debug, Args)]
pub(crate) struct ServerArgs {
    /// The server's socket
    #[arg(long, value_name = "PATH", env = SOCKET_VARIABLE, default_value = DEFAULT_SOCKET)]
    pub(crate) socket: PathBuf,
}

#[derive(Debug, Args)]
#[command(mut_arg("via", |via| via.default_value("umad").default_value_if("soft", "true", "udp")))]
pub(crate) struct ServeArgs {
    /// An address or GID of each port to own [default: every port that is free]
    #[arg(value_name = "ADDR", value_parser = parse_ip)]
    pub(crate) addresses: Vec<IpAddr>,
    /// Be an RDMA device in software too, on the addresses that are named, with real RoCEv2 over UDP
    #[arg(long, requires = "addresses")]
    pub(crate) soft: bool,
    #[command(flatten)]
    pub(crate) faults: FaultArgs,
    /// The type of service, or traffic class, of a RoCE connection whose program sets none
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(crate) tos: u8,
    #[command(flatten)]
    pub(crate) repeats: RepeatArgs,
    #[command(flatten)]
    pub(crate) link: LinkArgs,
    #[command(flatten)]
    pub(crate) server: ServerArgs,
    /// Who may connect, in octal [default: as the umad device, or 660 with --socket-group]
    #[arg(long, value_name = "MODE", value_parser = parse_mode)]
    pub(crate) socket_mode: Option<u32>,
    /// The socket's group, by name or number [default: the umad device's]
    #[arg(long, value_name = "GROUP", value_parser = parse_group)]
    pub(crate) socket_group: Option<u32>,
    /// Serve the counters to Prometheus, at /metrics on this address
    #[arg(long, value_name = "ADDR:PORT", value_parser = parse_address)]
    pub(crate) metrics: Option<SocketAddr>,
    /// Print one JSON object a line
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Debug, Args)]
#[command(group = clap::ArgGroup::new("private").args(["pcap", "fault", "seed", "time_scale"]).multiple(true).requires("soft"))]
pub(crate) struct RunArgs {
    /// Give the program and its children a private RDMA device in software, and use no server
    #[arg(long)]
    pub(crate) soft: bool,
    /// Record the CM's and the QPs' packets in a pcap file
    #[arg(long, value_name = "FILE")]
    pub(crate) pcap: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) faults: FaultArgs,
    #[command(flatten)]
    pub(crate) server: ServerArgs,
    /// The program and its arguments. The exit status is the program's
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub(crate) command: Vec<OsString>,
}

#[derive(Debug, Args)]
pub(crate) struct StatusArgs {
    #[command(flatten)]
    pub(crate) server: ServerArgs,
    /// Print one JSON object a line
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Debug, Args)]
pub(crate) struct FaultArgs {
    /// Make something fail, as in drop:rtu, reject=28:req@3 or disconnect:data@5%; give it any number of times
    ///
    /// drop, duplicate and delay=TIME act on req, rep, rtu, rej, mra, dreq, drep, sidr_req, sidr_rep,
    /// cm for any of those, or data. reject=REASON acts on req or rep. fail acts on addr, route, rnr or
    /// access. disconnect, remove-device and change-address strike at listening, requested,
    /// established or data. WHEN is the number of the time, or a chance; without it, every time.
    #[arg(long, value_name = "ACTION:WHAT[@WHEN]")]
    pub(crate) fault: Vec<Rule>,
    /// The seed of the faults that have a chance
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Multiply the protocol's times: with 0.01, a timeout of 77 s takes under a second
    #[arg(long, value_name = "F", default_value_t = 1.0, value_parser = parse_scale)]
    pub(crate) time_scale: f64,
}

impl FaultArgs {
    pub(crate) fn injector(&self) -> Faults {
        if self.fault.is_empty() { Faults::default() } else { Faults::new(&self.fault, self.seed) }
    }
}

#[derive(Debug, Args)]
pub(crate) struct SweepArgs {
    /// How long a run may take before it has hung [default: 5s plus three times the clean run's time]
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    pub(crate) timeout: Option<Duration>,
    /// The most faulted runs; a command with more steps has them sampled
    #[arg(long, value_name = "N", default_value_t = 120, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub(crate) budget: u32,
    /// Multiply the protocol's times
    #[arg(long, value_name = "F", default_value_t = 0.01, value_parser = parse_scale)]
    pub(crate) time_scale: f64,
    /// Print one JSON object for each faulted run
    #[arg(long)]
    pub(crate) json: bool,
    /// Write a JUnit report, with a test case for each faulted run
    #[arg(long, value_name = "FILE")]
    pub(crate) junit: Option<PathBuf>,
    /// The command, which starts both ends of its connections
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    pub(crate) command: Vec<OsString>,
}

fn parse_scale(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|scale| (1e-4..=1e4).contains(scale))
        .ok_or("write a number from 0.0001 to 10000, as in 0.01")
}

fn parse_mode(text: &str) -> Result<u32, &'static str> {
    let mode = u32::from_str_radix(text, 8).ok();
    mode.filter(|mode| *mode <= 0o777).ok_or("write three octal digits, as in 660")
}

fn parse_group(text: &str) -> Result<u32, &'static str> {
    let named = nix::unistd::Group::from_name(text).ok().flatten().map(|group| group.gid.as_raw());
    named.or(text.parse().ok()).ok_or("there is no such group: see `getent group`")
}
