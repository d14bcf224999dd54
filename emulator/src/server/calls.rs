//! Carrying out what the clients ask.

use std::os::fd::{AsFd, OwnedFd};

use rustix::io::{Errno, Result};

use super::Server;
use super::clients::send;
use crate::protocol::area::{Reply, Response};
use crate::protocol::{ChannelKey, MAX_MESSAGE, Request, Role};
use crate::report;

impl Server {
    /// Takes one message from a client.
    pub(super) fn serve_client(&mut self, key: ChannelKey) {
        let mut buffer = [0; MAX_MESSAGE];
        let Some(client) = self.clients.get(key) else { return };
        let Some((message, attached)) = client.receive(&mut buffer) else { return };
        let is_sound = match client.role {
            _ if message.is_empty() => false,
            None => self.welcome(key, message),
            Some(Role::Status) => send(&client.fd, &report::page(&self.cm, message), None).is_ok(),
            Some(role) => self.carry_out(key, role, message, attached),
        };
        if !is_sound {
            self.drop_client(key);
        }
    }

    fn welcome(&mut self, key: ChannelKey, hello: &[u8]) -> bool {
        let role = Role::of_hello(hello).ok_or(Errno::PROTO);
        let role =
            role.and_then(|role| if role == Role::Verbs { Err(Errno::NODEV) } else { Ok(role) });
        if let (Ok(Role::Cm), Some(client)) = (role, self.clients.get(key)) {
            self.cm.open(key, client.owner);
        }
        self.clients.welcome(key, role).is_ok()
    }

    /// Gives `false` for bytes that did not come through the shim. Their writer believes that they
    /// were a command, so the channel is closed to make its later calls fail.
    fn carry_out(
        &mut self,
        key: ChannelKey,
        _role: Role,
        message: &[u8],
        attached: Option<OwnedFd>,
    ) -> bool {
        let Some((request, ticket)) = Request::decode(message) else { return false };
        let result = match request {
            Request::Write { command, option } => self.write_to_cm(key, command, option),
            Request::Release { id, to } => self.cm.release(key, id, to).map(|()| Vec::new()),
            Request::Resignal => Ok(Vec::new()),
            Request::FetchArea | Request::FetchRings => {
                if let (Some(socket), Some(area)) = (attached, self.clients.area(key)) {
                    let _ = send(socket, &[0], Some(area.file.as_fd()));
                }
                return true;
            }
        };
        // An event of this very command can be polled for as soon as the command returns.
        self.publish();
        let Some(client) = self.clients.get(key) else { return true };
        let (signal, stale_signal) =
            client.signal.after_call(self.cm.has_events(key), request, &result);
        signal.iter().for_each(|number| _ = send(&client.fd, &number.to_ne_bytes(), None));
        let result = result.map(|bytes| Response::new(&bytes)).map_err(Errno::raw_os_error);
        self.clients.reply(key, ticket, &Reply { result, stale_signal });
        true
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
        // When the server itself stops, the rows stay, so that the shim can end each ID in order.
        match self.socket {
            Some(_) => self.publish(),
            None => _ = self.cm.take_updates(),
        }
        self.clients.remove(key);
    }
}
