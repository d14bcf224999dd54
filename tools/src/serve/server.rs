//! `cepctl serve`: one thread that serves the port and every client.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rdma_cep::Counters;
use rdma_cep::transport::Transport;
use rustix::event::{EventfdFlags, Timespec, epoll, eventfd};
use rustix::io::Errno;

use super::clients::{ClientKey, Clients};
use super::device::Device;
use super::network::Network;
use super::rows;
use super::socket::{Access, Socket};
use super::wire::{self, Request, Role};
use crate::cli::ServeArgs;
use crate::live::log::Log;
use crate::live::metrics;
use crate::live::report::Report;
use crate::live::runtime::{SHUTDOWN_LIMIT, Stop};

/// What the poller watches besides the clients, whose keys follow these.
const SOCKET: u64 = 0;
const TRANSPORT: u64 = 1;
const SIGNAL: u64 = 2;
/// The most commands of one client in a turn.
const COMMANDS_AT_ONCE: usize = 64;

struct Server {
    device: Device<Network>,
    clients: Clients,
    poller: OwnedFd,
    /// Readable after a signal.
    signal: OwnedFd,
    log: Log,
    json: bool,
    /// A copy for the metrics, if they are served.
    counters: Option<Arc<Mutex<Counters>>>,
    send_errors: u64,
}

pub(crate) async fn run(args: ServeArgs) -> anyhow::Result<()> {
    let mut recording = crate::live::link::Recording::default();
    let network = Network::open(&args.link, args.address, &mut recording)?;
    let mut access = Access::like(network.node.as_deref());
    if args.socket_group.is_some() {
        access = Access { mode: 0o660, group: args.socket_group };
    }
    access.mode = args.socket_mode.unwrap_or(access.mode);
    let mut stop = Stop::new()?;
    let socket = Socket::listen(&args.server.socket, &access)?;

    let counters = args.metrics.map(|_| Arc::<Mutex<Counters>>::default());
    let metrics = args.metrics.zip(counters.clone()).map(|(address, counters)| {
        metrics::serve(address, move || {
            counters.lock().unwrap_or_else(PoisonError::into_inner).clone()
        })
    });
    let (metrics, log) = (metrics.transpose()?, Log::start(args.json));
    recording.keep()?;
    log.print(rows::serving(&network.name, &socket.path, metrics, args.json));
    let mut server = Server {
        device: Device::new(network, fastrand::u16(..)),
        clients: Clients::new(SIGNAL),
        poller: epoll::create(epoll::CreateFlags::CLOEXEC)?,
        signal: eventfd(0, EventfdFlags::CLOEXEC)?,
        log,
        json: args.json,
        counters,
        send_errors: 0,
    };
    let signal = server.signal.try_clone()?;
    let mut serving = tokio::task::spawn_blocking(move || {
        let served = server.serve(socket).and_then(|()| server.wind_down());
        let counters = server.device.host.driver.counters();
        (served, server.log.flush(), counters)
    });
    let (served, is_output_free, counters) = loop {
        match stop.unless_signalled(&mut serving).await {
            Some(ended) => break ended?,
            None => _ = rustix::io::write(&signal, &1u64.to_ne_bytes())?,
        }
    };
    if is_output_free {
        Report::new(args.json).counters(&counters)?;
    }
    Ok(served?)
}

impl Server {
    /// Serves until a signal comes, or the transport dies.
    fn serve(&mut self, socket: Socket) -> io::Result<()> {
        let transport = self.device.host.driver.transport().as_fd();
        let watched = [socket.fd.as_fd(), transport, self.signal.as_fd()];
        for (fd, key) in watched.into_iter().zip([SOCKET, TRANSPORT, SIGNAL]) {
            epoll::add(&self.poller, fd, epoll::EventData::new_u64(key), epoll::EventFlags::IN)?;
        }
        while self.turn(Some(&socket), None)? {}
        Ok(())
    }

    /// Lets go of every client, and waits for the peers to hear of it. A second signal ends the wait.
    fn wind_down(&mut self) -> io::Result<()> {
        self.clients.keys().into_iter().for_each(|key| self.drop_client(key));
        self.device.host.driver.flush()?;
        let deadline = Some(Instant::now() + SHUTDOWN_LIMIT);
        while self.device.host.driver.manager().unanswered_dreqs() > 0
            && Some(Instant::now()) < deadline
            && self.turn(None, deadline)?
        {}
        Ok(())
    }

