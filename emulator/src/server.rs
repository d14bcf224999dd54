//! The server: one thread that gives the [`World`] its clients' calls and its wires' packets.
//!
//! | File | Job |
//! |---|---|
//! | [`socket`], `peer` | The listening socket, and who has connected |
//! | `files`, `clients` | The descriptors that the server holds for each client |
//! | `replies` | The server's half of a call |
//! | `sysfs`, `netlink` | How programs find the software devices |
//! | [`control`] | The questions and orders of `cepctl` itself |
//! | `calls` | Taking one message of a client |

mod calls;
mod clients;
pub mod control;
mod files;
mod netlink;
mod peer;
mod replies;
#[cfg(test)]
mod schedules;
pub mod socket;
mod sysfs;

use std::io;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use rdma_cep::mad::Gid;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use self::clients::{CLIENT_BIT, Clients};
use self::replies::Replies;
use self::socket::Socket;
use self::sysfs::Sysfs;
use crate::abi::yielding::{BRIEF_WAIT, Yielder};
use crate::memory::pipe::HasLostEvents;
use crate::ucma::host::AdapterKey;
use crate::world::World;

/// What the poller watches besides the clients and the wires.
const SOCKET: u64 = 1 << 32;
const STOP: u64 = SOCKET + 1;
const NOTICES: u64 = SOCKET + 2;
/// The poller counts in milliseconds, so the server does not sleep for a wait that is far shorter.
const SHORTEST_SLEEP: Duration = Duration::from_micros(100);
/// Old kernels take only milliseconds that fit an `int`.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

/// Call [`turn`](Self::turn) until it says to stop, and then [`wind_down`](Self::wind_down).
pub struct Server {
    /// What is served.
    pub world: World,
    clients: Clients,
    replies: Replies,
    sysfs: Sysfs,
    poller: OwnedFd,
    /// `None` once the server is winding down.
    socket: Option<Socket>,
    /// The addresses whose sockets are watched for room.
    full: Vec<Gid>,
    buffer: Vec<u8>,
    has_lost_events: HasLostEvents,
    /// Calls come in runs, so after one the server looks for the next until this time, and only then sleeps.
    awake_until: Option<Instant>,
    yielder: Yielder,
}

fn watch(poller: &OwnedFd, fd: impl AsFd, key: u64) -> io::Result<()> {
    Ok(epoll::add(poller, fd, EventData::new_u64(key), EventFlags::IN)?)
}

