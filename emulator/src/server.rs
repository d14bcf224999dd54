//! The server: one thread that serves the ports and every client.

pub(crate) mod board;
mod calls;
pub(crate) mod clients;
mod peer;
#[cfg(test)]
mod schedules;
pub mod socket;

use std::io;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;

use self::clients::{CLIENT_BIT, Clients};
use self::socket::Socket;
use crate::machine::{Machine, Notice};
use crate::report::LogEntry;
use crate::ucma::Device;
use crate::ucma::host::{Adapter, AdapterKey};

/// What the poller watches besides the clients and the adapters.
const SOCKET: u64 = 1 << 32;
const STOP: u64 = SOCKET + 1;
const NOTICES: u64 = SOCKET + 2;
/// The most announcements of the kernel that one turn reads.
const NOTICES_AT_ONCE: usize = 64;

/// Call [`turn`](Self::turn) until it says to stop, and then [`wind_down`](Self::wind_down).
pub struct Server {
    cm: Device<Machine>,
    clients: Clients,
    poller: OwnedFd,
    /// `None` once the server is winding down.
    socket: Option<Socket>,
    stop: OwnedFd,
}

fn watch(poller: &OwnedFd, fd: impl AsFd, key: u64) -> io::Result<()> {
    Ok(epoll::add(poller, fd, epoll::EventData::new_u64(key), epoll::EventFlags::IN)?)
}

impl Server {
    /// A write of up to eight bytes to `stop` ends the turn that is under way.
    pub fn new(machine: Machine, socket: Socket, stop: OwnedFd) -> io::Result<Self> {
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        watch(&poller, &socket.fd, SOCKET)?;
        watch(&poller, &stop, STOP)?;
        watch(&poller, &machine.routing.notices, NOTICES)?;
        let adapters: Vec<_> = machine.served.values().map(|port| port.adapter).collect();
        let clients = Clients::new(peer::network_of(&socket.fd))?;
        let cm = Device::new(machine, fastrand::u16(..));
        let mut server = Self { cm, clients, poller, socket: Some(socket), stop };
        adapters.into_iter().try_for_each(|adapter| server.add_adapter(adapter))?;
        Ok(server)
    }

    /// The ports.
    pub fn machine(&self) -> &Machine {
        &self.cm.host
    }

    /// What has happened since the last call.
    pub fn take_log(&mut self) -> Vec<LogEntry> {
        let steps =
            self.cm.take_milestones().into_iter().map(|(step, id)| LogEntry::Id(step, id.into()));
        steps.chain(mem::take(&mut self.cm.host.log)).collect()
    }

    /// Waits for work, and takes one request from each client and one batch from each port that has
    /// any. Gives `false` once it is told to stop.
    pub fn turn(&mut self) -> io::Result<bool> {
        self.turn_until(None)
    }

    /// Lets go of every client, and gives the peers up to `limit` to acknowledge that. Another stop
    /// ends the wait.
    pub fn wind_down(&mut self, limit: Duration) -> io::Result<()> {
        self.socket = None;
        self.cm.host.served.values_mut().for_each(|port| port.driver.begin_shutdown(limit));
        self.clients.keys().into_iter().for_each(|key| self.drop_client(key));
        let end = Instant::now() + limit;
        while self.turn_until(Some(end))?
            && Instant::now() < end
            && !self.cm.host.served.values().all(|port| port.driver.is_shut_down())
        {}
        Ok(())
    }

    fn turn_until(&mut self, end: Option<Instant>) -> io::Result<bool> {
        let machine = &self.cm.host;
        let timers = machine.served.values().filter_map(|port| port.driver.deadline());
        let others =
            [end, machine.next_scan(), self.cm.deadline().map(|due| machine.to_system(due))];
        let left = timers
            .chain(others.into_iter().flatten())
            .min()
            .map(|due| due.saturating_duration_since(Instant::now()));
        // Old kernels take only milliseconds that fit an `int`.
        let timeout =
            left.and_then(|left| Timespec::try_from(left.min(Duration::from_secs(60))).ok());
        let mut ready = [MaybeUninit::uninit(); 256];
        let ready = match epoll::wait(&self.poller, &mut ready, timeout.as_ref()) {
            Err(Errno::INTR) => return Ok(true),
            ready => ready?.0,
        };
        let (mut has_input, mut goes_on) = (Vec::new(), true);
        for key in ready.iter().map(|event| event.data.u64()) {
            match (key, &self.socket) {
                (CLIENT_BIT.., _) => self.serve_client(key),
                (STOP, _) => goes_on = rustix::io::read(&self.stop, &mut [0; 8]).is_err(),
                (NOTICES, _) => self.read_notices(),
                // A failure concerns only the one who connected.
                (SOCKET, socket) => {
                    socket.iter().for_each(|it| _ = self.clients.accept(&it.fd, &self.poller))
                }
                _ => has_input.push(key as AdapterKey),
            }
        }
        self.turn_ports(&has_input)?;
        self.publish();
        Ok(goes_on)
    }

    fn turn_ports(&mut self, has_input: &[AdapterKey]) -> io::Result<()> {
        let (now, mut failures) = (Instant::now(), Vec::new());
        for (&key, port) in &mut self.cm.host.served {
            if has_input.contains(&key) || port.driver.deadline().is_some_and(|due| due <= now) {
                failures
                    .extend(port.driver.turn(Some(Duration::ZERO)).err().map(|error| (key, error)));
            }
        }
        self.cm.react();
        for (&key, port) in &mut self.cm.host.served {
            failures.extend(port.driver.flush().err().map(|error| (key, error)));
        }
        for (key, error) in failures {
            if self.cm.host.served.contains_key(&key) {
                self.cm.remove_adapter(key);
                self.cm.host.drop_port(key, error)?;
            }
        }
        if self.cm.host.next_scan().is_some_and(|due| due <= now) {
            self.cm
                .host
                .claim_new_ports()?
                .into_iter()
                .try_for_each(|adapter| self.add_adapter(adapter))?;
        }
        Ok(())
    }

    fn add_adapter(&mut self, adapter: Adapter) -> io::Result<()> {
        self.cm.add_adapter(adapter);
        watch(
            &self.poller,
            self.cm.host.served[&adapter.key].driver.transport(),
            adapter.key.into(),
        )
    }

    fn read_notices(&mut self) {
        for _ in 0..NOTICES_AT_ONCE {
            match self.cm.host.routing.next_notice() {
                Some(Notice::Neighbour { interface, ip, mac }) => {
                    self.cm.note_neighbour(interface, ip, mac)
                }
                Some(Notice::Failover { interface }) => self.cm.note_failover(interface),
                Some(Notice::Other) => {}
                None => break,
            }
        }
    }
}
