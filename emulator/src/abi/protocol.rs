//! The messages on a channel. Each `open` of a device is one *channel*: a Unix socket that keeps the
//! bounds of messages.
//!
//! | Direction | Carrier | Content |
//! |---|---|---|
//! | To the server | The channel | A [`Hello`], and then [`Request`]s |
//! | To the program | The channel | A [`Welcome`], and then one *signal* whenever the CM's events begin to wait |
//! | To the program | The shared area | Replies, and what the shim may need without the server |
//!
//! Replies avoid the channel because any number of threads and processes may share it, and because it
//! must be readable only while an event waits. `caller.rs` is the shim's half, and
//! `server/replies.rs` the server's.

use super::codes::Errno;

/// Both sides come from one build of `cepctl`, unless it was upgraded under a running server.
const VERSION: u8 = 6;
/// The variable that names the server's socket.
pub const SOCKET_VARIABLE: &str = "CEPCTL_SOCKET";
/// When the server is also the verbs device, this variable names the folder that stands for the root of
/// the program's host. Its name ends with the host's number.
pub const SOFT_VARIABLE: &str = "CEPCTL_SOFT";
/// In a cluster, this file of a host's folder has the address of each of its devices on a line.
pub const ADDRESSES_FILE: &str = "addresses";
/// The character device that ours are described as.
pub const STAND_IN: &std::ffi::CStr = c"/dev/null";
/// The mode of the pipes that carry a context's events, by which the shim tells them from a program's own.
pub const EVENTS_MODE: u32 = 0o1600;
/// The server's socket, unless the variable names another.
pub const DEFAULT_SOCKET: &str = "/run/rdma-cep/cm.sock";

/// The longest command of either device is 328 bytes.
pub const MAX_COMMAND: usize = 1024;
/// The longest option is a few paths of 72 bytes.
pub const MAX_OPTION: usize = 1024;
/// The size of the longest request that carries no command.
pub const MAX_BARE_MESSAGE: usize = HEADER_LEN + size_of::<Origin>();
/// The size of the longest request.
pub const MAX_MESSAGE: usize = MAX_BARE_MESSAGE + MAX_COMMAND + MAX_OPTION;

/// The server's name for a channel. It is random, so that no other user can take its socket's name.
pub type ChannelKey = u64;

/// How many return addresses a request carries under `--strict`.
pub const MAX_FRAMES: usize = 12;

/// What a connection to the server is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A channel of `/dev/infiniband/rdma_cm`.
    Cm,
    /// A channel of `/dev/infiniband/uverbsN`.
    Verbs,
    /// `cepctl` itself, which asks and tells in JSON.
    Control,
    /// A socket of RDMA netlink.
    Netlink,
    /// The program is about to read counters in sysfs. The welcome comes once they are up to date.
    Counters,
}

impl Role {
    const ALL: [Self; 5] = [Self::Cm, Self::Verbs, Self::Control, Self::Netlink, Self::Counters];

    fn encode(self) -> [u8; 2] {
        [VERSION, self as u8]
    }

    /// `None` if the other end is of another version.
    fn decode(bytes: [u8; 2]) -> Option<Self> {
        Self::ALL.into_iter().find(|role| role.encode() == bytes)
    }
}

/// The first message of a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hello {
    /// What the connection is for.
    pub role: Role,
    /// The program's host, counted from 1.
    pub host: u8,
    /// Which of the host's verbs devices is meant, counted from 0.
    pub device: u8,
}

impl Hello {
    /// The message.
    pub fn encode(self) -> [u8; 4] {
        let [version, role] = self.role.encode();
        [version, role, self.host, self.device]
    }

    /// `None` if the client is of another version.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let [version, role, host, device] = bytes.try_into().ok()?;
        Some(Self { role: Role::decode([version, role])?, host, device })
    }
}

/// A channel's socket has this as its address, so one system call tells the shim whether a
/// descriptor is a channel, also after `dup` or `exec`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Name {
    /// Which device the channel is of.
    pub role: Role,
    /// Which shared area its replies are in. The channels that one process opens share one.
    pub area: u64,
    /// The channel itself.
    pub channel: ChannelKey,
}

impl Name {
    const PREFIX: [u8; 10] = *b"\0rdma-cep ";
    /// The length of an encoded name.
    pub const LEN: usize = Self::PREFIX.len() + 18;

