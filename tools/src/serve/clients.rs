//! The connections to the server's socket. No send to one ever waits.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::{fs, io};

use rustix::event::epoll;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags};
use rustix::process::{self, Resource};

use super::device::{Caller, ChannelKey, Owner};
use super::wire::{MAX_UNREAD, Role, Token, Welcome};

/// The most connections of all users. One user may have a quarter of them.
const MAX_CLIENTS: u64 = 1 << 16;
/// Descriptors that are left for the transport, the metrics and a refusal.
const SPARE_DESCRIPTORS: u64 = 128;
/// The kernel doubles this, and charges over 512 bytes for an event. So a channel's socket holds fewer
/// than [`MAX_UNREAD`].
const CHANNEL_BUFFER: usize = 256 * MAX_UNREAD;
const CAP_NET_BIND_SERVICE: u64 = 1 << 10;

/// Never used twice. A channel has the same key in the device.
pub(super) type ClientKey = ChannelKey;

pub(super) struct Client {
    fd: OwnedFd,
    pid: i32,
    user: u32,
    /// `None` until its hello.
    pub(super) role: Option<Role>,
    token: Token,
    /// Only a line uses it.
    pub(super) caller: Caller,
}

impl Client {
    /// It fails if the client has gone, or has stopped reading.
    pub(super) fn send(&self, message: &[u8]) -> rustix::io::Result<()> {
        net::send(&self.fd, message, SendFlags::NOSIGNAL | SendFlags::DONTWAIT).map(drop)
    }

    /// One message, which is empty if the client has gone.
    pub(super) fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        match net::recv(&self.fd, &mut *buffer, RecvFlags::DONTWAIT) {
            // It left events unread. That is said once, ahead of its last commands.
            Err(Errno::CONNRESET) => self.receive(buffer),
            Err(Errno::AGAIN | Errno::INTR) => None,
            received => Some(&buffer[..received.map_or(0, |(len, _)| len)]),
        }
    }

    /// Whether the poller is to report room in its socket, beside input.
    pub(super) fn watch_room(&self, poller: impl AsFd, key: ClientKey, is_wanted: bool) {
        let mut flags = epoll::EventFlags::IN;
        flags.set(epoll::EventFlags::OUT, is_wanted);
        epoll::modify(poller, &self.fd, epoll::EventData::new_u64(key), flags)
            .expect("each client is watched");
    }

    pub(super) fn owner(&self) -> Owner {
        let is_privileged = self.user == 0 || may_bind_low_ports(self.pid).unwrap_or(false);
        Owner { pid: self.pid, user: self.user, is_privileged }
    }
}

/// Only an ambient capability counts, as systemd grants it. Any other could belong to a program that
/// the client has executed since it connected. And one in a namespace of its own is free to all.
fn may_bind_low_ports(pid: i32) -> Option<bool> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let ambient = status.lines().find_map(|line| line.strip_prefix("CapAmb:"))?;
    let users = |process: &str| fs::read(format!("/proc/{process}/uid_map")).ok();
    let has_it = u64::from_str_radix(ambient.trim(), 16).ok()? & CAP_NET_BIND_SERVICE != 0;
    Some(has_it && users(&pid.to_string())? == users("self")?)
}

/// Invariant: each client is watched by the poller and counted for its user, and a line is also
/// listed by its token.
pub(super) struct Clients {
    all: HashMap<ClientKey, Client>,
    lines: HashMap<Token, ClientKey>,
    of_user: HashMap<u32, u64>,
    limit: u64,
    last_key: ClientKey,
}

impl Clients {
    /// Keys begin after `last_key`.
    pub(super) fn new(last_key: ClientKey) -> Self {
        let mut files = process::getrlimit(Resource::Nofile);
        files.current = files.maximum;
        let _ = process::setrlimit(Resource::Nofile, files);
        let files = process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let limit = files.saturating_sub(SPARE_DESCRIPTORS).clamp(8, MAX_CLIENTS);
        Self {
            all: HashMap::new(),
            lines: HashMap::new(),
            of_user: HashMap::new(),
            limit,
            last_key,
        }
    }

    pub(super) fn accept(&mut self, socket: impl AsFd, poller: impl AsFd) -> io::Result<()> {
        let fd = net::accept_with(socket, SocketFlags::CLOEXEC)?;
        let peer = net::sockopt::socket_peercred(&fd)?;
        let (pid, user) = (peer.pid.as_raw_nonzero().get(), peer.uid.as_raw());
        let client = Client {
            fd,
            pid,
            user,
            role: None,
            token: Token::default(),
            caller: Caller::default(),
        };
        let of_user = self.of_user.get(&user).copied().unwrap_or(0);
        if self.all.len() as u64 >= self.limit || of_user >= self.limit / 4 {
            // Hanging up on an unread hello would reset the connection, and lose the refusal.
            net::shutdown(&client.fd, net::Shutdown::Read)?;
            client.receive(&mut [0]);
            let refusal = Welcome { errno: Errno::MFILE.raw_os_error(), ..Welcome::default() };
            return Ok(client.send(&refusal.encode())?);
        }
        self.last_key += 1;
        let key = epoll::EventData::new_u64(self.last_key);
        epoll::add(poller, &client.fd, key, epoll::EventFlags::IN)?;
        self.of_user.insert(user, of_user + 1);
        self.all.insert(self.last_key, client);
        Ok(())
    }

    /// Answers a client's hello, and gives the role that it may have.
    pub(super) fn welcome(&mut self, key: ClientKey, hello: &[u8]) -> Option<Role> {
        let client = self.all.get_mut(&key)?;
        let roles = [Role::Channel, Role::Line, Role::Status];
        client.role = roles.into_iter().find(|role| role.hello() == hello);
        getrandom::fill(&mut client.token).ok()?;
        if client.role == Some(Role::Channel) {
            net::sockopt::set_socket_send_buffer_size(&client.fd, CHANNEL_BUFFER).ok()?;
        }
        if client.role == Some(Role::Line) {
            self.lines.insert(client.token, key);
        }
        let errno = client.role.map_or(Errno::PROTO.raw_os_error(), |_| 0);
        client.send(&Welcome { errno, token: client.token }.encode()).ok()?;
        client.role
    }

    pub(super) fn get(&self, key: ClientKey) -> Option<&Client> {
        self.all.get(&key)
    }

    pub(super) fn line(&mut self, token: &Token) -> Option<(ClientKey, &mut Client)> {
        let key = *self.lines.get(token)?;
        Some((key, self.all.get_mut(&key)?))
    }

    pub(super) fn keys(&self) -> Vec<ClientKey> {
        self.all.keys().copied().collect()
    }

    pub(super) fn remove(&mut self, key: ClientKey) -> Option<Client> {
        let client = self.all.remove(&key)?;
        self.lines.remove(&client.token);
        if let Some(count @ 2..) = self.of_user.remove(&client.user) {
            self.of_user.insert(client.user, count - 1);
        }
        Some(client)
    }
}
