//! A machine in the lab.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpStream};
use std::time::Duration;

use super::{Process, eventually};

/// A guest, or the lab's own machine.
#[derive(Debug)]
pub struct Host {
    /// Its kernel's name.
    pub name: String,
    /// Its IPv4 address.
    pub ipv4: IpAddr,
    /// Its global IPv6 address.
    pub ipv6: IpAddr,
    /// The address made from its MAC address, which is a guest's first GID.
    pub link_local: Ipv6Addr,
}

impl Host {
    pub(super) fn new(name: &str, number: u8) -> Self {
        Self {
            name: name.into(),
            ipv4: [198, 51, 100, number].into(),
            ipv6: [0x2001, 0xdb8, 0, 0, 0, 0, 0, number.into()].into(),
            link_local: [0xfe80, 0, 0, 0, 0, 0xff, 0xfe00, number.into()].into(),
        }
    }

    fn agent(&self) -> SocketAddr {
        SocketAddr::new(self.ipv4, 2222)
    }

    pub(super) fn await_agent(&self) {
        let connect = || TcpStream::connect_timeout(&self.agent(), Duration::from_millis(500)).ok();
        eventually(&format!("{} to boot", self.name), connect);
    }

    /// Starts a shell command. It is killed when the result is dropped.
    pub fn spawn(&self, command: &str) -> Process {
        Process::new(TcpStream::connect(self.agent()).unwrap(), &self.name, command)
    }

    /// Runs a shell command, which must succeed, and gives its output.
    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        self.spawn(command).succeed()
    }

    /// Loads or unloads `ib_cm` and the modules above it.
    pub fn set_kernel_cm(&self, loaded: bool) {
        self.run(if loaded {
            "for m in $(cat /modules/cm); do [ -d /sys/module/$m ] || insmod /modules/$m.ko || exit; done"
        } else {
            // The remedy that users are given, with an index of the guest's modules for it to read.
            "tree=/tmp/lib/modules/$(uname -r); \
             [ -d $tree ] || { mkdir -p $tree && cp /modules/*.ko $tree && /usr/sbin/depmod -b /tmp 2>/dev/null; }; \
             /usr/sbin/modprobe -d /tmp -r rdma_ucm rdma_cm ib_cm && [ ! -d /sys/module/ib_cm ]"
        });
    }

    /// Waits until some program listens on an rdma_cm port.
    pub fn await_listener(&self, port: u16) {
        let listening = |line: &str| line.contains("LISTEN") && line.contains(&format!(":{port}"));
        eventually("an rdma_cm listener", || {
            self.run("rdma resource show cm_id").lines().any(listening).then_some(())
        });
    }
}
