//! What the shim and the server say to each other, over a Unix socket that keeps message bounds.
//! The shim includes this file, and can use no crate.
//!
//! A connection begins with a hello, which names its [`Role`], and the server's [`Welcome`].
//!
//! - A *channel* stands for one `open` of the device. Each [`Request`] goes up it, and each event
//!   comes down it as a [`Delivery`], so the socket is readable while an event waits in it.
//! - A *line* carries each [`Reply`]. Any number of threads and processes may share a channel, so a
//!   request names a line that its caller has to itself.
//!
//! Waiting for a reply costs two switches between processes, and keeps either side from working in
//! batches. So each event brings a [`Note`] that spares the calls which usually follow it.

use std::time::Duration;

/// Both sides come from one build of `cepctl`, unless it was upgraded under a running server.
pub(crate) const VERSION: u8 = 1;
/// The variable that names the server's socket.
pub(crate) const SOCKET_VARIABLE: &str = "CEPCTL_SOCKET";
pub(crate) const DEFAULT_SOCKET: &str = "/run/rdma-cep/cm.sock";

/// The longest command of the ABI is 312 bytes.
pub(crate) const MAX_COMMAND: usize = 1024;
/// The longest option is a few paths of 72 bytes.
pub(crate) const MAX_OPTION: usize = 1024;
pub(crate) const MAX_MESSAGE: usize = 4096;
/// More events than a channel's socket has room for.
pub(crate) const MAX_UNREAD: usize = 256;
/// See [`Promise::Destroy`].
pub(crate) const QUIET: Duration = Duration::from_millis(50);

/// The commands, as `rdma/rdma_user_cm.h` numbers them.
pub(crate) mod code {
    pub(crate) const CREATE_ID: u32 = 0;
    pub(crate) const DESTROY_ID: u32 = 1;
    pub(crate) const BIND_IP: u32 = 2;
    pub(crate) const RESOLVE_IP: u32 = 3;
    pub(crate) const RESOLVE_ROUTE: u32 = 4;
    pub(crate) const QUERY_ROUTE: u32 = 5;
    pub(crate) const CONNECT: u32 = 6;
    pub(crate) const LISTEN: u32 = 7;
    pub(crate) const ACCEPT: u32 = 8;
    pub(crate) const REJECT: u32 = 9;
    pub(crate) const DISCONNECT: u32 = 10;
    pub(crate) const INIT_QP_ATTR: u32 = 11;
    pub(crate) const GET_EVENT: u32 = 12;
    pub(crate) const GET_OPTION: u32 = 13;
    pub(crate) const SET_OPTION: u32 = 14;
    pub(crate) const NOTIFY: u32 = 15;
    pub(crate) const JOIN_IP_MCAST: u32 = 16;
    pub(crate) const LEAVE_MCAST: u32 = 17;
    pub(crate) const MIGRATE_ID: u32 = 18;
    pub(crate) const QUERY: u32 = 19;
    pub(crate) const BIND: u32 = 20;
    pub(crate) const RESOLVE_ADDR: u32 = 21;
    pub(crate) const JOIN_MCAST: u32 = 22;
    /// Our own. It comes before `MIGRATE_ID`, on the channel that the ID leaves, to show that the
    /// caller holds that channel.
    pub(crate) const OFFER: u32 = 0xffff_0000;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Channel,
    Line,
    /// `cepctl status`: it sends the last ID that it has seen, and gets the next rows.
    Status,
}

impl Role {
    pub(crate) fn hello(self) -> [u8; 2] {
        [VERSION, self as u8]
    }
}

/// Names a line or a channel. It is random, so that no other client can direct a reply to that line.
pub(crate) type Token = [u8; 16];

/// The answer to a hello.
#[derive(Debug, Default)]
pub(crate) struct Welcome {
    /// Why the connection is refused, or 0.
    pub(crate) errno: i32,
    pub(crate) token: Token,
}

impl Welcome {
    pub(crate) fn encode(&self) -> Vec<u8> {
        [&self.errno.to_ne_bytes()[..], &self.token].concat()
    }

    pub(crate) fn decode(mut bytes: &[u8]) -> Option<Self> {
        Some(Self { errno: i32::from_ne_bytes(take(&mut bytes)?), token: take(&mut bytes)? })
    }
}

#[derive(Debug)]
pub(crate) struct Request<'a> {
    /// `None` if the command was promised, and so gets no reply.
    pub(crate) line: Option<Token>,
    /// What the program wrote.
    pub(crate) command: &'a [u8],
    /// For `SET_OPTION`, the value that the command points to. For a destroy or a migration, how many
    /// of the ID's events were taken, or what the last reply [recalled](Reply::recalls).
    pub(crate) option: &'a [u8],
}

impl<'a> Request<'a> {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(MAX_COMMAND);
        bytes.extend(self.line.unwrap_or_default());
        put_slice(&mut bytes, self.command);
        put_slice(&mut bytes, self.option);
        bytes
    }

    pub(crate) fn decode(mut bytes: &'a [u8]) -> Option<Self> {
        let bytes = &mut bytes;
        let line = Some(take(bytes)?).filter(|token| *token != Token::default());
        Some(Self { line, command: take_slice(bytes)?, option: take_slice(bytes)? })
    }
}