    /// As the path of a Unix socket that is outside the file system.
    pub fn encode(self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        join(
            &mut bytes,
            &[
                &Self::PREFIX,
                &self.role.encode(),
                &self.area.to_ne_bytes(),
                &self.channel.to_ne_bytes(),
            ],
        );
        bytes
    }

    /// `None` for any other socket's path.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes.strip_prefix(&Self::PREFIX)?;
        let role = Role::decode(take(bytes)?)?;
        Some(Self {
            role,
            area: u64::from_ne_bytes(take(bytes)?),
            channel: u64::from_ne_bytes(take(bytes)?),
        })
    }
}

/// The answer to a hello: the channel's name, or why it is refused.
#[derive(Debug, Clone, Copy)]
pub struct Welcome(pub Result<Name, Errno>);

impl Welcome {
    /// The length of an encoded welcome.
    pub const LEN: usize = 4 + Name::LEN;

    /// An error number or 0, and then the name.
    pub fn encode(self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        join(
            &mut bytes,
            &[
                &self.0.err().unwrap_or(0).to_ne_bytes(),
                &self.0.map_or([0; Name::LEN], Name::encode),
            ],
        );
        bytes
    }

    /// `None` if the server hung up.
    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        Some(Self(match Errno::from_ne_bytes(take(&mut bytes)?) {
            0 => Ok(Name::decode(bytes)?),
            errno => Err(errno),
        }))
    }
}

/// Where a request's reply goes: a slot of the area, and which use of that slot this is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Ticket {
    /// The slot's index.
    pub slot: u32,
    /// A reply for an earlier turn is dropped.
    pub turn: u32,
}

/// Which thread of the program makes a request, and from where. Only `--strict` asks for it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Origin {
    /// The thread's ID, or 0.
    pub thread: u64,
    /// The return addresses, innermost first, and then zeros.
    pub frames: [u64; MAX_FRAMES],
}

/// What the shim asks of the server.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Request<'a> {
    /// The program has written `command` to the device.
    Write {
        /// The bytes as they were written.
        command: &'a [u8],
        /// What the command points to or names: the value of `SET_OPTION`, the number of the process
        /// that registers memory, or the inode of a new CQ's completion channel.
        option: &'a [u8],
    },
    /// Allows `MIGRATE_ID` to move an ID from this channel. It shows that the caller holds both.
    Release {
        /// The ID.
        id: u32,
        /// The channel that it may move to.
        to: ChannelKey,
    },
    /// Asks for a new signal if events wait, and otherwise which signals are stale.
    Resignal,
    /// Asks for a file, on the socket that comes with the request. There is no reply.
    Fetch(File),
    /// The calling process may register memory. Its `/proc/self/mem` and its page come with the request.
    Attach,
    /// Something that the shim has seen the program do with the verbs device.
    Tell(Deed),
}

/// A file that the shim maps.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum File {
    /// The channel's area.
    Area,
    /// The queues of a verbs channel.
    Rings,
    /// The rings or the page that have this `number`, of the peer of the QP with this handle.
    #[allow(missing_docs, reason = "they are described above")]
    OfPeer { qp: u32, number: u64 },
}

/// What a program does that is no command. QPs, CQs and shared receive queues go by their handles.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Deed {
    /// The process `process` is about to lose the pages in this range, or has just lost them. Only
    /// the regions of its first `registrations` can have those pages.
    Unmaps { process: u64, start: u64, len: u64, registrations: u64 },
    /// The process is about to unmap its view of the rings.
    Leaves,
    /// The direct path of `qp` has set off an armed CQ. There is no reply.
    SetsOff { qp: u32 },
    /// The provider has refused a post to `qp`, or to a shared queue, with this error.
    FailsToPost { queue: Queue, handle: u32, errno: Errno },
    /// Under `--strict`: the program has taken `count` completions from `cq`.
    Polls { cq: u32, count: u32 },
    /// Under `--strict`: the process is about to free this block.
    Frees { process: u64, start: u64, len: u64 },
}

/// A kind of work queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Queue {
    Send,
    Receive,
    SharedReceive,
}

/// The most bytes that precede a request's payload.
const HEADER_LEN: usize = 48;

