//! The flags of `decode`, `encode` and `explain`.

use std::net::IpAddr;
use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use rdma_cep_diagnose::explain::{Fault, Outcome};
use rdma_cep_diagnose::services;

#[derive(Debug, Args)]
pub(crate) struct InputArgs {
    /// Files of pcap or pcapng, plain or under gzip, xz or zstd, or hex dumps; - for standard input
    #[arg(default_value = "-", value_name = "FILE")]
    pub(crate) files: Vec<PathBuf>,
    /// The UDP port that carries RoCEv2
    #[arg(long, value_name = "N", default_value_t = rdma_cep::mad::roce::PORT)]
    pub(crate) udp_port: u16,
    /// Print one JSON object a line
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(Debug, Args)]
pub(crate) struct DecodeArgs {
    #[command(flatten)]
    pub(crate) input: InputArgs,
    /// Put InfiniBand's path queries in the JSON too; the text always has them
    #[arg(long)]
    pub(crate) paths: bool,
}

#[derive(Debug, Args)]
pub(crate) struct ExplainArgs {
    #[command(flatten)]
    pub(crate) input: InputArgs,
    /// Take a packet that comes twice for one that was sent twice, however soon, as on simulated time
    #[arg(long)]
    pub(crate) keep_repeats: bool,
    /// Draw the ladder diagrams in an SVG file too
    #[arg(long, value_name = "FILE")]
    pub(crate) svg: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) filter: FilterArgs,
}

#[derive(Debug, Args)]
pub(crate) struct FilterArgs {
    /// Show at most this many connections, troubled ones first [default: 20, or all with --json]
    #[arg(long, value_name = "N")]
    pub(crate) limit: Option<usize>,
    /// Show only the connection with this number
    #[arg(long, value_name = "N")]
    pub(crate) connection: Option<usize>,
    /// Only connections from or to this IP address or GID
    #[arg(long, value_name = "ADDR")]
    pub(crate) host: Option<IpAddr>,
    /// Only connections from or to this rdma_cm port
    #[arg(long, value_name = "N")]
    pub(crate) port: Option<u16>,
    /// Only connections of this service
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(services::names().collect::<std::collections::BTreeSet<_>>()))]
    pub(crate) service: Option<String>,
    /// Only connections that ended so
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(Outcome::NAMES).try_map(|name| name.parse::<Outcome>()))]
    pub(crate) outcome: Option<Outcome>,
    /// Only connections with this finding
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(Fault::NAMES).try_map(|name| name.parse::<Fault>()))]
    pub(crate) finding: Option<Fault>,
}

#[derive(Debug, Args)]
pub(crate) struct EncodeArgs {
    /// JSON objects as `decode --json` prints them; - for standard input
    #[arg(default_value = "-")]
    pub(crate) file: PathBuf,
    /// Write a pcap file, in place of one packet of hex a line
    #[arg(long, value_name = "FILE")]
    pub(crate) pcap: Option<PathBuf>,
}