impl Server {
    /// Serves `world` on `socket`. The software devices' files are put beside that.
    pub fn new(world: World, socket: Socket) -> anyhow::Result<Self> {
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        watch(&poller, &socket.fd, SOCKET)?;
        if let Some(notices) = world.nodes[0].notices() {
            watch(&poller, notices, NOTICES)?;
        }
        // The private device is its command's, in whichever namespace that runs.
        let own_network = peer::network_of(&socket.fd).filter(|_| !world.is_private);
        let mut server = Self {
            clients: Clients::new(own_network, world.is_private)?,
            replies: Replies::default(),
            sysfs: Sysfs::new(socket.path.with_file_name("")),
            poller,
            socket: Some(socket),
            full: Vec::new(),
            buffer: vec![0; control::MAX_QUESTION],
            has_lost_events: HasLostEvents::default(),
            awake_until: None,
            yielder: Yielder::NEW,
            world,
        };
        server.replies.has_spare_core =
            std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1);
        server.root_of(1)?;
        server.follow_world()?;
        Ok(server)
    }

    /// Makes each turn give `false` while `stop` is readable.
    pub fn stop_on(&self, stop: impl AsFd) -> io::Result<()> {
        watch(&self.poller, stop, STOP)
    }

    /// The folder that stands for the root of a host, if that has software devices.
    pub fn root_of(&mut self, host: u8) -> anyhow::Result<Option<PathBuf>> {
        let root = self.world.has_soft_devices().then(|| self.sysfs.show(&self.world, host, false));
        root.transpose().context("cannot write the device's files beside its socket")
    }

    /// Waits for work until `end` at most, and takes one request from each client and one batch from
    /// each wire that has any. Gives `false` if it is told to stop.
    pub fn turn(&mut self, end: Option<Instant>) -> io::Result<bool> {
        let left = self.time_to_sleep(self.world.deadline().into_iter().chain(end).min());
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        let mut ready = [MaybeUninit::uninit(); 256];
        let ready = match epoll::wait(&self.poller, &mut ready, timeout.as_ref()) {
            Err(Errno::INTR) => return Ok(true),
            ready => ready?.0,
        };
        let (mut has_input, mut has_notices, mut goes_on) = (Vec::new(), false, true);
        for key in ready.iter().map(|event| event.data.u64()) {
            match key {
                CLIENT_BIT.. => self.serve_client(key),
                STOP => goes_on = false,
                NOTICES => has_notices = true,
                SOCKET => self.accept(),
                _ => has_input.push(key as AdapterKey),
            }
        }
        self.awake_until = (self.replies.has_spare_core && !ready.is_empty())
            .then(|| Instant::now() + BRIEF_WAIT)
            .or(self.awake_until);
        self.world.turn(&has_input, has_notices)?;
        self.follow_world()?;
        Ok(goes_on)
    }

    /// How long the poller may wait, if there is work at `due`. `None` is for ever.
    fn time_to_sleep(&mut self, due: Option<Instant>) -> Option<Duration> {
        if due.is_none() && self.awake_until.is_none() {
            return None;
        }
        let now = Instant::now();
        let left = due.map(|due| due.saturating_duration_since(now).min(LONGEST_SLEEP));
        self.awake_until.take_if(|until| *until <= now);
        if left.is_some_and(|left| left < SHORTEST_SLEEP) {
            if left != Some(Duration::ZERO) {
                std::thread::yield_now();
            }
            return Some(Duration::ZERO);
        }
        let stays_awake = self.awake_until.is_some() && self.yielder.try_yield(now).is_some();
        if stays_awake { Some(Duration::ZERO) } else { left }
    }

    /// Lets go of every client, and gives the peers up to `limit` to acknowledge that. A stop ends the wait.
    pub fn wind_down(&mut self, limit: Duration) -> io::Result<()> {
        self.socket = None;
        self.world.begin_shutdown(limit);
        for key in self.clients.keys() {
            self.drop_client(key);
        }
        let end = Instant::now() + limit;
        // The first turn only sends, since there may be nothing to wait for.
        let mut until = Instant::now();
        while self.turn(Some(until))? && Instant::now() < end && !self.world.is_shut_down() {
            until = end;
        }
        Ok(())
    }

    fn accept(&mut self) {
        let Some(socket) = &self.socket else { return };
        // A failure concerns only the one who has connected.
        if let Err(refusal) = self.clients.accept(&socket.fd, &self.poller) {
            self.world.warn(format!("opening a device fails with {refusal}"));
        }
    }

    /// Passes on all that has changed in the world, and watches its wires.
    fn follow_world(&mut self) -> io::Result<()> {
        self.replies.publish(&mut self.world, &self.clients);
        self.announce_changes();
        if self.has_lost_events.take() {
            let words = "events are lost, since a program's channel is full of unread ones: \
                         read them with ibv_get_cq_event or ibv_get_async_event";
            self.world.warn(words.into());
        }
        let ports = &self.world.nodes[0].machine.ports;
        for key in mem::take(&mut self.world.news.wires) {
            if let Some(wire) = ports.get(&key.adapter).and_then(|port| port.wire()) {
                watch(&self.poller, wire, key.adapter.into())?;
            }
        }
        if !self.world.shared.net.full_sockets().eq(self.full.iter().copied()) {
            self.full = self.world.shared.net.full_sockets().collect();
            for (&adapter, wire) in ports.iter().filter_map(|(key, port)| Some((key, port.wire()?)))
            {
                let is_full = self.full.contains(&wire.local_ip().into());
                let flags = if is_full { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
                epoll::modify(&self.poller, wire, EventData::new_u64(adapter.into()), flags)?;
            }
        }
        Ok(())
    }

    /// A program reads sysfs when it is told of a change, so that is written first.
    fn announce_changes(&mut self) {
        for (device, events) in mem::take(&mut self.world.news.changes) {
            let host = self.world.shared.net.sites[device].host;
            if self.sysfs.shows(host)
                && let Err(error) = self.sysfs.show(&self.world, host, false)
            {
                self.world
                    .warn(format!("sysfs is out of date, since it cannot be written: {error}"));
            }
            for event in events {
                self.world.verbs.announce(device, event);
            }
        }
    }
}
