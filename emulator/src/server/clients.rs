//! The connections to the server's socket, and their shared areas. No send to one ever waits.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::atomic::Ordering::Release;

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags,
};
use rustix::process::{self, Resource};
use rustix::thread::futex;

use super::board::{Rows, Signal};
use super::peer;
use crate::protocol::area::Reply;
use crate::protocol::{ChannelKey, Name, Role, Ticket, Welcome};
use crate::shared_memory::SharedArea;
use crate::ucma::{Owner, Update};

/// The most connections of all users. One user may have a quarter of them.
const MAX_CLIENTS: u64 = 1 << 16;
/// Descriptors that are left for the transports, multicast groups, the metrics and a refusal.
const SPARE_DESCRIPTORS: u64 = 192;
/// This bit is set in each client's key, so that the poller's other keys are free.
pub(super) const CLIENT_BIT: u64 = 1 << 63;

/// Sends one message. It fails if the other end has gone, or has stopped reading.
pub(crate) fn send(
    socket: impl AsFd,
    message: &[u8],
    attached: Option<BorrowedFd<'_>>,
) -> rustix::io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if attached.is_some() {
        control.push(SendAncillaryMessage::ScmRights(attached.as_slice()));
    }
    net::sendmsg(
        socket,
        &[IoSlice::new(message)],
        &mut control,
        SendFlags::NOSIGNAL | SendFlags::DONTWAIT,
    )
    .map(drop)
}

pub(super) struct Client {
    pub(super) fd: OwnedFd,
    pub(super) owner: Owner,
    /// `None` until its hello.
    pub(super) role: Option<Role>,
    pub(super) signal: Signal,
}

impl Client {
    /// One message, which is empty if the client has gone, and the descriptor that came with it.
    pub(super) fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<(&'a [u8], Option<OwnedFd>)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let len = match net::recvmsg(&self.fd, &mut [IoSliceMut::new(buffer)], &mut control, flags)
        {
            Err(Errno::AGAIN | Errno::INTR) => return None,
            received => received.map_or(0, |message| message.bytes),
        };
        let attached = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        Some((&buffer[..len], attached))
    }

    /// A client's user and process, by which it shares an area.
    fn program(&self) -> (u32, i32) {
        (self.owner.user, self.owner.pid)
    }
}

/// What the channels that one process has opened share.
struct Program {
    number: u64,
    area: Rc<SharedArea>,
    rows: Rows,
    channels: usize,
}

/// Invariant: each client is watched by both pollers and counted for its user, and a channel is
/// counted for its program too.
pub(super) struct Clients {
    all: HashMap<ChannelKey, Client>,
    programs: HashMap<(u32, i32), Program>,
    of_user: HashMap<u32, u64>,
    /// This poller reports only clients that have hung up.
    hangups: OwnedFd,
    own_network: Option<u64>,
    limit: u64,
}

fn random() -> io::Result<u64> {
    getrandom::u64().map_err(|error| io::Error::other(error.to_string()))
}

impl Clients {
    pub(super) fn new(own_network: Option<u64>, has_verbs: bool) -> io::Result<Self> {
        let mut files = process::getrlimit(Resource::Nofile);
        files.current = files.maximum;
        let _ = process::setrlimit(Resource::Nofile, files);
        let files = process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        // A client may have an area to itself, which takes a second descriptor. The verbs device
        // gets as many again.
        let limit = (files.saturating_sub(SPARE_DESCRIPTORS) / if has_verbs { 4 } else { 2 })
            .clamp(8, MAX_CLIENTS);
        let (all, programs, of_user) = Default::default();
        Ok(Self {
            all,
            programs,
            of_user,
            hangups: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            own_network,
            limit,
        })
    }

    /// How many descriptors the verbs device may hold for one user.
    pub(super) fn spare_for_user(&self) -> usize {
        self.limit as usize / 2
    }

    pub(super) fn accept(&mut self, socket: impl AsFd, poller: impl AsFd) -> io::Result<()> {
        let fd = net::accept_with(socket, SocketFlags::CLOEXEC)?;
        let client = Client {
            owner: peer::owner(&fd, self.own_network)?,
            fd,
            role: None,
            signal: Signal::default(),
        };
        let of_user = self.of_user.get(&client.owner.user).copied().unwrap_or(0);
        if self.all.len() as u64 >= self.limit || of_user >= self.limit / 4 {
            // Hanging up on an unread hello would reset the connection, and lose the refusal.
            net::shutdown(&client.fd, net::Shutdown::Read)?;
            client.receive(&mut [0]);
            return Ok(send(
                &client.fd,
                &Welcome(Err(Errno::MFILE.raw_os_error())).encode(),
                None,
            )?);
        }
        let key = random()? | CLIENT_BIT;
        epoll::add(poller, &client.fd, epoll::EventData::new_u64(key), epoll::EventFlags::IN)?;
        epoll::add(
            &self.hangups,
            &client.fd,
            epoll::EventData::new_u64(key),
            epoll::EventFlags::HUP,
        )?;
        self.of_user.insert(client.owner.user, of_user + 1);
        self.all.insert(key, client);
        Ok(())
    }

    /// Gives a client its `role`, and a share in its program's area.
    pub(super) fn admit(
        &mut self,
        key: ChannelKey,
        role: Role,
    ) -> io::Result<(Name, Rc<SharedArea>)> {
        let client = self.all.get_mut(&key).expect("it has just spoken");
        let program = match self.programs.entry(client.program()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Program {
                number: random()?,
                area: SharedArea::new()?.into(),
                rows: Rows::default(),
                channels: 0,
            }),
        };
        program.channels += 1;
        client.role = Some(role);
        Ok((Name { role, area: program.number, channel: key }, Rc::clone(&program.area)))
    }

    pub(super) fn get(&mut self, key: ChannelKey) -> Option<&mut Client> {
        self.all.get_mut(&key)
    }

    fn program(&mut self, key: ChannelKey) -> Option<&mut Program> {
        self.programs.get_mut(&self.all.get(&key)?.program())
    }

    pub(super) fn area(&mut self, key: ChannelKey) -> Option<&SharedArea> {
        Some(&self.program(key)?.area)
    }

    pub(super) fn apply(&mut self, update: Update) {
        if let Some(program) = self.program(update.channel) {
            program.rows.apply(program.area.get(), update);
        }
    }

    pub(super) fn reply(&mut self, key: ChannelKey, ticket: Ticket, reply: &Reply) {
        if let Some(word) = self.area(key).and_then(|area| area.get().put_reply(ticket, reply)) {
            let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
        }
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
        if let Some(count @ 2..) = self.of_user.remove(&client.owner.user) {
            self.of_user.insert(client.owner.user, count - 1);
        }
        if let (Entry::Occupied(mut program), Some(_)) =
            (self.programs.entry(client.program()), client.role)
        {
            program.get_mut().channels -= 1;
            if program.get().channels == 0 {
                program.remove().area.get().has_ended.store(1, Release);
            }
        }
    }
}
