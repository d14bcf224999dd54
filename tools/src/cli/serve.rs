//! The flags of `serve`, `run`, `on`, `inject`, `status` and `faults`.

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use rdma_cep_emulator::abi::protocol::{DEFAULT_SOCKET, SOCKET_VARIABLE};
use rdma_cep_emulator::faults::Rule;
use rdma_cep_emulator::node::{Cluster, Ports};
use rdma_cep_emulator::strict::Kind;
use rdma_cep_emulator::world::Settings;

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
#[command(group = clap::ArgGroup::new("private").args(["pcap", "fault", "seed", "time_scale", "hosts", "devices", "strict", "like", "require_traffic"]).multiple(true).requires("soft"))]
pub(crate) struct RunArgs {
    /// Give the program and its children a private RDMA device in software, and use no server
    #[arg(long)]
    pub(crate) soft: bool,
    /// Record the CM's and the QPs' packets in a pcap file
    #[arg(long, value_name = "FILE")]
    pub(crate) pcap: Option<PathBuf>,
    /// Make the exit status 1 if no QP has moved data
    #[arg(long)]
    pub(crate) require_traffic: bool,
    #[command(flatten)]
    pub(crate) cluster: ClusterArgs,
    /// Be the least forgiving adapter that the rules allow, and name the program's mistakes; any makes the exit status 1
    #[arg(long)]
    pub(crate) strict: bool,
    /// Write each finding of --strict to a file, as one JSON object a line
    #[arg(long, value_name = "FILE", requires = "strict")]
    pub(crate) findings: Option<PathBuf>,
    /// Let one kind of finding pass, such as leak; give it any number of times
    #[arg(long, value_name = "FINDING", requires = "strict")]
    pub(crate) allow: Vec<Kind>,
    /// Take another adapter's limits and MTU from a file with the output of `ibv_devinfo -v`
    #[arg(long, value_name = "FILE")]
    pub(crate) like: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) faults: FaultArgs,
    #[command(flatten)]
    pub(crate) server: ServerArgs,
    /// The program and its arguments. The exit status is the program's
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub(crate) command: Vec<OsString>,
}

#[derive(Debug, Args)]
pub(crate) struct ClusterArgs {
    /// How many hosts there are; `cepctl on` runs a program on one [default: 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=254))]
    pub(crate) hosts: Option<u8>,
    /// How many devices each host has; device D of host H has the address 127.1.D.H [default: 1]
    #[arg(long, value_name = "M", value_parser = clap::value_parser!(u8).range(1..=16))]
    pub(crate) devices: Option<u8>,
}

impl ClusterArgs {
    /// `None` if neither flag is given.
    pub(crate) fn cluster(&self) -> Option<Cluster> {
        self.hosts.or(self.devices)?;
        Some(Cluster { hosts: self.hosts.unwrap_or(1), devices: self.devices.unwrap_or(1) })
    }
}

#[derive(Debug, Args)]
pub(crate) struct OnArgs {
    /// The host, counted from 1
    #[arg(value_parser = clap::value_parser!(u8).range(1..))]
    pub(crate) host: u8,
    #[command(flatten)]
    pub(crate) server: ServerArgs,
    /// The program and its arguments. The exit status is the program's
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub(crate) command: Vec<OsString>,
}

#[derive(Debug, Args)]
pub(crate) struct InjectArgs {
    /// A fault, as for `run --fault`; the moment `now` strikes at once, as in port-down:now/2
    #[arg(value_name = "RULE", required_unless_present = "clear")]
    pub(crate) rules: Vec<Rule>,
    /// Take these faults away, or with none, all
    #[arg(long)]
    pub(crate) clear: bool,
    #[command(flatten)]
    pub(crate) server: ServerArgs,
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
    /// cm for any of those, or data. reject=REASON acts on req or rep. fail acts on addr, route, rnr,
    /// access, or a call such as reg_mr or create_qp. disconnect, remove-device, change-address and
    /// port-down[=TIME] strike at listening, requested, established, data or now. WHEN is the number of
    /// the time, or a chance; without it, every time. WHERE is a host (2), a device (2.rxe1) or the way
    /// between two hosts (1-2); without it, anywhere.
    #[arg(long, value_name = "ACTION:WHAT[@WHEN][/WHERE]")]
    pub(crate) fault: Vec<Rule>,
    /// The seed of the faults that have a chance, and of the delays of --strict
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Multiply the protocol's times: with 0.01, a timeout of 77 s takes under a second
    #[arg(long, value_name = "F", default_value_t = 1.0, value_parser = parse_scale)]
    pub(crate) time_scale: f64,
}

impl FaultArgs {
    /// The settings of a server of `ports` that has these faults.
    pub(crate) fn settings(&self, ports: Ports) -> Settings {
        Settings {
            rules: self.fault.clone(),
            seed: self.seed,
            time_scale: self.time_scale,
            ..Settings::of(ports)
        }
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
    #[command(flatten)]
    pub(crate) cluster: ClusterArgs,
    /// Leave out the processes of this name, such as a client that aborts on any error; give it any number of times
    #[arg(long, value_name = "NAME")]
    pub(crate) ignore: Vec<String>,
    /// Make each run strict, and report each mistake as a finding of its own
    #[arg(long)]
    pub(crate) strict: bool,
    /// Let one kind of mistake pass, such as leak; give it any number of times
    #[arg(long, value_name = "FINDING", requires = "strict")]
    pub(crate) allow: Vec<Kind>,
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
