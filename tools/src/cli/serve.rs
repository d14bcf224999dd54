//! The flags of `serve`, `run` and `status`.

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use clap::Args;
use rdma_cep_emulator::protocol::{DEFAULT_SOCKET, SOCKET_VARIABLE};

use super::{LinkArgs, parse_address};

#[derive(Debug, Args)]
pub(crate) struct ServerArgs {
    /// The server's socket
    #[arg(long, value_name = "PATH", env = SOCKET_VARIABLE, default_value = DEFAULT_SOCKET)]
    pub(crate) socket: PathBuf,
}

#[derive(Debug, Args)]
#[command(mut_arg("via", |via| via.default_value("umad")))]
pub(crate) struct ServeArgs {
    /// An address or GID of each port to own [default: every port that is free]
    #[arg(value_name = "ADDR")]
    pub(crate) addresses: Vec<IpAddr>,
    /// The type of service, or traffic class, of a RoCE connection whose program sets none
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(crate) tos: u8,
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
pub(crate) struct RunArgs {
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

fn parse_mode(text: &str) -> Result<u32, &'static str> {
    let mode = u32::from_str_radix(text, 8).ok();
    mode.filter(|mode| *mode <= 0o777).ok_or("write three octal digits, as in 660")
}

fn parse_group(text: &str) -> Result<u32, &'static str> {
    let named = nix::unistd::Group::from_name(text).ok().flatten().map(|group| group.gid.as_raw());
    named.or(text.parse().ok()).ok_or("there is no such group: see `getent group`")
}
