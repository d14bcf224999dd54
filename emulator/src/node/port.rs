//! One port of a host, with its manager. Its MADs pass through the network, whatever carries them.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{self, Duration};

use rdma_cep::mad::sa::Subnet;
use rdma_cep::mad::{Datagram, Guid, Mtu, Route, Unreachable};
use rdma_cep::transport::{Deliver, Stats, Transport};
use rdma_cep::{Config, Counters, Driver, Instant, Manager};

use super::clock::Clock;
use crate::faults::Faults;
use crate::net::{Hop, Net, PortKey, reversed};
use crate::ucma::host::Adapter;

/// Before a timer runs, up to this many batches are read, so that our own pause is not taken for a peer's silence.
const BATCHES_TO_CATCH_UP: usize = 64;

/// A port that has been opened.
pub(crate) struct Opened {
    /// UDP or umad. A simulated port has none.
    pub(super) wire: Option<Box<dyn Transport>>,
    pub(super) name: String,
    /// The host gives it its key and its type of service.
    pub(super) adapter: Adapter,
    pub(super) config: Config,
    /// The number of the software device that it belongs to.
    pub(super) device: Option<u8>,
    /// That device's MTU, if it is below the largest.
    pub(super) max_mtu: Option<Mtu>,
}

impl Opened {
    pub(crate) fn is_on_infiniband(&mut self) -> bool {
        self.wire.as_mut().is_some_and(|wire| wire.subnet().is_some())
    }
}

/// What a driver takes for its transport. The network fills the inbox and empties the outbox, and the
/// wire answers all questions about itself.
pub(super) struct Mailbox {
    wire: Box<dyn Transport>,
    inbox: Vec<Datagram>,
    outbox: Vec<Datagram>,
}

enum Engine {
    Simulated(Box<Manager>),
    /// The driver, and the MADs that have passed the network and are about to leave.
    Wired(Box<Driver<Mailbox>>, Vec<Datagram>),
}

pub(crate) struct Port {
    pub(crate) key: PortKey,
    pub(crate) name: String,
    /// Whether it belongs to a software device, which its site then names.
    pub(crate) is_soft: bool,
    pub(super) max_mtu: Option<Mtu>,
    engine: Engine,
}

impl Port {
    pub(super) fn new(
        key: PortKey,
        opened: Opened,
        clock: Clock,
        net: &mut Net,
    ) -> io::Result<Self> {
        let Opened { wire, name, config, device, max_mtu, .. } = opened;
        let engine = match wire {
            Some(mut wire) => {
                // This starts the wire's own log of packets.
                net.recording.crossed(&mut *wire, std::iter::empty());
                let mailbox = Mailbox { wire, inbox: Vec::new(), outbox: Vec::new() };
                Engine::Wired(
                    Driver::with_time_scale(mailbox, config, clock.scale)?.into(),
                    Vec::new(),
                )
            }
            None => Engine::Simulated(Manager::new(config, fastrand::u128(..)).into()),
        };
        Ok(Self { key, name, is_soft: device.is_some(), max_mtu, engine })
    }

    pub(crate) fn wire(&self) -> Option<&dyn Transport> {
        match &self.engine {
            Engine::Wired(driver, _) => Some(&*driver.transport().wire),
            Engine::Simulated(_) => None,
        }
    }

    pub(super) fn wire_mut(&mut self) -> Option<&mut (dyn Transport + 'static)> {
        match &mut self.engine {
            Engine::Wired(driver, _) => Some(&mut *driver.transport_mut().wire),
            Engine::Simulated(_) => None,
        }
    }

    pub(crate) fn manager(&self) -> &Manager {
        match &self.engine {
            Engine::Wired(driver, _) => driver.manager(),
            Engine::Simulated(manager) => manager,
        }
    }

    /// The manager, and the time to give it.
    pub(super) fn manager_mut(&mut self, clock: Clock) -> (Instant, &mut Manager) {
        match &mut self.engine {
            Engine::Wired(driver, _) => (driver.now(), driver.manager_mut()),
            Engine::Simulated(manager) => (clock.protocol_time(), manager),
        }
    }

    pub(super) fn counters(&self) -> Counters {
        match &self.engine {
            Engine::Wired(driver, _) => driver.counters(),
            Engine::Simulated(manager) => manager.counters().clone(),
        }
    }

    pub(super) fn deadline(&self, clock: Clock) -> Option<time::Instant> {
        match &self.engine {
            Engine::Wired(driver, _) => driver.deadline(),
            Engine::Simulated(manager) => {
                manager.poll_timeout().map(|due| clock.of_protocol_time(due))
            }
        }
    }

