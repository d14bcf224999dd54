//! `cepctl ports`.

use std::io::{self, Write};

use rdma_cep::transport::{Port, UdpOptions, Umad};

use crate::cli::PortsArgs;
use crate::output::json::Object;

/// Tries each transport for real, and sends nothing.
pub(crate) fn run(args: &PortsArgs) -> anyhow::Result<()> {
    let show = |via: &str, device: &str, address: &str, opened: io::Result<()>| {
        let verdict =
            opened.as_ref().map_or_else(|error| format!("no: {error}"), |()| "yes".into());
        if !args.json {
            return writeln!(io::stdout(), "{via:<7} {device:<14} {address:<26} {verdict}");
        }
        let mut object = Object::new();
        object.value("via", via).value("device", device).value("address", address);
        match opened {
            Ok(()) => object.value("status", "usable").print(),
            Err(error) => object.value("status", "unusable").text("why", error).print(),
        }
    };
    if !args.json {
        writeln!(io::stdout(), "{:<7} {:<14} {:<26} USABLE", "VIA", "DEVICE", "ADDRESS")?;
    }
    for interface in if_addrs::get_if_addrs()? {
        let (ip, options) =
            (interface.ip(), UdpOptions::new().scope_id(interface.index.unwrap_or(0)));
        show("udp", &interface.name, &ip.to_string(), options.bind(ip).map(drop))?;
        show("socket", &interface.name, &ip.to_string(), options.port(0).bind(ip).map(drop))?;
    }
    let ports = Port::all()?;
    if ports.is_empty() {
        show("umad", "-", "-", Umad::open([0; 4].into()).map(drop))?;
    }
    for port in ports {
        let mut addresses: Vec<_> = port.gids().map(|gid| gid.ip().to_string()).collect();
        if !port.is_roce() {
            addresses.insert(0, format!("LID {}", port.lid()));
        }
        let down = || io::Error::other("the link is down: see `rdma link`");
        let opened = if port.is_active() { Umad::open_port(&port).map(drop) } else { Err(down()) };
        show("umad", &port.to_string(), &addresses.join(" "), opened)?;
    }
    Ok(())
}