    /// Takes one batch from each client that has any, and one from the transport. Gives `false`
    /// after a signal.
    fn turn(&mut self, socket: Option<&Socket>, deadline: Option<Instant>) -> io::Result<bool> {
        let driver = &self.device.host.driver;
        let grace =
            self.device.deadline().map(|due| Instant::now() + due.duration_since(driver.now()));
        let due = driver.deadline().into_iter().chain(grace).min();
        let wake_at = due.into_iter().chain(deadline).min();
        let left = wake_at.map(|time| time.saturating_duration_since(Instant::now()));
        // Old kernels take only milliseconds that fit an `int`.
        let timeout =
            left.and_then(|left| Timespec::try_from(left.min(Duration::from_secs(60))).ok());
        let mut ready = [MaybeUninit::uninit(); 256];
        let ready = match epoll::wait(&self.poller, &mut ready, timeout.as_ref()) {
            Err(Errno::INTR) => return Ok(true),
            ready => ready?.0,
        };
        let mut has_input = due.is_some_and(|due| due <= Instant::now());
        for (key, flags) in ready.iter().map(|event| (event.data.u64(), event.flags)) {
            match (key, socket) {
                (SIGNAL, _) => {
                    rustix::io::read(&self.signal, &mut [0; 8])?;
                    return Ok(false);
                }
                (TRANSPORT, _) => has_input = true,
                // A failure concerns only the one who connected.
                (SOCKET, Some(socket)) => _ = self.clients.accept(&socket.fd, &self.poller),
                _ => self.serve_client(key, flags),
            }
        }
        if has_input {
            self.hear_network()?;
        }
        self.device.host.driver.flush()?;
        self.tell();
        Ok(true)
    }

    fn hear_network(&mut self) -> io::Result<()> {
        let driver = &mut self.device.host.driver;
        driver.turn(Some(Duration::ZERO))?;
        let send_errors = driver.transport().stats().send_errors;
        if std::mem::replace(&mut self.send_errors, send_errors) != send_errors {
            self.device.give_up_on_absent_peers();
        }
        self.device.hear();
        Ok(())
    }

    /// Tells the channels, the log and the metrics what has happened.
    fn tell(&mut self) {
        self.device.deliver(|key, delivery| {
            let Some(channel) = self.clients.get(key) else { return false };
            match channel.send(&delivery.encode()) {
                Ok(()) => return true,
                // It has gone, and is dropped once its last commands have been read.
                Err(Errno::PIPE | Errno::CONNRESET) => {}
                Err(_) => channel.watch_room(&self.poller, key, true),
            }
            false
        });
        for (news, entry) in self.device.take_news() {
            self.log.print(rows::news(news, &entry, self.json));
        }
        if let Some(counters) = &self.counters {
            *counters.lock().unwrap_or_else(PoisonError::into_inner) =
                self.device.host.driver.counters();
        }
    }

    fn serve_client(&mut self, key: ClientKey, ready: epoll::EventFlags) {
        if let Some(channel) =
            self.clients.get(key).filter(|_| ready.contains(epoll::EventFlags::OUT))
        {
            channel.watch_room(&self.poller, key, false);
            self.device.note_room(key);
        }
        let mut buffer = [0; wire::MAX_MESSAGE];
        for _ in 0..COMMANDS_AT_ONCE {
            if !self.hear_client(key, &mut buffer) {
                break;
            }
        }
    }

    /// Takes one message. Says whether its sender did not wait, and so may have sent more.
    fn hear_client(&mut self, key: ClientKey, buffer: &mut [u8]) -> bool {
        let Some(client) = self.clients.get(key) else { return false };
        let Some(message) = client.receive(buffer) else { return false };
        let is_sound = match client.role {
            _ if message.is_empty() => false,
            None => self.welcome(key, message),
            Some(Role::Channel) => {
                return Request::decode(message).is_some_and(|request| {
                    self.carry_out(key, &request);
                    request.line.is_none()
                });
            }
            // The shim sends a byte to learn whether we are still here.
            Some(Role::Line) => true,
            Some(Role::Status) => {
                let first = wire::take(&mut &*message).map_or(0, u32::from_ne_bytes);
                client.send(&rows::page(&self.device, first)).is_ok()
            }
        };
        if !is_sound {
            self.drop_client(key);
        }
        false
    }

    fn welcome(&mut self, key: ClientKey, hello: &[u8]) -> bool {
        let role = self.clients.welcome(key, hello);
        if let (Some(Role::Channel), Some(client)) = (role, self.clients.get(key)) {
            self.device.open(key, client.owner());
        }
        role.is_some()
    }

    fn carry_out(&mut self, channel: ClientKey, request: &Request<'_>) {
        let Some(token) = &request.line else {
            return self.device.keep_promise(channel, request.command);
        };
        let Some((key, line)) = self.clients.line(token) else { return };
        let reply = self.device.write(channel, &mut line.caller, request.command, request.option);
        // An event of this very command can be polled for as soon as it returns.
        self.tell();
        if self.clients.get(key).is_some_and(|line| line.send(&reply.encode()).is_err()) {
            self.drop_client(key);
        }
    }

    fn drop_client(&mut self, key: ClientKey) {
        if let Some(client) = self.clients.remove(key) {
            self.device.forget(client.caller);
        }
        self.device.close(key);
    }
}
