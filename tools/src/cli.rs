//! The commands and their flags.

mod offer;
mod reading;
mod serve;

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, Args, Parser, Subcommand, ValueEnum, value_parser};
use rdma_cep::mad::{Kind, PKey, RetryCount, ServiceLevel};
use rdma_cep::transport::Mac;
use rdma_cep::{Qpn, SocketCm};
use rdma_cep_diagnose::check::random_qpn;

use crate::program::Program;

pub(crate) use self::offer::{Mra, PdataArgs, QpArgs, fitting, parse_hex, parse_qpn};
pub(crate) use self::reading::{DecodeArgs, EncodeArgs, ExplainArgs, FilterArgs};
pub(crate) use self::serve::{InjectArgs, OnArgs, RunArgs, ServeArgs, StatusArgs, SweepArgs};

/// A mistake on the command line that the parser cannot see. The exit status is 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Misuse(pub(crate) String);

/// Connect, listen, measure and diagnose with an InfiniBand and RoCE connection manager.
#[derive(Debug, Parser)]
#[command(
    version,
    after_help = "The exit status is 0 for success, 1 for a failure and 2 for misuse."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// Log each transition, and why a served call or its work fails, to standard error
    #[arg(short, long, global = true)]
    pub(crate) verbose: bool,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Connect, disconnect and reject between two managers over loopback
    Demo,
    /// List the addresses and RDMA ports, and which transport each can use
    Ports(PortsArgs),
    /// Accept or reject requests
    Listen(ListenArgs),
    /// Connect, then disconnect
    Connect(ConnectArgs),
    /// Own the RDMA ports, and be the CM of the programs that `run` starts
    Serve(ServeArgs),
    /// Run an unmodified RDMA program on a server, or on a software device of its own
    Run(RunArgs),
    /// Run a program on another host of the cluster that `run --soft --hosts` has made
    On(OnArgs),
    /// Add faults to a running device, or take them away
    Inject(InjectArgs),
    /// List the server's listeners, connections and QPs
    Status(StatusArgs),
    /// Run a command under each fault in turn, and report where it crashes, hangs or fails
    Faults(SweepArgs),
    /// Measure connect and disconnect cycles
    Bench(BenchArgs),
    /// Print every CM message of a capture or a hex dump
    Decode(DecodeArgs),
    /// Turn the JSON of `decode` back into hex or a pcap file
    Encode(EncodeArgs),
    /// Tell the story of each connection in a capture
    Explain(ExplainArgs),
    /// Test another CM, in either role, against Linux's behaviour
    Check(CheckArgs),
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    Man {
        /// Write a page for each command into this directory instead
        directory: Option<PathBuf>,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Via {
    /// RoCEv2 from a plain UDP socket
    Udp,
    /// QP 1 of an RDMA port, which ib_cm must not have taken
    Umad,
    /// Whole frames on --interface, for a card's own address and --mac
    Ethernet,
    /// TCP, as uDAPL's scm provider; PORT is the connection qualifier
    Socket,
}

#[derive(Debug, Args)]
pub(crate) struct PortsArgs {
    /// Print one JSON object a line
    #[arg(long)]
    pub(crate) json: bool,
}

/// How MADs travel.
#[derive(Debug, Clone, Args)]
pub(crate) struct LinkArgs {
    /// The transport
    #[arg(long, value_enum, default_value_t = Via::Udp)]
    pub(crate) via: Via,
    /// The UDP port of both sides, in place of 4791
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    pub(crate) udp_port: Option<u16>,
    /// Accept UDP packets whose ICRC is wrong
    #[arg(long)]
    pub(crate) no_icrc_check: bool,
    /// The InfiniBand partition to connect in, as in 0x8123 [default: 0xffff]
    #[arg(long, value_name = "P_KEY", value_parser = parse_pkey)]
    pub(crate) pkey: Option<PKey>,
    /// Record the MADs in a pcap file
    #[arg(long, value_name = "FILE")]
    pub(crate) pcap: Option<PathBuf>,
}

/// The card that `--via ethernet` speaks for.
#[derive(Debug, Clone, Default, Args)]
#[command(next_help_heading = "With --via ethernet")]
pub(crate) struct CardArgs {
    /// The interface or TAP that carries the card's frames
    #[arg(long, value_name = "NAME", required_if_eq("via", "ethernet"))]
    pub(crate) interface: Option<String>,
    /// The card's Ethernet address
    #[arg(long, required_if_eq("via", "ethernet"))]
    pub(crate) mac: Option<Mac>,
    /// Tag every frame for this VLAN
    #[arg(long, value_name = "ID")]
    pub(crate) vlan: Option<u16>,
    /// The router through which to reach peers [default: they are on the link]
    #[arg(long, value_name = "IP", value_parser = parse_ip)]
    pub(crate) gateway: Option<IpAddr>,
}

/// When an unanswered message is sent again.
#[derive(Debug, Args)]
pub(crate) struct RepeatArgs {
    /// Repeat only at the protocol's interval, for a peer that takes an early repeat for a stale connection
    #[arg(long = "no-early-repeats", action = ArgAction::SetFalse)]
    pub(crate) are_early: bool,
}

/// What `listen` and `connect` share.
#[derive(Debug, Args)]
pub(crate) struct OfferArgs {
    #[command(flatten)]
    pub(crate) link: LinkArgs,
    #[command(flatten)]
    pdata: PdataArgs,
    #[command(flatten)]
    pub(crate) qp: QpArgs,
    /// The QP number to offer; a listener counts up from it [default: random]
    #[arg(long, value_name = "N", value_parser = parse_qpn)]
    qpn: Option<Qpn>,
    /// The GID to offer with --via socket [default: the local IP address]
    #[arg(long)]
    pub(crate) gid: Option<Ipv6Addr>,
    /// Probe each connected peer this often, as in 1s, and disconnect if it stops answering
    #[arg(long, value_name = "TIME", value_parser = parse_keepalive)]
    pub(crate) keepalive: Option<Duration>,
    #[command(flatten)]
    pub(crate) repeats: RepeatArgs,
    #[command(flatten)]
    pub(crate) timers: offer::TimerArgs,
    /// Run this with JSON on its input before each REP or RTU, and after each connection's end
    #[arg(long, value_name = "PROGRAM", value_parser = Program::find)]
    pub(crate) exec: Option<Program>,
    /// Print one JSON object a line
    #[arg(long)]
    pub(crate) json: bool,
    #[command(flatten)]
    pub(crate) card: CardArgs,
}

impl OfferArgs {
    /// The private data, if it fits a `kind` of message, which has room for `limit` bytes in a MAD.
    pub(crate) fn pdata(&self, kind: Kind, limit: usize) -> Result<Vec<u8>, Misuse> {
        self.pdata.bytes(kind, self.pdata_room(limit))
    }

    pub(crate) fn pdata_room(&self, in_a_mad: usize) -> usize {
        if self.link.via == Via::Socket { SocketCm::MAX_PDATA } else { in_a_mad }
    }

    pub(crate) fn qpn(&self) -> Qpn {
        self.qpn.unwrap_or_else(random_qpn)
    }
}

#[derive(Debug, Args)]
pub(crate) struct ListenArgs {
    /// The local address and rdma_cm port, as in 192.0.2.1:7471 or 0.0.0.0:7471
    #[arg(value_name = "ADDR:PORT", value_parser = parse_address)]
    pub(crate) address: SocketAddr,
    /// Reject each request
    #[arg(long)]
    pub(crate) reject: bool,
    /// Wait this long before each answer, as in 500ms or 2s
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(crate) delay: Option<Duration>,
    /// Exit once this many requests have ended
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub(crate) count: Option<u64>,
    /// The most requests that may wait for an answer [default: 4096]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(crate) backlog: Option<u32>,
    /// Serve the counters to Prometheus, at /metrics on this address
    #[arg(long, value_name = "ADDR:PORT", value_parser = parse_address)]
    pub(crate) metrics: Option<SocketAddr>,
    #[command(flatten)]
    pub(crate) offer: OfferArgs,
}

#[derive(Debug, Args)]
pub(crate) struct ConnectArgs {
    /// The listener's address and rdma_cm port; on InfiniBand its GID, as in [fe80::b1]:7471
    #[arg(value_name = "ADDR:PORT", value_parser = parse_address)]
    pub(crate) address: SocketAddr,
    /// The local address [default: the one that routes to the listener]
    #[arg(long, value_name = "ADDR", value_parser = parse_ip, required_if_eq("via", "ethernet"))]
    pub(crate) from: Option<IpAddr>,
    /// Stay connected this long, as in 500ms or 2s [default: 0s, or with --reconnect until it ends]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(crate) hold: Option<Duration>,
    /// Connect again after each end or failure, until a signal comes
    #[arg(long)]
    pub(crate) reconnect: bool,
    /// Give up after this long [default: when the retries run out, after 77s]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(crate) timeout: Option<Duration>,
    /// The connection's traffic class, which is the TOS byte: DSCP 26 is 104 [default: 0]
    #[arg(long, value_name = "N")]
    pub(crate) traffic_class: Option<u8>,
    /// The service level, which is a VLAN tag's priority [default: 0, or with --vlan by the traffic class]
    #[arg(long, value_name = "N", value_parser = |text: &str| offer::fitting(text, ServiceLevel::new))]
    pub(crate) service_level: Option<ServiceLevel>,
    /// The retry count of both QPs
    #[arg(long, value_name = "N", default_value = "7", value_parser = offer::parse_retries)]
    pub(crate) retry_count: RetryCount,
    #[command(flatten)]
    pub(crate) offer: OfferArgs,
    #[command(flatten)]
    pub(crate) timers: offer::RequestTimerArgs,
}

#[derive(Debug, Args)]
pub(crate) struct BenchArgs {
    /// A listener to measure against [default: both sides in this process]
    #[arg(value_name = "ADDR:PORT", value_parser = parse_address)]
    pub(crate) address: Option<SocketAddr>,
    /// How many cycles are under way at once [default: 1024, or 128 with a listener, umad or the socket CM]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1 << 20))]
    pub(crate) window: Option<u32>,
    /// How many cycles to run [default: 1000000, or 10000 with a listener, umad or the socket CM]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub(crate) cycles: Option<u64>,
    /// Open this many connections first, and keep them while the cycles run
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(crate) idle: u64,
    /// The local address
    #[arg(long, value_name = "ADDR", value_parser = parse_ip)]
    pub(crate) from: Option<IpAddr>,
    #[command(flatten)]
    pub(crate) repeats: RepeatArgs,
    #[command(flatten)]
    pub(crate) link: LinkArgs,
    /// Print one JSON object
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Debug, Args)]
pub(crate) struct CheckArgs {
    /// A listener that accepts every request, and lets go when its peer disconnects
    #[arg(value_name = "ADDR:PORT", value_parser = parse_address)]
    pub(crate) address: SocketAddr,
    /// The local address [default: the one that routes to the listener]
    #[arg(long, value_name = "ADDR", value_parser = parse_ip)]
    pub(crate) from: Option<IpAddr>,
    /// The UDP port of both sides, in place of 4791
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    pub(crate) udp_port: Option<u16>,
    /// Listen on the address, and test a client that connects to it again and again
    #[arg(long, conflicts_with = "from")]
    pub(crate) listen: bool,
    #[command(flatten)]
    pub(crate) pdata: PdataArgs,
    /// How long each answer may take, up to a day [default: 5s, times a --time-scale above 1]
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    pub(crate) timeout: Option<Duration>,
    /// The design's timers take this many times as long as the protocol says
    #[arg(long, value_name = "F", default_value_t = 1.0)]
    pub(crate) time_scale: f64,
    /// Run this with `sh -c` before each case, to reset the design
    #[arg(long, value_name = "COMMAND")]
    pub(crate) reset: Option<String>,
    /// Write the results as JUnit XML too
    #[arg(long, value_name = "FILE")]
    pub(crate) junit: Option<PathBuf>,
    /// Run only this case; may be repeated
    #[arg(long, value_name = "NAME")]
    pub(crate) case: Vec<String>,
    /// Keep the evidence in a pcap file
    #[arg(long, value_name = "FILE")]
    pub(crate) pcap: Option<PathBuf>,
    /// Print one JSON object a line
    #[arg(long)]
    pub(crate) json: bool,
}

