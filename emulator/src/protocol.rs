//! What the shim and the server say to each other. The shim includes these files, and can use no
//! crate. Nothing here allocates, since a program may call from a signal handler.
//!
//! Each `open` of a device is one *channel*: a Unix socket that keeps the bounds of messages.
//!
//! | Direction | Carrier | Content |
//! |---|---|---|
//! | To the server | The channel | A hello with its [`Role`], and then [`Request`]s |
//! | To the server | The shared [`Area`](area::Area) | The [`arming`] of CQs |
//! | To the program | The channel | A [`Welcome`], and then one *signal* whenever events begin to wait |
//! | To the program | The shared [`Area`](area::Area) | Replies, and what the shim may need without the server |
//!
//! Replies avoid the channel because any number of threads and processes may share it, and because it
//! must be readable only while an event waits. [`caller`] is the shim's half, and `Signal` in
//! `server/board.rs` the server's.

#[path = "protocol/area.rs"]
pub mod area;
#[path = "protocol/arming.rs"]
pub mod arming;
#[path = "protocol/caller.rs"]
pub mod caller;

/// Both sides come from one build of `cepctl`, unless it was upgraded under a running server.
const VERSION: u8 = 3;
/// The variable that names the server's socket.
pub const SOCKET_VARIABLE: &str = "CEPCTL_SOCKET";
/// The variable that is set when the server is also the verbs device.
pub const SOFT_VARIABLE: &str = "CEPCTL_SOFT";
/// The variable that names a file, to which each served process adds its ID and the signal if it crashes.
pub const CRASH_VARIABLE: &str = "CEPCTL_CRASH_LOG";
/// The server's socket, unless the variable names another.
pub const DEFAULT_SOCKET: &str = "/run/rdma-cep/cm.sock";

/// The longest command of either device is 328 bytes.
pub const MAX_COMMAND: usize = 1024;
/// The longest option is a few paths of 72 bytes.
pub const MAX_OPTION: usize = 1024;
/// The size of the longest request.
pub const MAX_MESSAGE: usize = MAX_COMMAND + MAX_OPTION + 32;

/// An error number of Linux.
pub type Errno = i32;
/// The server's name for a channel. It is random, so that no other user can take its socket's name.
pub type ChannelKey = u64;

/// The commands of the rdma_cm device, as `rdma/rdma_user_cm.h` numbers them.
#[allow(missing_docs, reason = "the names are the kernel's")]
pub mod code {
    pub const CREATE_ID: u32 = 0;
    pub const DESTROY_ID: u32 = 1;
    pub const BIND_IP: u32 = 2;
    pub const RESOLVE_IP: u32 = 3;
    pub const RESOLVE_ROUTE: u32 = 4;
    pub const QUERY_ROUTE: u32 = 5;
    pub const CONNECT: u32 = 6;
    pub const LISTEN: u32 = 7;
    pub const ACCEPT: u32 = 8;
    pub const REJECT: u32 = 9;
    pub const DISCONNECT: u32 = 10;
    pub const INIT_QP_ATTR: u32 = 11;
    pub const GET_EVENT: u32 = 12;
    pub const GET_OPTION: u32 = 13;
    pub const SET_OPTION: u32 = 14;
    pub const NOTIFY: u32 = 15;
    pub const JOIN_IP_MCAST: u32 = 16;
    pub const LEAVE_MCAST: u32 = 17;
    pub const MIGRATE_ID: u32 = 18;
    pub const QUERY: u32 = 19;
    pub const BIND: u32 = 20;
    pub const RESOLVE_ADDR: u32 = 21;
    pub const JOIN_MCAST: u32 = 22;
    pub const RESOLVE_IB_SERVICE: u32 = 23;
    pub const WRITE_CM_EVENT: u32 = 24;
}

