//! The connections to the server's socket, and what each user may hold through them.

use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::{fs, io};

use rustc_hash::FxHashMap;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, SocketFlags};
use rustix::process::{self, Resource};
use rustix::thread::futex;

use super::files::ContextFiles;
use super::peer;
use super::replies::Outlet;
use super::socket::{receive, send};
use crate::abi::protocol::{ChannelKey, Welcome};
use crate::allowance::{Allowance, Allowances, Charge, Owner};
use crate::refusal::{Refusal, Result};

/// The most descriptors and mappings for all clients. Linux's own limit on mappings may be lower.
const MAX_DESCRIPTORS: u64 = 1 << 17;
/// What is left for the server's own use. A shared one has wires, multicast groups and metrics.
const SPARE_IF_PRIVATE: u64 = 32;
const SPARE_IF_SHARED: u64 = 192;
const SPARE_MAPPINGS: u64 = 1024;
/// This bit is set in each client's key, so that the poller's other keys are free.
pub(super) const CLIENT_BIT: u64 = 1 << 63;

/// What a connection is for, with what that needs.
pub(super) enum Purpose {
    /// Its hello has yet to come.
    Unknown,
    Cm,
    Verbs(ContextFiles),
    Control,
    /// Its host, and the messages that its socket has had no room for.
    Netlink(u8, VecDeque<Vec<u8>>),
}

pub(super) struct Client {
    pub(super) fd: OwnedFd,
    pub(super) owner: Owner,
    pub(super) purpose: Purpose,
    _charge: Charge,
}

/// Invariant: each client is watched by both pollers, and counted for its user.
pub(super) struct Clients {
    pub(super) all: FxHashMap<ChannelKey, Client>,
    /// Each user's allowances, and how many clients share them.
    users: FxHashMap<u32, (Allowances, usize)>,
    descriptors: Allowance,
    /// How many of those one user may have. A private device has no shares.
    share: Option<u64>,
    /// This poller reports only clients that have hung up.
    hangups: OwnedFd,
    own_network: Option<u64>,
}

/// How many descriptors and mappings the server can have for its clients, and the limit that says so.
fn room(spare: u64) -> (u64, String) {
    let mut files = process::getrlimit(Resource::Nofile);
    files.current = files.maximum;
    let _ = process::setrlimit(Resource::Nofile, files);
    let files = process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let mappings = fs::read_to_string("/proc/sys/vm/max_map_count")
        .ok()
        .and_then(|text| text.trim().parse().ok());
    let mappings: u64 = mappings.unwrap_or(u64::MAX);
    let limits = [
        (files.saturating_sub(spare).max(16), format!("`ulimit -Hn` is {files}: raise it")),
        (
            mappings.saturating_sub(SPARE_MAPPINGS),
            format!("vm.max_map_count is {mappings}: raise it"),
        ),
        (MAX_DESCRIPTORS, format!("it keeps {MAX_DESCRIPTORS} at most: close some channels")),
    ];
    limits.into_iter().min().expect("there are three")
}

impl Clients {
    pub(super) fn new(own_network: Option<u64>, is_private: bool) -> io::Result<Self> {
        let (amount, limit) = room(if is_private { SPARE_IF_PRIVATE } else { SPARE_IF_SHARED });
        let refusal = Refusal::at_limit(
            Errno::MFILE,
            format!("the server has used up its descriptors, and {limit}"),
        );
        Ok(Self {
            all: FxHashMap::default(),
            users: FxHashMap::default(),
            descriptors: Allowance::new(amount, refusal),
            share: (!is_private).then_some(amount / 4),
            hangups: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            own_network,
        })
    }

    /// What a user may still hold.
    pub(super) fn allowances_of(&self, user: u32) -> Allowances {
        if let Some((allowances, _)) = self.users.get(&user) {
            return allowances.clone();
        }
        Allowances::new(self.share.map_or(self.descriptors.clone(), |share| {
            let why = format!("user {user} has its quarter of the server's descriptors, {share}: close some channels");
            self.descriptors.share(share, Refusal::at_limit(Errno::MFILE, why))
        }))
    }

    /// Takes the next connection. It fails only if a limit refuses that.
    pub(super) fn accept(&mut self, socket: impl AsFd, poller: impl AsFd) -> Result<()> {
        let Ok(fd) = net::accept_with(socket, SocketFlags::CLOEXEC) else { return Ok(()) };
        let Ok(owner) = peer::owner(&fd, self.own_network) else { return Ok(()) };
        let allowances = self.allowances_of(owner.user);
        // A client may have an area to itself, which takes a second descriptor.
        let _charge =
            allowances.descriptors.take(2).inspect_err(|refusal| refuse(&fd, refusal.errno))?;
        let Ok(key) = getrandom::u64().map(|random| random | CLIENT_BIT) else { return Ok(()) };
        let watched =
            epoll::add(poller, &fd, EventData::new_u64(key), EventFlags::IN).and_then(|()| {
                epoll::add(&self.hangups, &fd, EventData::new_u64(key), EventFlags::HUP)
            });
        if watched.is_ok() {
            self.users.entry(owner.user).or_insert((allowances, 0)).1 += 1;
            self.all.insert(key, Client { fd, owner, purpose: Purpose::Unknown, _charge });
        }
        Ok(())
    }

    pub(super) fn keys(&self) -> Vec<ChannelKey> {
        self.all.keys().copied().collect()
    }

    /// Some of the clients that have hung up, and are still here.
    pub(super) fn hung_up(&self) -> Vec<ChannelKey> {
        let mut ready = [MaybeUninit::uninit(); 64];
        let ready = epoll::wait(&self.hangups, &mut ready, Some(&Timespec::default()))
            .map(|(ready, _)| &*ready);
        ready.unwrap_or_default().iter().map(|event| event.data.u64()).collect()
    }

    pub(super) fn remove(&mut self, key: ChannelKey) {
        let Some(client) = self.all.remove(&key) else { return };
        if let Some((allowances, count @ 2..)) = self.users.remove(&client.owner.user) {
            self.users.insert(client.owner.user, (allowances, count - 1));
        }
    }
}

/// Tells a connection why it is not served.
pub(super) fn refuse(fd: &OwnedFd, errno: Errno) {
    // Hanging up on an unread hello would reset the connection, and lose the refusal.
    let _ = net::shutdown(fd, net::Shutdown::Read);
    receive(fd, &mut [0]);
    let _ = send(fd, &Welcome(Err(errno.raw_os_error())).encode(), None);
}

impl Outlet for Clients {
    fn signal(&self, channel: ChannelKey, number: u64) {
        if let Some(client) = self.all.get(&channel) {
            let _ = send(&client.fd, &number.to_ne_bytes(), None);
        }
    }

    fn wake(&self, word: &AtomicU32) {
        let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
    }
}
