//! The flags and the pings of the stock `rping`.

use std::io;
use std::net::{IpAddr, UdpSocket};

use clap::Parser;

#[derive(Parser)]
#[command(group = clap::ArgGroup::new("role").required(true))]
pub(crate) struct Args {
    /// Be the server
    #[arg(short, group = "role")]
    pub(crate) server: bool,
    /// Be the client
    #[arg(short, group = "role", requires = "address")]
    pub(crate) client: bool,
    /// The server's address
    #[arg(short, default_value = "::")]
    pub(crate) address: IpAddr,
    /// The server's port
    #[arg(short, default_value_t = 7174)]
    pub(crate) port: u16,
    /// How many pings the client sends; 0 is without end
    #[arg(short = 'C', default_value_t = 0)]
    count: u64,
    /// The size of a ping
    #[arg(short = 'S', default_value_t = 64, value_parser = clap::value_parser!(u16).range(32..))]
    pub(crate) size: u16,
    /// Print each ping
    #[arg(short)]
    pub(crate) verbose: bool,
    /// Compare what comes back with what was sent
    #[arg(short = 'V')]
    validate: bool,
}

impl Args {
    /// Our address that faces the server.
    pub(crate) fn local_address(&self) -> io::Result<IpAddr> {
        let any: IpAddr = if self.address.is_ipv4() { [0; 4].into() } else { [0; 16].into() };
        let route = UdpSocket::bind((any, 0))?;
        route.connect((self.address, self.port))?;
        Ok(route.local_addr()?.ip())
    }

    /// The number and the text of each ping.
    pub(crate) fn pings(&self) -> impl Iterator<Item = (u64, Vec<u8>)> {
        (0..).take_while(|&number| self.count == 0 || number < self.count).map(|number| {
            let letters = (b'A'..=b'z').cycle().skip(number as usize % 58);
            let text = format!("rdma-ping-{number}: ").into_bytes().into_iter().chain(letters);
            (number, text.take(usize::from(self.size) - 1).chain([0]).collect())
        })
    }

    /// Compares and prints what came back, as the flags ask.
    pub(crate) fn check_echo(&self, number: u64, text: &[u8], echo: &[u8]) -> Result<(), String> {
        if self.validate && echo != text {
            return Err(format!("ping {number} came back changed"));
        }
        if self.verbose {
            show("ping data", echo);
        }
        Ok(())
    }
}

pub(crate) fn show(label: &str, bytes: &[u8]) {
    let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    // Only control bytes need escapes, and the stock tool's pings hold backslashes.
    println!("{label}: {}", text.escape_ascii().to_string().replace(r"\\", r"\"));
}