#[derive(Debug, Default)]
pub(crate) struct Reply {
    pub(crate) errno: i32,
    /// The command is not done, since events of its ID may be unread, and must not outlive the ID on
    /// its channel. The server has stopped delivering there. The caller is to empty that socket, and
    /// repeat the command with the [`number`](Delivery::number) of each event that was in it.
    pub(crate) recalls: bool,
    /// What the device would write to the command's response address.
    pub(crate) response: Vec<u8>,
    pub(crate) note: Option<Note>,
}

impl Reply {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = [&self.errno.to_ne_bytes()[..], &[self.recalls.into()]].concat();
        put_slice(&mut bytes, &self.response);
        self.note.iter().for_each(|note| note.encode(&mut bytes));
        bytes
    }

    pub(crate) fn decode(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        let (errno, recalls) = (i32::from_ne_bytes(take(bytes)?), take(bytes)? != [0]);
        let response = take_slice(bytes)?.to_vec();
        Some(Self { errno, recalls, response, note: Note::decode(bytes) })
    }
}

/// One event, on its way to the program.
#[derive(Debug)]
pub(crate) struct Delivery {
    pub(crate) number: u64,
    /// The ID that it counts for. For a request, that is the listener.
    pub(crate) owner: u32,
    /// The response to a `GET_EVENT`.
    pub(crate) event: Vec<u8>,
    pub(crate) note: Note,
}

impl Delivery {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(MAX_MESSAGE);
        bytes.extend(self.number.to_ne_bytes());
        bytes.extend(self.owner.to_ne_bytes());
        put_slice(&mut bytes, &self.event);
        self.note.encode(&mut bytes);
        bytes
    }

    pub(crate) fn decode(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        let (number, owner) = (u64::from_ne_bytes(take(bytes)?), u32::from_ne_bytes(take(bytes)?));
        Some(Self { number, owner, event: take_slice(bytes)?.to_vec(), note: Note::decode(bytes)? })
    }
}

/// What the shim keeps of one ID. With it the shim can deal by itself with the calls that librdmacm
/// makes after an event, and end the ID in order if the server dies.
#[derive(Debug, Default, Clone)]
pub(crate) struct Note {
    pub(crate) id: u32,
    pub(crate) change: Change,
    /// Later notes have higher ones. A reply can overtake an event, and one thread another.
    pub(crate) sequence: u64,
    pub(crate) uid: u64,
    /// Those that were delivered, whether or not they have been read.
    pub(crate) events_reported: u32,
    pub(crate) answers: Vec<Answer>,
    pub(crate) promises: Vec<Promise>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Change {
    #[default]
    Updated,
    /// The ID is new to the channel.
    Arrived,
    Gone,
}

/// The response that `command` would give now, for the option or QP state `argument`.
#[derive(Debug, Clone)]
pub(crate) struct Answer {
    pub(crate) command: u8,
    pub(crate) argument: u8,
    pub(crate) response: Vec<u8>,
}

/// A command that would succeed now, so its caller need not wait. If it fails after all, the ID gets
/// an event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Promise {
    ResolveRoute,
    Connect,
    Accept,
    /// An `ACCEPT` with no offer, which confirms the peer's reply.
    Confirm,
    Disconnect,
    /// It holds for [`QUIET`] after the ID's first disconnect, since the ID has no event for so long.
    Destroy,
}

impl Note {
    fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.id.to_ne_bytes());
        bytes.extend(self.sequence.to_ne_bytes());
        bytes.extend(self.uid.to_ne_bytes());
        bytes.extend(self.events_reported.to_ne_bytes());
        bytes.extend([self.change as u8, self.answers.len() as u8]);
        for answer in &self.answers {
            bytes.extend([answer.command, answer.argument]);
            put_slice(bytes, &answer.response);
        }
        bytes.extend(self.promises.iter().map(|&promise| promise as u8));
    }

    /// It takes the rest of the message.
    fn decode(bytes: &mut &[u8]) -> Option<Self> {
        use Promise::*;
        let id = u32::from_ne_bytes(take(bytes)?);
        let (sequence, uid) = (u64::from_ne_bytes(take(bytes)?), u64::from_ne_bytes(take(bytes)?));
        let events_reported = u32::from_ne_bytes(take(bytes)?);
        let [change, count] = take(bytes)?;
        let change = *[Change::Updated, Change::Arrived, Change::Gone].get(usize::from(change))?;
        let answer = |_| {
            let [command, argument] = take(bytes)?;
            Some(Answer { command, argument, response: take_slice(bytes)?.to_vec() })
        };
        let answers = (0..count).map(answer).collect::<Option<_>>()?;
        let all = [ResolveRoute, Connect, Accept, Confirm, Disconnect, Destroy].into_iter();
        let promises = all.filter(|&promise| bytes.contains(&(promise as u8))).collect();
        Some(Self { id, change, sequence, uid, events_reported, answers, promises })
    }
}

/// Takes the first `N` bytes off `bytes`.
pub(crate) fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn take_slice<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = u16::from_ne_bytes(take(bytes)?);
    bytes.split_off(..usize::from(len))
}

fn put_slice(bytes: &mut Vec<u8>, slice: &[u8]) {
    bytes.extend((slice.len() as u16).to_ne_bytes());
    bytes.extend_from_slice(slice);
}
