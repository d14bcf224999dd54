//! Taking one message of a client.

use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;

use super::clients::{Purpose, refuse};
use super::files::ContextFiles;
use super::socket::{receive, send};
use super::{Server, control, netlink};
use crate::abi::codes::verbs_code::{CREATE_COMP_CHANNEL, GET_CONTEXT};
use crate::abi::protocol::{ChannelKey, Deed, File, Hello, Name, Request, Role, Welcome, take};
use crate::faults::Site;
use crate::log::Note;
use crate::memory::process::ProcessMemory;
use crate::memory::{EventQueue, Memory};
use crate::refusal::{Result, refusal};
use crate::verbs::Attached;
use crate::world::Channel;
use crate::{ucma, verbs};

impl Server {
    pub(super) fn serve_client(&mut self, key: ChannelKey) {
        let mut buffer = std::mem::take(&mut self.buffer);
        if self.take_message(key, &mut buffer) == Some(false) {
            self.drop_client(key);
        }
        self.buffer = buffer;
    }

    /// Gives `false` if the client is to be dropped.
    fn take_message(&mut self, key: ChannelKey, buffer: &mut [u8]) -> Option<bool> {
        let client = self.clients.all.get(&key)?;
        if matches!(&client.purpose, Purpose::Netlink(_, outbox) if !outbox.is_empty()) {
            return self.send_netlink(key, Vec::new());
        }
        let (message, attached) = receive(&client.fd, buffer)?;
        match client.purpose {
            _ if message.is_empty() => Some(false),
            Purpose::Unknown => self.welcome(key, message),
            Purpose::Netlink(host, _) => {
                self.send_netlink(key, netlink::answer(&self.world, host, message))
            }
            Purpose::Control => {
                let answer =
                    control::answer(&mut self.world, &mut self.sysfs, client.owner, message);
                // A fault is in force only once the programs can see what it has done.
                self.replies.publish(&mut self.world, &self.clients);
                self.announce_changes();
                Some(send(&self.clients.all[&key].fd, &answer, None).is_ok())
            }
            Purpose::Cm | Purpose::Verbs(_) => {
                Some(self.carry_out(key, message, attached).is_some())
            }
        }
    }

    /// Answers a client's hello with its name and its area, or with why it is refused.
    fn welcome(&mut self, key: ChannelKey, hello: &[u8]) -> Option<bool> {
        let opened = self.open(key, hello);
        let client = self.clients.all.get(&key)?;
        match opened {
            Ok(name) => {
                let area = self.replies.area_file(key).map(AsFd::as_fd);
                Some(
                    send(&client.fd, &Welcome(Ok(name)).encode(), area).is_ok()
                        && name.role != Role::Counters,
                )
            }
            Err(refusal) => {
                refuse(&client.fd, refusal.errno);
                self.world.explain(client.owner, "opening a device", &refusal);
                Some(false)
            }
        }
    }

    fn open(&mut self, key: ChannelKey, hello: &[u8]) -> Result<Name> {
        let hello = Hello::decode(hello)
            .ok_or_else(|| refusal!(PROTO, "the program has the shim of another cepctl"))?;
        let (Hello { role, host, device }, owner) = (hello, self.clients.all[&key].owner);
        self.world.node(host).ok_or_else(|| refusal!(NODEV, "there is no host {host}"))?;
        let (channel, mut area) = (Channel { key, site: Site { host, device }, owner }, 0);
        if matches!(role, Role::Cm | Role::Verbs) {
            area = self.replies.admit(channel, self.world.shared.is_strict)?;
            self.world.note(Note::Opened(owner.pid));
        }
        let purpose = match role {
            Role::Cm => {
                self.world.open_cm(channel);
                Purpose::Cm
            }
            Role::Verbs => Purpose::Verbs(self.open_verbs(channel)?),
            Role::Control => Purpose::Control,
            Role::Netlink => Purpose::Netlink(host, Default::default()),
            Role::Counters => {
                if self.sysfs.shows(host) {
                    self.sysfs
                        .show(&self.world, host, true)
                        .map_err(|error| refusal!(IO, "sysfs cannot be written: {error}"))?;
                }
                Purpose::Unknown
            }
        };
        self.clients.all.get_mut(&key).expect("it has just spoken").purpose = purpose;
        Ok(Name { role, area, channel: key })
    }