fn parse_keepalive(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text).map_err(|error| error.to_string())? {
        time if time < Duration::from_millis(10) => {
            Err("give at least 10ms, or leave it out".into())
        }
        time => Ok(time),
    }
}

fn parse_timeout(text: &str) -> Result<Duration, humantime::DurationError> {
    humantime::parse_duration(text).map(|time| time.min(Duration::from_secs(24 * 3600)))
}

/// A zone may be an interface's name, as in `[fe80::2%eth0]:7471`.
fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let mut text = text.to_owned();
    if let Some((zone, _)) = text.split_once('%').and_then(|(_, rest)| rest.split_once(']'))
        && zone.parse::<u32>().is_err()
    {
        let unknown = format!("there is no interface {zone:?}: see `ip link`");
        let index = nix::net::if_::if_nametoindex(zone).or(Err(unknown))?;
        text = text.replace(&format!("%{zone}]"), &format!("%{index}]"));
    }
    text.parse().or(Err(
        "write an IP address and a port, as in 192.0.2.2:7471 or [2001:db8::2]:7471".into(),
    ))
}

/// A local address is in the peer's zone, so its own is only checked.
fn parse_ip(text: &str) -> Result<IpAddr, String> {
    match text.contains('%') {
        true => parse_address(&format!("[{text}]:0")).map(|address| address.ip()),
        false => text.parse().or(Err("write an IP address, as in 192.0.2.1".into())),
    }
}

fn parse_pkey(text: &str) -> Result<PKey, &'static str> {
    let pkey = u16::from_str_radix(text.strip_prefix("0x").unwrap_or(text), 16).map(PKey::new);
    let names_a_partition = |pkey: &PKey| !pkey.same_partition(PKey::new(0));
    pkey.ok().filter(names_a_partition).ok_or("write a P_Key in hex, as in 0x8123")
}
