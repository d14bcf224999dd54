//! The server's socket in the file system, and who may connect to it.

use std::fs::{self, Permissions};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use super::wire::{Role, Welcome};

/// It is removed when this is dropped.
pub(super) struct Socket {
    pub(super) fd: OwnedFd,
    pub(super) path: PathBuf,
}

/// Who may connect.
pub(super) struct Access {
    pub(super) mode: u32,
    pub(super) group: Option<u32>,
}

impl Access {
    /// Those who may both read and write the umad device `node`. Without one, only its owner.
    pub(super) fn like(node: Option<&Path>) -> Self {
        let Some(device) = node.and_then(|node| fs::metadata(node).ok()) else {
            return Self { mode: 0o600, group: None };
        };
        let classes = [0o060, 0o006].into_iter().filter(|both| device.mode() & both == *both);
        let mode = classes.fold(0o600, |mode, both| mode | both);
        Self { mode, group: (mode & 0o060 != 0).then_some(device.gid()) }
    }
}

fn new_socket(flags: SocketFlags) -> rustix::io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags | SocketFlags::CLOEXEC, None)
}

fn address(path: &Path) -> anyhow::Result<SocketAddrUnix> {
    let too_long =
        || anyhow!("{} is too long for a socket: the limit is 107 bytes", path.display());
    SocketAddrUnix::new(path).ok().filter(|_| path.as_os_str().len() < 108).ok_or_else(too_long)
}

impl Socket {
    pub(super) fn listen(path: &Path, access: &Access) -> anyhow::Result<Self> {
        let path = path::absolute(path)?;
        let (address, shown) = (address(&path)?, path.display().to_string());
        if let Ok(old) = fs::symlink_metadata(&path) {
            match net::connect(new_socket(SocketFlags::NONBLOCK)?, &address) {
                _ if !old.file_type().is_socket() => {
                    bail!("{shown} is not a socket: use another --socket")
                }
                // Its server was killed.
                Err(Errno::CONNREFUSED) => fs::remove_file(&path)?,
                _ => bail!("a server is already at {shown}: stop it, or use another --socket"),
            }
        }
        let fd = new_socket(SocketFlags::NONBLOCK)?;
        (path.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| Ok(net::bind(&fd, &address)?))
            .with_context(|| format!("cannot make {shown}, so run as root or use --socket"))?;
        let socket = Self { fd, path };
        // Nobody can connect before `listen`, so the mode that `bind` gave is never of use.
        chown(&socket.path, None, access.group)
            .with_context(|| format!("cannot give {shown} its group, so use --socket-group"))?;
        fs::set_permissions(&socket.path, Permissions::from_mode(access.mode))?;
        net::listen(&socket.fd, i32::MAX)?;
        Ok(socket)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Connects to the server, or says how to get one.
pub(super) fn connect(path: &Path, role: Role) -> anyhow::Result<OwnedFd> {
    let (fd, shown) = (new_socket(SocketFlags::empty())?, path.display());
    match net::connect(&fd, &address(path)?) {
        Ok(()) => {}
        Err(Errno::NOENT | Errno::CONNREFUSED) => bail!(
            "no server is at {shown}: start one with `cepctl serve --via umad`, \
             or name its socket with --socket"
        ),
        Err(Errno::ACCESS) => bail!(
            "this user may not connect to {shown}: join its group, \
             or give the server another --socket-group or --socket-mode"
        ),
        Err(errno) => bail!("cannot connect to {shown}: {errno}"),
    }
    let patience = Some(std::time::Duration::from_secs(10));
    net::sockopt::set_socket_timeout(&fd, net::sockopt::Timeout::Recv, patience)?;
    // A server that has no room says so and hangs up, perhaps before this is sent.
    let _ = net::send(&fd, &role.hello(), SendFlags::NOSIGNAL);
    let mut buffer = [0; 64];
    let len = net::recv(&fd, &mut buffer, RecvFlags::empty()).map_or(0, |(len, _)| len);
    match Welcome::decode(&buffer[..len]).map(|welcome| welcome.errno) {
        Some(0) => Ok(fd),
        Some(errno) if errno == Errno::MFILE.raw_os_error() => {
            bail!("the server at {shown} has no room for this user: see `cepctl status`")
        }
        Some(_) => bail!("the server at {shown} is another version of cepctl: restart it"),
        None => bail!("the server at {shown} does not answer: check that it is not stopped"),
    }
}
