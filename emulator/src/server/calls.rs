//! Carrying out what the clients ask.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use rustix::io::{Errno, Result};

use super::Server;
use super::clients::send;
use crate::protocol::area::{Reply, Response};
use crate::protocol::{ChannelKey, MAX_MESSAGE, Name, Request, Role, Ticket, Welcome};
use crate::report;
use crate::shared_memory::SharedArea;

impl Server {
    /// Takes one message from a client. An error is the server's, and not the client's.
    pub(super) fn serve_client(&mut self, key: ChannelKey) -> io::Result<()> {
        let mut buffer = [0; MAX_MESSAGE];
        let Some(client) = self.clients.get(key) else { return Ok(()) };
        let Some((message, attached)) = client.receive(&mut buffer) else { return Ok(()) };
        let is_sound = match (client.role, Request::decode(message)) {
            _ if message.is_empty() => false,
            (None, _) => self.welcome(key, message),
            (Some(Role::Status), _) => {
                send(&client.fd, &report::answer(&self.cm, self.verbs.as_ref(), message), None)
                    .is_ok()
            }
            (Some(role), Some((request, ticket))) => {
                self.carry_out(key, role, request, ticket, attached).map(|()| true)?
            }
            // These bytes did not come through the shim. Their writer believes that they were a
            // command, so the channel is closed to make its later calls fail.
            (_, None) => false,
        };
        if !is_sound {
            self.drop_client(key);
        }
        Ok(())
    }

    /// Answers a client's hello with its name and its area, or with why it is refused.
    fn welcome(&mut self, key: ChannelKey, hello: &[u8]) -> bool {
        let opened = self.open(key, hello);
        let Some(client) = self.clients.get(key) else { return false };
        match opened {
            Ok((name, area)) => {
                send(&client.fd, &Welcome(Ok(name)).encode(), Some(area.file.as_fd())).is_ok()
            }
            Err(error) => {
                let errno = Errno::from_io_error(&error).unwrap_or(Errno::NOMEM);
                let _ = send(&client.fd, &Welcome(Err(errno.raw_os_error())).encode(), None);
                false
            }
        }
    }

    fn open(&mut self, key: ChannelKey, hello: &[u8]) -> io::Result<(Name, Rc<SharedArea>)> {
        let owner = self.clients.get(key).ok_or(Errno::BADF)?.owner;
        let role = Role::of_hello(hello).ok_or(Errno::PROTO)?;
        let (name, area) = self.clients.admit(key, role)?;
        match (role, &mut self.verbs) {
            (Role::Cm, _) => self.cm.open(key, owner),
            (Role::Verbs, Some(verbs)) if owner.foreign_network.is_none() => {
                verbs.open(key, owner, Rc::clone(&area))?;
            }
            (Role::Verbs, _) => return Err(Errno::NODEV.into()),
            (Role::Status, _) => {}
        }
        Ok((name, area))
    }

    fn carry_out(
        &mut self,
        key: ChannelKey,
        role: Role,
        request: Request<'_>,
        ticket: Ticket,
        attached: Option<OwnedFd>,
    ) -> io::Result<()> {
        let result = match request {
            Request::Write { command, .. } if role == Role::Verbs => {
                let result = self.write_to_verbs(key, command, attached);
                // A caller that is woken first may spin on its CQ, and keep us from the processor.
                self.turn_qps()?;
                result
            }
            Request::Write { command, option } => self.write_to_cm(key, command, option),
            Request::Release { id, to } => self.cm.release(key, id, to).map(|()| Vec::new()),
            Request::Resignal => Ok(Vec::new()),
            Request::FetchArea | Request::FetchRings => {
                let rings = self.verbs.as_ref().and_then(|verbs| verbs.rings(key));
                let file = if request == Request::FetchRings {
                    rings
                } else {
                    self.clients.area(key).map(|area| &area.file)
                };
                attached.zip(file).map(|(socket, file)| send(socket, &[0], Some(file.as_fd())));
                return Ok(());
            }
        };
        // An event of this very command can be polled for as soon as the command returns.
        self.publish();
        let Some(client) = self.clients.get(key) else { return Ok(()) };
        let (signal, stale_signal) =
            client.signal.after_call(self.cm.has_events(key), request, &result);
        signal.iter().for_each(|number| _ = send(&client.fd, &number.to_ne_bytes(), None));
        let result = result.map(|bytes| Response::new(&bytes)).map_err(Errno::raw_os_error);
        self.clients.reply(key, ticket, &Reply { result, stale_signal });
        Ok(())
    }

    fn write_to_verbs(
        &mut self,
        key: ChannelKey,
        command: &[u8],
        attached: Option<OwnedFd>,
    ) -> Result<Vec<u8>> {
        let (verbs, now) = (self.verbs.as_mut().ok_or(Errno::NODEV)?, self.cm.host.qp_time());
        let outcome =
            verbs.write(now, key, command, attached.as_ref(), &mut self.cm.host.fabric)?;
        if let Some(made) = outcome.descriptor {
            send(attached.ok_or(Errno::INVAL)?, &[0], Some(made.as_fd()))?;
        }
        Ok(outcome.response)
    }

    /// A port is free as soon as its channel's `close` returns, which may be before we have noticed it.
    fn write_to_cm(&mut self, key: ChannelKey, command: &[u8], option: &[u8]) -> Result<Vec<u8>> {
        loop {
            let result = self.cm.write(key, command, option);
            let is_taken = matches!(result, Err(Errno::ADDRINUSE | Errno::ADDRNOTAVAIL));
            let gone = if is_taken { self.clients.hung_up() } else { Vec::new() };
            if gone.is_empty() {
                return result;
            }
            gone.into_iter().for_each(|key| self.drop_client(key));
        }
    }

    /// Brings the shared areas up to date, and then signals the channels on which events have begun to wait.
    pub(super) fn publish(&mut self) {
        self.cm.take_updates().into_iter().for_each(|update| self.clients.apply(update));
        while let Some(key) = self.cm.poll_filled() {
            if let Some(client) = self.clients.get(key).filter(|_| self.cm.has_events(key))
                && let Some(number) = client.signal.raise()
            {
                let _ = send(&client.fd, &number.to_ne_bytes(), None);
            }
        }
    }

    pub(super) fn drop_client(&mut self, key: ChannelKey) {
        self.cm.close(key);
        self.verbs.iter_mut().for_each(|verbs| verbs.close(key));
        // When the server itself stops, the rows stay, so that the shim can end each ID in order.
        match self.socket {
            Some(_) => self.publish(),
            None => _ = self.cm.take_updates(),
        }
        self.clients.remove(key);
    }
}