/// The commands of the verbs device that we have, as `rdma/ib_user_verbs.h` numbers them.
#[allow(missing_docs, reason = "the names are the kernel's")]
pub mod verbs_code {
    /// The flag of a command that has a longer header.
    pub const EXTENDED: u32 = 1 << 31;
    pub const GET_CONTEXT: u32 = 0;
    pub const QUERY_DEVICE: u32 = 1;
    pub const QUERY_PORT: u32 = 2;
    pub const ALLOC_PD: u32 = 3;
    pub const DEALLOC_PD: u32 = 4;
    pub const CREATE_AH: u32 = 5;
    pub const DESTROY_AH: u32 = 8;
    pub const REG_MR: u32 = 9;
    pub const DEREG_MR: u32 = 13;
    pub const ALLOC_MW: u32 = 14;
    pub const DEALLOC_MW: u32 = 16;
    pub const CREATE_COMP_CHANNEL: u32 = 17;
    pub const CREATE_CQ: u32 = 18;
    pub const RESIZE_CQ: u32 = 19;
    pub const DESTROY_CQ: u32 = 20;
    pub const REQ_NOTIFY_CQ: u32 = 23;
    pub const CREATE_QP: u32 = 24;
    pub const QUERY_QP: u32 = 25;
    pub const MODIFY_QP: u32 = 26;
    pub const DESTROY_QP: u32 = 27;
    pub const POST_SEND: u32 = 28;
    pub const ATTACH_MCAST: u32 = 30;
    pub const DETACH_MCAST: u32 = 31;
    pub const CREATE_SRQ: u32 = 32;
    pub const MODIFY_SRQ: u32 = 33;
    pub const QUERY_SRQ: u32 = 34;
    pub const DESTROY_SRQ: u32 = 35;
    pub const CREATE_XSRQ: u32 = 39;
    pub const QUERY_DEVICE_EX: u32 = QUERY_DEVICE | EXTENDED;
    pub const CREATE_CQ_EX: u32 = CREATE_CQ | EXTENDED;
    pub const CREATE_QP_EX: u32 = CREATE_QP | EXTENDED;
}

/// What a connection to the server is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A channel of `/dev/infiniband/rdma_cm`.
    Cm,
    /// A channel of `/dev/infiniband/uverbs0`.
    Verbs,
    /// `cepctl status` and `cepctl run`, which ask about the server in JSON.
    Status,
}

impl Role {
    const ALL: [Self; 3] = [Self::Cm, Self::Verbs, Self::Status];

    /// The first message of a connection.
    pub fn hello(self) -> [u8; 2] {
        [VERSION, self as u8]
    }

    /// `None` if the client is of another version.
    pub fn of_hello(hello: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|role| role.hello() == hello)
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
                &self.role.hello(),
                &self.area.to_ne_bytes(),
                &self.channel.to_ne_bytes(),
            ],
        );
        bytes
    }

    /// `None` for any other socket's path.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes.strip_prefix(&Self::PREFIX)?;
        let role = Role::of_hello(&take::<2>(bytes)?)?;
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

/// What the shim asks of the server.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Request<'a> {
    /// The program wrote `command` to the device. A verbs command may come with a descriptor: the
    /// program's memory, a CQ's completion channel, or a socket on which to send the descriptor that the command makes.
    Write {
        /// The bytes as they were written.
        command: &'a [u8],
        /// For `SET_OPTION`, the value that the command points to.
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
    /// Asks for the area's descriptor, on the socket that comes with the request. There is no reply.
    FetchArea,
    /// The same, for the memory of a verbs channel's rings.
    FetchRings,
}

impl<'a> Request<'a> {
    /// Writes the request and its `ticket` into `buffer`, and gives the part that it used.
    pub fn encode(self, ticket: Ticket, buffer: &mut [u8; MAX_MESSAGE]) -> &[u8] {
        let (kind, number, first, second): (u32, u32, &[u8], &[u8]) = match &self {
            Self::Write { command, option } => (0, command.len() as u32, command, option),
            Self::Release { id, to } => (1, *id, &to.to_ne_bytes(), &[]),
            Self::Resignal => (2, 0, &[], &[]),
            Self::FetchArea => (3, 0, &[], &[]),
            Self::FetchRings => (4, 0, &[], &[]),
        };
        let header = [MAGIC | kind, ticket.slot, ticket.turn, number].map(u32::to_ne_bytes);
        join(buffer, &[header.as_flattened(), first, second])
    }

    /// `None` for bytes that the shim did not send.
    pub fn decode(mut bytes: &'a [u8]) -> Option<(Self, Ticket)> {
        let mut word = || take(&mut bytes).map(u32::from_ne_bytes);
        let (kind, slot, turn, number) = (word()?, word()?, word()?, word()?);
        let request = match kind ^ MAGIC {
            0 => bytes
                .split_at_checked(number as usize)
                .map(|(command, option)| Self::Write { command, option })?,
            1 => Self::Release { id: number, to: u64::from_ne_bytes(take(&mut bytes)?) },
            2 => Self::Resignal,
            3 => Self::FetchArea,
            4 => Self::FetchRings,
            _ => return None,
        };
        Some((request, Ticket { slot, turn }))
    }
}

/// Sets requests apart from commands that reached the socket without passing the shim.
const MAGIC: u32 = 0xce90_0000;

/// Takes the first `N` bytes off `bytes`.
pub fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn join<'a>(buffer: &'a mut [u8], parts: &[&[u8]]) -> &'a [u8] {
    let len = parts.iter().fold(0, |at, part| {
        buffer[at..at + part.len()].copy_from_slice(part);
        at + part.len()
    });
    &buffer[..len]
}
