//! The server: one thread that serves the ports and every client.

pub(crate) mod board;
mod calls;
pub(crate) mod clients;
mod moments;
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
use crate::machine::{Machine, Notice, Served};
use crate::report::LogEntry;
use crate::ucma::Device;
use crate::ucma::host::{Adapter, AdapterKey, Host};
use crate::uverbs::Verbs;

/// What the poller watches besides the clients and the adapters.
const SOCKET: u64 = 1 << 32;
const STOP: u64 = SOCKET + 1;
const NOTICES: u64 = SOCKET + 2;
/// The most announcements of the kernel that one turn reads.
const NOTICES_AT_ONCE: usize = 64;

/// Call [`turn`](Self::turn) until it says to stop, and then [`wind_down`](Self::wind_down).
pub struct Server {
    cm: Device<Machine>,
    /// The software device, if there is one.
    verbs: Option<Verbs>,
    log: Vec<LogEntry>,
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
        machine.routing.iter().try_for_each(|routing| watch(&poller, &routing.notices, NOTICES))?;
        let adapters: Vec<_> = machine.served.values().map(|port| port.adapter).collect();
        // The private device is its command's, in whichever namespace that runs.
        let clients = Clients::new(
            peer::network_of(&socket.fd).filter(|_| !machine.is_private),
            machine.soft_port.is_some(),
        )?;
        let verbs = machine.soft_port.as_ref().map(|port| {
            Verbs::new(port.description.clone(), clients.spare_for_user(), fastrand::u32(..))
        });
        let cm = Device::new(machine, fastrand::u16(..));
        let mut server =
            Self { cm, verbs, log: Vec::new(), clients, poller, socket: Some(socket), stop };
        adapters.into_iter().try_for_each(|adapter| server.add_adapter(adapter))?;
        Ok(server)
    }

    /// The ports.
    pub fn machine(&self) -> &Machine {
        &self.cm.host
    }

    /// What has happened since the last call.
    pub fn take_log(&mut self) -> Vec<LogEntry> {
        let machine = &mut self.cm.host;
        self.log.extend(
            machine
                .faults
                .take_fired()
                .into_iter()
                .map(LogEntry::Fault)
                .chain(machine.log.drain(..)),
        );
        mem::take(&mut self.log)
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
        let scaled = limit.div_f64(self.cm.host.time_scale);
        self.cm.host.served.values_mut().for_each(|port| port.driver.begin_shutdown(scaled));
        self.clients.keys().into_iter().for_each(|key| self.drop_client(key));
        let end = Instant::now() + limit;
        // The first turn only sends, since there may be nothing to wait for.
        let mut until = Instant::now();
        while self.turn_until(Some(until))?
            && Instant::now() < end
            && !self.cm.host.served.values().all(|port| port.driver.is_shut_down())
        {
            until = end;
        }
        Ok(())
    }

    /// The same, where the wait ends at `end`.
    pub fn turn_until(&mut self, end: Option<Instant>) -> io::Result<bool> {
        let machine = &self.cm.host;
        let timers = machine.served.values().filter_map(Served::deadline);
        let of_qps =
            self.verbs.as_ref().and_then(Verbs::deadline).map(|due| machine.qp_time_to_system(due));
        let others = [
            end,
            of_qps,
            machine.fabric.deadline(),
            machine.next_scan(),
            self.cm.deadline().map(|due| machine.to_system(due)),
        ];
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
                (CLIENT_BIT.., _) => self.serve_client(key)?,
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
        self.turn_qps()?;
        self.strike_at_moments();
        self.publish();
        Ok(goes_on)
    }

    fn turn_ports(&mut self, has_input: &[AdapterKey]) -> io::Result<()> {
        let (now, mut failures) = (Instant::now(), Vec::new());
        for (&key, port) in &mut self.cm.host.served {
            if has_input.contains(&key) || port.deadline().is_some_and(|due| due <= now) {
                failures
                    .extend(port.driver.turn(Some(Duration::ZERO)).err().map(|error| (key, error)));
            }
        }
        self.cm.react();
        for (&key, port) in &mut self.cm.host.served {
            failures.extend(port.driver.flush().err().map(|error| (key, error)));
        }
        for (key, error) in failures {
            if !self.cm.host.can_bear(&error) {
                return Err(error);
            }
            self.drop_adapter(key);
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

    fn turn_qps(&mut self) -> io::Result<()> {
        let (now, fabric) = (self.cm.host.qp_time(), &mut self.cm.host.fabric);
        self.verbs.as_mut().map_or(Ok(()), |verbs| fabric.turn(now, verbs))
    }

    fn drop_adapter(&mut self, adapter: AdapterKey) {
        if self.cm.host.served.contains_key(&adapter) {
            self.cm.remove_adapter(adapter);
            self.cm.host.drop_port(adapter);
        }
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
            match self.cm.host.next_notice() {
                Some(Notice::Neighbour { interface, ip, mac }) => {
                    self.cm.note_neighbour(interface, ip, mac)
                }
                Some(Notice::Failover { interface }) => {
                    let mac = self.cm.host.mac(interface);
                    self.cm.note_failover(interface, mac);
                }
                Some(Notice::Other) => {}
                None => break,
            }
        }
    }
}
