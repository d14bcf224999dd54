//! `cepctl ports`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rdma_cep::mad::PKey;
use rdma_cep::transport::{Port, UdpOptions, Umad};

use crate::cli::PortsArgs;
use rdma_cep_diagnose::output::json::Object;

const MLX5_REMEDY: &str = "the mlx5 adapter keeps UDP port 4791 for itself while RoCE is on: use umad, \
                           or set `enable_roce` to false with `devlink dev param set` and reload";

/// Tries each transport for real, and sends nothing.
pub(crate) fn run(args: &PortsArgs) -> anyhow::Result<()> {
    let show = |via: &str,
                device: &str,
                address: &str,
                opened: io::Result<()>,
                native: Option<&Port>| {
        let verdict =
            opened.as_ref().map_or_else(|error| format!("no: {error}"), |()| "yes".into());
        if !args.json {
            let subnet = native.map(|port| format!("\n{:<23}{}", "", subnet_words(port)));
            let subnet = subnet.unwrap_or_default();
            return writeln!(io::stdout(), "{via:<7} {device:<14} {address:<26} {verdict}{subnet}");
        }
        let mut object = Object::new();
        object.value("via", via).value("device", device).value("address", address);
        if let Some(port) = native {
            object.value("gids", port.gids().map(|gid| gid.to_string()).collect::<Vec<_>>());
            object.value("lid", port.lid().get()).value("sm_lid", port.subnet().sm_lid.get());
            object.value("pkeys", port.pkeys().map(PKey::get).collect::<Vec<_>>());
        }
        match opened {
            Ok(()) => object.value("status", "usable").print(),
            Err(error) => object.value("status", "unusable").text("why", error).print(),
        }
    };
    if !args.json {
        writeln!(io::stdout(), "{:<7} {:<14} {:<26} USABLE", "VIA", "DEVICE", "ADDRESS")?;
    }
    let taken = taken_by_mlx5(Path::new("/sys/class/infiniband"));
    for interface in if_addrs::get_if_addrs()? {
        let (ip, options) =
            (interface.ip(), UdpOptions::new().scope_id(interface.index.unwrap_or(0)));
        let udp = if taken.contains(&interface.name) {
            Err(io::Error::other(MLX5_REMEDY))
        } else {
            options.bind(ip).map(drop)
        };
        show("udp", &interface.name, &ip.to_string(), udp, None)?;
        show("socket", &interface.name, &ip.to_string(), options.port(0).bind(ip).map(drop), None)?;
    }
    let ports = Port::all()?;
    if ports.is_empty() {
        show("umad", "-", "-", Umad::open([0; 4].into()).map(drop), None)?;
    }
    for port in ports {
        let mut addresses: Vec<_> = port.gids().map(|gid| gid.ip().to_string()).collect();
        if !port.is_roce() {
            addresses.insert(0, format!("LID {}", port.lid()));
        }
        let down = || io::Error::other("the link is down: see `rdma link`");
        let opened = if port.is_active() { Umad::open_port(&port).map(drop) } else { Err(down()) };
        show(
            "umad",
            &port.to_string(),
            &addresses.join(" "),
            opened,
            Some(&port).filter(|port| !port.is_roce()),
        )?;
    }
    Ok(())
}

fn subnet_words(port: &Port) -> String {
    let partitions: Vec<_> = port.pkeys().map(|pkey| pkey.to_string()).collect();
    format!("SM at LID {}, partitions {}", port.subnet().sm_lid, partitions.join(" "))
}

/// The interfaces that have RoCE on an mlx5 adapter. A bind succeeds there, but nothing arrives.
fn taken_by_mlx5(adapters: &Path) -> Vec<String> {
    let inside = |folder: PathBuf| {
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
    };
    let is_mlx5 = |adapter: &PathBuf| {
        fs::read_link(adapter.join("device/driver"))
            .is_ok_and(|driver| driver.ends_with("mlx5_core"))
    };
    let ports =
        inside(adapters.into()).filter(is_mlx5).flat_map(|adapter| inside(adapter.join("ports")));
    let names = ports.flat_map(|port| inside(port.join("gid_attrs/ndevs")));
    names.filter_map(|name| Some(fs::read_to_string(name).ok()?.trim().to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_interfaces_in_the_gid_table_of_an_mlx5_are_taken() {
        let root = tempfile::tempdir().unwrap();
        for (adapter, driver, interface) in
            [("rocep1s0", "mlx5_core", "eth0.7"), ("irdma0", "ice", "eth1")]
        {
            let adapter = root.path().join(adapter);
            fs::create_dir_all(adapter.join("ports/2/gid_attrs/ndevs")).unwrap();
            fs::create_dir(adapter.join("device")).unwrap();
            fs::write(adapter.join("ports/2/gid_attrs/ndevs/3"), format!("{interface}\n")).unwrap();
            let driver = Path::new("../../bus/pci/drivers").join(driver);
            std::os::unix::fs::symlink(driver, adapter.join("device/driver")).unwrap();
        }
        assert_eq!(taken_by_mlx5(root.path()), ["eth0.7"]);
    }
}