impl<'a> Request<'a> {
    /// Writes the request with its `ticket` and `origin` into `buffer`, which has room, and gives the part that it used.
    pub fn encode<'b>(
        self,
        ticket: Ticket,
        origin: Option<&Origin>,
        buffer: &'b mut [u8],
    ) -> &'b [u8] {
        let (kind, small, wide): (u32, u32, &[u64]) = match self {
            Self::Write { command, .. } => (0, command.len() as u32, &[]),
            Self::Release { id, to } => (1, id, &[to]),
            Self::Resignal => (2, 0, &[]),
            Self::Fetch(File::Area) => (3, 0, &[]),
            Self::Fetch(File::Rings) => (4, 0, &[]),
            Self::Fetch(File::OfPeer { qp, number }) => (5, qp, &[number]),
            Self::Attach => (6, 0, &[]),
            Self::Tell(Deed::Unmaps { process, start, len, registrations }) => {
                (7, 0, &[process, start, len, registrations])
            }
            Self::Tell(Deed::Leaves) => (8, 0, &[]),
            Self::Tell(Deed::SetsOff { qp }) => (9, qp, &[]),
            Self::Tell(Deed::FailsToPost { queue, handle, errno }) => {
                (10, handle, &[queue as u64, errno as u64])
            }
            Self::Tell(Deed::Polls { cq, count }) => (11, cq, &[count.into()]),
            Self::Tell(Deed::Frees { process, start, len }) => (12, 0, &[process, start, len]),
        };
        let (command, option) = match self {
            Self::Write { command, option } => (command, option),
            _ => (&[][..], &[][..]),
        };
        let kind = MAGIC | kind | if origin.is_some() { HAS_ORIGIN } else { 0 };
        let header = [kind, ticket.slot, ticket.turn, small].map(u32::to_ne_bytes);
        let Origin { thread, frames } = origin.copied().unwrap_or_default();
        let (thread, frames) = (thread.to_ne_bytes(), frames.map(u64::to_ne_bytes));
        let origin = origin.map_or([&[][..]; 2], |_| [&thread, frames.as_flattened()]);
        let wide = [0, 1, 2, 3].map(|index| wide.get(index).unwrap_or(&0).to_ne_bytes());
        join(
            buffer,
            &[header.as_flattened(), wide.as_flattened(), origin[0], origin[1], command, option],
        )
    }

    /// `None` for bytes that the shim did not send.
    pub fn decode(mut bytes: &'a [u8]) -> Option<(Self, Ticket, Origin)> {
        let mut word = || take(&mut bytes).map(u32::from_ne_bytes);
        let (kind, slot, turn, small) = (word()?, word()?, word()?, word()?);
        let mut wide = || take(&mut bytes).map(u64::from_ne_bytes);
        let (first, second, third, fourth) = (wide()?, wide()?, wide()?, wide()?);
        let mut origin = Origin::default();
        if kind & HAS_ORIGIN != 0 {
            for field in std::iter::once(&mut origin.thread).chain(&mut origin.frames) {
                *field = wide()?;
            }
        }
        let request = match kind & !HAS_ORIGIN ^ MAGIC {
            0 => {
                let (command, option) = bytes.split_at_checked(small as usize)?;
                Self::Write { command, option }
            }
            1 => Self::Release { id: small, to: first },
            2 => Self::Resignal,
            3 => Self::Fetch(File::Area),
            4 => Self::Fetch(File::Rings),
            5 => Self::Fetch(File::OfPeer { qp: small, number: first }),
            6 => Self::Attach,
            7 => Self::Tell(Deed::Unmaps {
                process: first,
                start: second,
                len: third,
                registrations: fourth,
            }),
            8 => Self::Tell(Deed::Leaves),
            9 => Self::Tell(Deed::SetsOff { qp: small }),
            10 => {
                let queue =
                    *[Queue::Send, Queue::Receive, Queue::SharedReceive].get(first as usize)?;
                Self::Tell(Deed::FailsToPost { queue, handle: small, errno: second as Errno })
            }
            11 => Self::Tell(Deed::Polls { cq: small, count: first as u32 }),
            12 => Self::Tell(Deed::Frees { process: first, start: second, len: third }),
            _ => return None,
        };
        Some((request, Ticket { slot, turn }, origin))
    }
}

/// In a request's kind: an [`Origin`] follows the header.
const HAS_ORIGIN: u32 = 0x100;
/// Sets requests apart from commands that reached the socket without passing the shim.
const MAGIC: u32 = 0xce90_0000;

/// Takes the first `N` bytes off `bytes`.
pub fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

/// Writes `parts` to the start of `buffer`, which has room for them, and gives what it wrote.
pub fn join<'a>(buffer: &'a mut [u8], parts: &[&[u8]]) -> &'a [u8] {
    let len = parts.iter().fold(0, |at, part| {
        buffer[at..at + part.len()].copy_from_slice(part);
        at + part.len()
    });
    &buffer[..len]
}
