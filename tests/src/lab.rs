//! Real kernels under QEMU, as Soft-RoCE hosts on a private network.
//!
//! The lab runs in network and process namespaces of its own. Nothing that it sends can leave, and
//! nothing that it starts can outlive it.

mod host;
mod loss;
mod process;

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

pub use host::Host;
pub use loss::{Link, Loss};
pub use process::{Line, Process};

/// The longest wait for anything. It is only ever reached by a failure.
const PATIENCE: Duration = Duration::from_secs(150);
const INSIDE: &str = "RDMA_CEP_LAB_INSIDE";
/// The programs of this workspace that run in the lab, under the build's folder.
const PROGRAMS: [&str; 12] = [
    "cepctl",
    "examples/agent",
    "examples/cep-peer",
    "examples/client",
    "examples/custom_stack",
    "examples/loads",
    "examples/nvme",
    "examples/own_socket",
    "examples/rping",
    "examples/soft_rping",
    "examples/tokio_server",
    "examples/udapl-peer",
];

/// The folder that `tests/lab/setup` made, if `RDMA_CEP_LAB` names it.
pub fn cache() -> Option<PathBuf> {
    env::var_os("RDMA_CEP_LAB").map(PathBuf::from)
}

/// The name and the image folder of each kernel.
pub fn kernels(cache: &Path) -> Vec<(String, PathBuf)> {
    let list =
        fs::read_to_string(cache.join("kernels")).expect("tests/lab/setup lists the kernels");
    list.lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(name, image)| (name.into(), cache.join(image)))
        .collect()
}

/// Starts this program again in new namespaces, unless it is in them.
pub fn isolate() {
    if env::var_os(INSIDE).is_some() && std::process::id() == 1 {
        return;
    }
    let mut unshare = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        unshare.arg("--map-root-user");
    }
    unshare.args(["--net", "--pid", "--mount-proc", "--kill-child"]).env(INSIDE, "1");
    let path = format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or_default());
    let error = unshare
        .env("PATH", path)
        .arg(env::current_exe().unwrap())
        .args(env::args_os().skip(1))
        .exec();
    panic!("cannot run unshare: {error}");
}

/// Polls `condition` until it gives something.
#[track_caller]
pub fn eventually<T>(what: &str, mut condition: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = condition() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

/// The lab's own machine and its guests.
#[derive(Debug)]
pub struct Lab {
    /// This machine, in the lab's namespace. It has no RDMA device.
    pub host: Host,
    /// At least two, even if that repeats a kernel.
    pub guests: Vec<Host>,
    folder: PathBuf,
}

impl Lab {
    /// Builds the network and boots the guests.
    pub fn boot(cache: &Path) -> Self {
        assert!(env::var_os(INSIDE).is_some() && std::process::id() == 1, "call `isolate` first");
        // The guests mount this folder, and an ordinary user runs programs from it.
        let folder = tempfile::Builder::new().prefix("rdma-cep-lab-").tempdir().unwrap().keep();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        let build = env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned();
        let compiled = fs::read_dir(cache.join("bin")).unwrap().map(|entry| entry.unwrap().path());
        for program in PROGRAMS.iter().map(|name| build.join(name)).chain(compiled) {
            // Ours must not hide the stock rping.
            let name = program.file_name().filter(|name| *name != "rping");
            let name = name.unwrap_or("our-rping".as_ref());
            let copied = fs::copy(&program, folder.join(name));
            copied.unwrap_or_else(|error| {
                panic!("{}: {error}; tests/run builds it", program.display())
            });
        }

        let mut kernels = kernels(cache);
        kernels.extend(kernels.first().cloned().filter(|_| kernels.len() == 1));
        let mut lab = Self { host: Host::new("host", 1), guests: Vec::new(), folder };
        lab.build_network(kernels.len());
        let path = format!("{}:{}", lab.folder.display(), env::var("PATH").unwrap());
        lab.start(
            "host",
            Command::new(lab.folder.join("agent")).arg(lab.host.ipv4.to_string()).env("PATH", path),
        );
        lab.start(
            "tcpdump",
            Command::new("tcpdump")
                .args("-i br0 -Z root -U -w lab.pcap not tcp port 2222".split(' ')),
        );
        for ((name, image), number) in kernels.iter().zip(2..) {
            lab.start(&format!("console-{number}"), &mut lab.qemu(image, number));
            lab.guests.push(Host::new(name, number));
        }
        println!(
            "lab: consoles and the capture are in {}, which a failure keeps",
            lab.folder.display()
        );
        lab.guests.iter().chain([&lab.host]).for_each(Host::await_agent);
        lab
    }

    fn build_network(&self, guests: usize) {
        let mut script = format!(
            "echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
             ip link set lo up
             ip link add br0 address 02:00:00:00:00:01 up type bridge
             ip address add {}/24 dev br0
             ip address add {}/64 dev br0 nodad\n",
            self.host.ipv4, self.host.ipv6
        );
        for number in (2..).take(guests) {
            script += &format!(
                "ip tuntap add tap{number} mode tap; ip link set tap{number} master br0 up\n"
            );
        }
        assert!(
            Command::new("bash").args(["-ec", &script]).status().unwrap().success(),
            "cannot build the network"
        );
    }

    fn qemu(&self, image: &Path, number: u8) -> Command {
        let mut qemu = Command::new("qemu-system-x86_64");
        // Software emulation on purpose: a nested /dev/kvm can exist and still hang the guest.
        // Under QEMU 7.2, Linux 6.12 has crashed with garbage in EFLAGS after its allocator's CMPXCHG16B.
        qemu.args(
            "-accel tcg -cpu max,cx16=off -m 1536 -nodefaults -no-reboot -display none -serial stdio"
                .split(' '),
        )
        .args([
            "-kernel".as_ref(),
            image.join("vmlinuz").as_os_str(),
            "-initrd".as_ref(),
            image.join("initrd").as_os_str(),
        ])
        .args([
            "-append",
            &format!("console=ttyS0 loglevel=5 panic=-1 mitigations=off guest={number}"),
        ])
        .args(["-virtfs", "local,path=/usr,mount_tag=usr,security_model=none,readonly=on"])
        .args([
            "-virtfs",
            &format!("local,path={},mount_tag=job,security_model=none", self.folder.display()),
        ])
        .args(["-netdev", &format!("tap,id=net,ifname=tap{number},script=no,downscript=no")])
        .args([
            "-device",
            &format!("virtio-net-pci,netdev=net,romfile=,mac=02:00:00:00:00:{number:02x}"),
        ]);
        qemu
    }

    #[expect(clippy::zombie_processes, reason = "they end with the process namespace")]
    fn start(&self, name: &str, command: &mut Command) {
        let log = fs::File::create(self.folder.join(format!("{name}.log"))).unwrap();
        command
            .current_dir(&self.folder)
            .stdin(Stdio::null())
            .stderr(log.try_clone().unwrap())
            .stdout(log);
        command.spawn().unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
    }

    /// Removes the consoles and the capture.
    pub fn discard_evidence(&self) {
        fs::remove_dir_all(&self.folder).unwrap();
    }
}