    fn open_verbs(&mut self, Channel { key, site, owner }: Channel) -> Result<ContextFiles> {
        let device = self
            .world
            .device_at(site)
            .ok_or_else(|| refusal!(NODEV, "the host has no such device now"))?;
        if owner.foreign_network.is_some() {
            return Err(refusal!(
                NODEV,
                "the program is in another network namespace than the server"
            ));
        }
        let allowances = self.clients.allowances_of(owner.user);
        let files = ContextFiles::new(allowances.descriptors.clone())?;
        self.world.verbs.open(key, (owner, allowances), device, files.rings.clone())?;
        Ok(files)
    }

    /// Sends as much of a netlink answer as fits. The client's next question waits until all has left.
    fn send_netlink(&mut self, key: ChannelKey, messages: Vec<Vec<u8>>) -> Option<bool> {
        let client = self.clients.all.get_mut(&key)?;
        let Purpose::Netlink(_, outbox) = &mut client.purpose else { return None };
        outbox.extend(messages);
        while let Some(message) = outbox.front() {
            match send(&client.fd, message, None) {
                Ok(()) => _ = outbox.pop_front(),
                Err(Errno::AGAIN) => break,
                Err(_) => return Some(false),
            }
        }
        let flags = if outbox.is_empty() { EventFlags::IN } else { EventFlags::OUT };
        Some(epoll::modify(&self.poller, &client.fd, EventData::new_u64(key), flags).is_ok())
    }

    /// `None` for bytes that did not come through the shim. Their writer believes that they were a
    /// command, so the channel is closed to make its later calls fail.
    fn carry_out(&mut self, key: ChannelKey, message: &[u8], attached: Vec<OwnedFd>) -> Option<()> {
        let (channel, (request, ticket, origin)) =
            (self.replies.channel(key)?, Request::decode(message)?);
        let is_verbs = self.files_of(key).is_some();
        self.world.note_origin(channel, &origin);
        let result = match request {
            Request::Write { command, option } if is_verbs => {
                self.write_to_verbs(channel, command, option)
            }
            Request::Write { command, option } => self.write_to_cm(channel, command, option),
            Request::Release { id, to } if !is_verbs => {
                self.world.release(channel, id, to).map(|()| Vec::new())
            }
            Request::Attach if is_verbs => self.attach(key, attached).map(|()| Vec::new()),
            Request::Release { .. } | Request::Attach => {
                Err(refusal!(INVAL, "that is a call of the other device"))
            }
            Request::Resignal => Ok(Vec::new()),
            Request::Fetch(file) => {
                self.send_file(key, file, attached.first());
                return Some(());
            }
            Request::Tell(deed @ Deed::SetsOff { .. }) => {
                self.world.tell(channel, deed);
                return Some(());
            }
            Request::Tell(deed) => {
                self.world.tell(channel, deed);
                Ok(Vec::new())
            }
        };
        // EAGAIN only says that no event waits.
        if let Some(refusal) = result.as_ref().err().filter(|refusal| refusal.errno != Errno::AGAIN)
        {
            let function = match request {
                Request::Write { command, .. } if is_verbs => verbs::function_of(command),
                Request::Write { command, .. } => ucma::abi::function_of(command),
                _ if is_verbs => "ibv_reg_mr",
                _ => "rdma_migrate_id",
            };
            self.world.explain(channel.owner, function, refusal);
        }
        self.announce_changes();
        self.replies.reply(&mut self.world, key, (request, ticket), result, &self.clients);
        Some(())
    }

    fn files_of(&mut self, key: ChannelKey) -> Option<&mut ContextFiles> {
        match &mut self.clients.all.get_mut(&key)?.purpose {
            Purpose::Verbs(files) => Some(files),
            _ => None,
        }
    }