    /// Takes a MAD that has passed the network.
    pub(crate) fn take(&mut self, hop: Hop, datagram: Datagram, clock: Clock) {
        match (&mut self.engine, hop) {
            (Engine::Simulated(manager), _) => {
                manager.handle_mad(clock.protocol_time(), datagram.route(), datagram.mad())
            }
            (Engine::Wired(driver, _), Hop::In(_)) => driver.transport_mut().inbox.push(datagram),
            (Engine::Wired(_, leaving), Hop::Out(_)) => leaving.push(datagram),
        }
    }

    /// Gives the network a batch from the wire, or all that waits there if a timer is due.
    pub(crate) fn read_wire(
        &mut self,
        is_due: bool,
        clock: Clock,
        net: &mut Net,
        faults: &mut Faults,
    ) -> io::Result<()> {
        let (key, mut mads) = (self.key, Vec::new());
        let Some(wire) = self.wire_mut() else { return Ok(()) };
        for _ in 0..if is_due { BATCHES_TO_CATCH_UP } else { 1 } {
            if wire.receive(&mut |route, mad| mads.push(Datagram::new(*route, mad)))? == 0 {
                break;
            }
        }
        net.recording.crossed(wire, mads.iter().map(reversed));
        for mad in &mads {
            net.carry_mad(clock.now(), Hop::In(key), mad, faults);
        }
        Ok(())
    }

    /// Gives the manager the MADs that wait for it. With `has_read`, its timers run too.
    pub(super) fn serve(&mut self, has_read: bool, clock: Clock) -> io::Result<()> {
        match &mut self.engine {
            Engine::Simulated(manager) if has_read => manager.handle_timeout(clock.protocol_time()),
            Engine::Wired(driver, _) if has_read || !driver.transport().inbox.is_empty() => {
                _ = driver.turn(Some(Duration::ZERO))?
            }
            _ => {}
        }
        Ok(())
    }

    /// Gives the network what the manager has queued, and the wire what has passed the network.
    pub(super) fn flush(
        &mut self,
        clock: Clock,
        net: &mut Net,
        faults: &mut Faults,
    ) -> io::Result<()> {
        let hop = Hop::Out(self.key);
        match &mut self.engine {
            Engine::Simulated(manager) => {
                while let Some(datagram) = manager.poll_transmit() {
                    net.carry_mad(clock.now(), hop, &datagram, faults);
                }
            }
            Engine::Wired(driver, leaving) => {
                driver.flush()?;
                let Mailbox { wire, outbox, .. } = driver.transport_mut();
                for datagram in outbox.drain(..) {
                    net.carry_mad(clock.now(), hop, &datagram, faults);
                }
                // Taking them back at once spares the host a second round.
                leaving.extend(std::iter::from_fn(|| net.poll_mad_at(hop)));
                if !leaving.is_empty() {
                    let sent = wire.send(leaving);
                    net.recording.crossed(&mut **wire, leaving.drain(..));
                    leaving.clear();
                    sent?;
                }
            }
        }
        Ok(())
    }

    /// Makes a wire's last messages insist, for up to `limit`. A simulated port's are only lost on purpose.
    pub(crate) fn begin_shutdown(&mut self, limit: Duration) {
        if let Engine::Wired(driver, _) = &mut self.engine {
            driver.begin_shutdown(limit);
        }
    }

    pub(crate) fn is_shut_down(&self) -> bool {
        match &self.engine {
            Engine::Wired(driver, _) => driver.is_shut_down(),
            Engine::Simulated(manager) => manager.unanswered_dreqs() == 0,
        }
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wire.as_fd()
    }
}

impl Transport for Mailbox {
    fn send(&mut self, batch: &[Datagram]) -> io::Result<()> {
        self.outbox.extend_from_slice(batch);
        Ok(())
    }

    fn receive(&mut self, deliver: &mut Deliver<'_>) -> io::Result<usize> {
        let count = self.inbox.len();
        for datagram in self.inbox.drain(..) {
            deliver(datagram.route(), datagram.mad());
        }
        Ok(count)
    }

    fn route(&mut self, peer: IpAddr) -> io::Result<Route> {
        self.wire.route(peer)
    }

    fn local_ip(&self) -> IpAddr {
        self.wire.local_ip()
    }

    fn ca_guid(&self) -> Option<Guid> {
        self.wire.ca_guid()
    }

    fn subnet(&mut self) -> Option<Subnet> {
        self.wire.subnet()
    }

    fn stats(&self) -> Stats {
        self.wire.stats()
    }

    fn poll_unreachable(&mut self) -> Option<(Route, Unreachable)> {
        self.wire.poll_unreachable()
    }
}
