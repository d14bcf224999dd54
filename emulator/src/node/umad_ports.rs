//! Claiming RDMA ports, at the start and when a device comes later.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rdma_cep::mad::Gid;
use rdma_cep::transport::{Port, Umad};

use super::port::Opened;
use super::probe;
use crate::log::LogEntry;
use crate::ucma::{self, host::Adapter};

const SCAN_INTERVAL: Duration = Duration::from_secs(1);
/// udev makes a new device's node a moment after sysfs shows it, so a failure is tried this often.
const TRIES: u8 = 5;

pub(super) struct UmadPorts {
    /// The names of the ports that the operator chose. `None` stands for all.
    wanted: Option<BTreeSet<String>>,
    /// The node of each port that we hold.
    held: BTreeMap<String, PathBuf>,
    /// The devices in sysfs, by inode. Listing the ports themselves can cost commands to firmware.
    seen: BTreeSet<u64>,
    tries_left: u8,
    last_scan: Instant,
    has_kernel_device: bool,
}

fn devices() -> BTreeSet<u64> {
    fs::read_dir("/sys/class/infiniband_mad")
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.ino())
        .collect()
}

fn open(port: &Port) -> io::Result<Opened> {
    let (umad, facts, mut config) = (Umad::open_port(port)?, probe::facts_of(port), ucma::config());
    config.ca_ack_delay = facts.ack_delay.unwrap_or(config.ca_ack_delay);
    let adapter = Adapter {
        key: 0,
        guid: port.ca_guid(),
        device_index: facts.device_index,
        port: port.number(),
        is_roce: port.is_roce(),
        first_gid: port.gids().next().unwrap_or(Gid::NONE),
        default_tos: 0,
    };
    let transport = Box::new(if facts.requires_grh { umad.with_global_queries() } else { umad });
    Ok(Opened {
        wire: Some(transport),
        name: port.to_string(),
        adapter,
        config,
        device: None,
        max_mtu: None,
    })
}

impl UmadPorts {
    /// It fails unless each port that is named can be had, or with no name, at least one.
    pub(super) fn claim(
        addresses: &[IpAddr],
        log: &mut Vec<LogEntry>,
    ) -> io::Result<(Self, Vec<Opened>)> {
        let named = addresses.iter().map(|&ip| Port::with_address(ip).map(|port| port.to_string()));
        let takes_all = addresses.is_empty() || addresses.iter().any(IpAddr::is_unspecified);
        let mut ports = Self {
            wanted: (!takes_all).then(|| named.collect()).transpose()?,
            held: BTreeMap::new(),
            seen: devices(),
            tries_left: 0,
            last_scan: Instant::now(),
            has_kernel_device: false,
        };
        let (opened, mut failures) = ports.open_missing();
        if opened.is_empty() || (!takes_all && !failures.is_empty()) {
            // With no failure there is no port at all, which `with_address` explains.
            let no_port =
                || Port::with_address(Gid::NONE.ip()).err().unwrap_or(ErrorKind::NotFound.into());
            return Err(failures.pop().unwrap_or_else(no_port));
        }
        log.extend(
            failures.iter().map(|why| LogEntry::Warning(format!("a port is not served: {why}"))),
        );
        ports.check_kernel_device(log);
        Ok((ports, opened))
    }

    fn open_missing(&mut self) -> (Vec<Opened>, Vec<io::Error>) {
        let (mut opened, mut failures) = (Vec::new(), Vec::new());
        for port in Port::all().unwrap_or_default() {
            let name = port.to_string();
            if !self.held.contains_key(&name)
                && self.wanted.as_ref().is_none_or(|wanted| wanted.contains(&name))
            {
                match open(&port) {
                    Ok(it) => {
                        self.held.insert(name, port.node().to_owned());
                        opened.push(it);
                    }
                    Err(error) => failures.push(error),
                }
            }
        }
        (opened, failures)
    }

    pub(super) fn nodes(&self) -> Vec<PathBuf> {
        self.held.values().cloned().collect()
    }

    pub(super) fn forget(&mut self, name: &str) {
        self.held.remove(name);
        self.tries_left = TRIES;
    }

    pub(super) fn next_scan(&self) -> Instant {
        self.last_scan + SCAN_INTERVAL
    }

    /// Opens the ports that have come since the last scan.
    pub(super) fn scan(&mut self, log: &mut Vec<LogEntry>) -> Vec<Opened> {
        self.last_scan = Instant::now();
        self.check_kernel_device(log);
        let devices = devices();
        if !devices.is_subset(&self.seen) {
            self.tries_left = TRIES;
        }
        self.seen = devices;
        let Some(left) = self.tries_left.checked_sub(1) else { return Vec::new() };
        let (opened, failures) = self.open_missing();
        let is_final = left == 0 || failures.iter().all(|why| why.kind() == ErrorKind::AddrInUse);
        self.tries_left = if is_final { 0 } else { left };
        log.extend(
            failures
                .iter()
                .filter(|_| is_final)
                .map(|why| LogEntry::Warning(format!("a port is not served: {why}"))),
        );
        opened
    }

    fn check_kernel_device(&mut self, log: &mut Vec<LogEntry>) {
        let is_there = Path::new("/sys/class/misc/rdma_cm").exists();
        if is_there && !self.has_kernel_device {
            let ports = self.held.keys().cloned().collect::<Vec<_>>().join(", ");
            log.push(LogEntry::Warning(format!(
                "the kernel's rdma_cm device is there, but hears nothing on {ports}: \
                 start the programs that use those with `cepctl run`"
            )));
        }
        self.has_kernel_device = is_there;
    }
}