    fn send_file(&self, key: ChannelKey, file: File, socket: Option<&OwnedFd>) {
        let files_of = |key| match &self.clients.all.get(&key)?.purpose {
            Purpose::Verbs(files) => Some(files),
            _ => None,
        };
        let file = match file {
            File::Area => self.replies.area_file(key),
            File::Rings => files_of(key).map(|files| &files.rings.file),
            File::OfPeer { qp, number } => self
                .world
                .verbs
                .peer_context(key, qp)
                .and_then(|peer| files_of(peer)?.shown_to_peers(number)),
        };
        if let Some((socket, file)) = socket.zip(file) {
            let _ = send(socket, &[0], Some(file.as_fd()));
        }
    }

    fn attach(&mut self, key: ChannelKey, attached: Vec<OwnedFd>) -> Result<()> {
        let is_private = self.world.is_private;
        let files = self.files_of(key).expect("it is a channel of the verbs device");
        let [memory, page] = attached
            .try_into()
            .map_err(|_| refusal!(FAULT, "the process's memory has not come with the call"))?;
        let process = Rc::new(ProcessMemory::adopt(memory, page, &files.descriptors)?);
        let ended = files.take_ended();
        if files.processes.iter().all(|known| known.number() != process.number()) {
            files.processes.push(Rc::clone(&process));
        }
        if is_private && process.shares_our_pids() {
            process.page().is_joined.put(1);
        }
        for number in ended {
            self.world.verbs.detach_process(key, number);
        }
        self.world.verbs.attach_process(key, process);
        Ok(())
    }

    fn write_to_verbs(
        &mut self,
        channel: Channel,
        mut command: &[u8],
        mut option: &[u8],
    ) -> Result<Vec<u8>> {
        let has_lost_events = Rc::clone(&self.has_lost_events);
        let files = self.files_of(channel.key).expect("it is a channel of the verbs device");
        let (whole, number) = (command, take(&mut option).map_or(0, u64::from_ne_bytes));
        let (pipe, reader) = match take(&mut command).map(u32::from_ne_bytes) {
            Some(GET_CONTEXT | CREATE_COMP_CHANNEL) => {
                Some(files.add_pipe(has_lost_events)?).unzip()
            }
            _ => (files.pipe(number), None),
        };
        let events = pipe.map(|pipe| pipe as Rc<dyn EventQueue>);
        let response =
            self.world.write_verbs(channel, whole, Attached { events, process: number })?;
        if let Some(reader) = reader {
            let sent = send(&self.clients.all[&channel.key].fd, &[0], Some(reader.as_fd()));
            sent.map_err(|errno| {
                refusal!(MFILE, "the program cannot be given a descriptor: {errno}")
            })?;
        }
        Ok(response)
    }

    /// A port is free as soon as its channel's `close` returns, which may be before we have noticed it.
    fn write_to_cm(&mut self, channel: Channel, command: &[u8], option: &[u8]) -> Result<Vec<u8>> {
        loop {
            let result = self.world.write_cm(channel, command, option);
            let is_taken = result
                .as_ref()
                .is_err_and(|it| matches!(it.errno, Errno::ADDRINUSE | Errno::ADDRNOTAVAIL));
            let mut gone = if is_taken { self.clients.hung_up() } else { Vec::new() };
            gone.retain(|key| *key != channel.key);
            if gone.is_empty() {
                return result;
            }
            for key in gone {
                self.drop_client(key);
            }
        }
    }

    pub(super) fn drop_client(&mut self, key: ChannelKey) {
        if let Some(channel) = self.replies.channel(key) {
            self.world.close(channel);
        }
        // When the server itself stops, the rows stay, so that the shim can end each ID in order.
        match self.socket {
            Some(_) => self.replies.publish(&mut self.world, &self.clients),
            None => self.world.news.updates.clear(),
        }
        self.replies.remove(key);
        self.clients.remove(key);
    }
}
