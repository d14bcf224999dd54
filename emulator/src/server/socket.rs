//! The server's socket in the file system, who may connect to it, and passing messages. No send ever waits.

use std::fs::{self, Permissions};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::path::{self, Path, PathBuf};

use anyhow::{Context, anyhow, bail};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::abi::protocol::{Hello, Role, Welcome};

/// A listening socket. Its file is removed when this is dropped.
pub struct Socket {
    pub(super) fd: OwnedFd,
    /// Its absolute path.
    pub path: PathBuf,
}

/// Who may connect.
pub struct Access {
    /// The socket's permission bits.
    pub mode: u32,
    /// Its group, unless that is the server's own.
    pub group: Option<u32>,
}

impl Access {
    /// Those who may both read and write each of the umad devices `nodes`. With none, only the owner.
    pub fn like(nodes: &[PathBuf]) -> Self {
        let devices: Vec<_> = nodes.iter().filter_map(|node| fs::metadata(node).ok()).collect();
        let Some(group) = devices.first().map(MetadataExt::gid) else {
            return Self { mode: 0o600, group: None };
        };
        let allow = |both: u32| devices.iter().all(|device| device.mode() & both == both);
        let admits_group = allow(0o060) && devices.iter().all(|device| device.gid() == group);
        let mode =
            0o600 | if admits_group { 0o060 } else { 0 } | if allow(0o006) { 0o006 } else { 0 };
        Self { mode, group: admits_group.then_some(group) }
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
    /// Makes the socket. It replaces one that a killed server has left.
    pub fn listen(path: &Path, access: &Access) -> anyhow::Result<Self> {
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
pub(super) fn connect(path: &Path) -> anyhow::Result<OwnedFd> {
    let (fd, shown) = (new_socket(SocketFlags::empty())?, path.display());
    match net::connect(&fd, &address(path)?) {
        Ok(()) => {}
        Err(Errno::NOENT | Errno::CONNREFUSED) => bail!(
            "no server is at {shown}: start one with `cepctl serve`, name its socket with \
             --socket, or give the program a device of its own with `cepctl run --soft`"
        ),
        Err(Errno::ACCESS) => bail!(
            "this user may not connect to {shown}: join its group, \
             or give the server another --socket-group or --socket-mode"
        ),
        Err(errno) => bail!("cannot connect to {shown}: {errno}"),
    }
    let timeout = Some(std::time::Duration::from_secs(10));
    net::sockopt::set_socket_timeout(&fd, net::sockopt::Timeout::Recv, timeout)?;
    // A server that has no room says so and hangs up, perhaps before this is sent.
    let _ = net::send(
        &fd,
        &Hello { role: Role::Control, host: 1, device: 0 }.encode(),
        SendFlags::NOSIGNAL,
    );
    let mut buffer = [0; 64];
    let len = net::recv(&fd, &mut buffer, RecvFlags::empty()).map_or(0, |(len, _)| len);
    match Welcome::decode(&buffer[..len]).map(|welcome| welcome.0) {
        Some(Ok(_)) => Ok(fd),
        Some(Err(errno)) if errno == Errno::MFILE.raw_os_error() => {
            bail!("the server at {shown} has no room for this user: see `cepctl status`")
        }
        Some(_) => bail!("the server at {shown} is another version of cepctl: restart it"),
        None => bail!("the server at {shown} does not answer: check that it is not stopped"),
    }
}

/// Sends one message. It fails if the other end has gone, or has stopped reading.
pub(super) fn send(
    socket: impl AsFd,
    message: &[u8],
    attached: Option<BorrowedFd<'_>>,
) -> rustix::io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if attached.is_some() {
        control.push(SendAncillaryMessage::ScmRights(attached.as_slice()));
    }
    net::sendmsg(
        socket,
        &[IoSlice::new(message)],
        &mut control,
        SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
    )
    .map(drop)
}

/// One message, which is empty if the other end has gone, and the descriptors that came with it.
pub(super) fn receive(socket: impl AsFd, buffer: &mut [u8]) -> Option<(&[u8], Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let len = match net::recvmsg(socket, &mut [IoSliceMut::new(buffer)], &mut control, flags) {
        Err(Errno::AGAIN | Errno::INTR) => return None,
        received => received.map_or(0, |message| message.bytes),
    };
    let attached = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(fds) => Some(fds.collect()),
        _ => None,
    });
    Some((&buffer[..len], attached.unwrap_or_default()))
}
