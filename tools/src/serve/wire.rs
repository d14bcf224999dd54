//! What the shim and the server say to each other, over a Unix socket that keeps message bounds.
//! The shim includes this file, and can use no crate.
//!
//! A connection begins with a hello, which names its [`Role`], and the server's [`Welcome`].
//!
//! - A *channel* stands for one `open` of the device. Commands go up it. Down it comes one byte
//!   whenever events begin to wait, so that `poll` sees what it would see of the device.
//! - A *line* carries replies. Any number of threads and processes may share a channel, so each
//!   command names a line that its caller has to itself.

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

/// The option of a `GET_EVENT` whose caller slept. A byte wakes only one of a channel's sleepers, so
/// this asks for a new byte if events are left.
pub(crate) const SIGNAL_AGAIN: &[u8] = &[1];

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

/// Names a line. It is random, so that no other client can direct a reply there.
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
    pub(crate) line: Token,
    /// What the program wrote.
    pub(crate) command: &'a [u8],
    /// For `SET_OPTION`, the value that the command points to.
    pub(crate) option: &'a [u8],
}

impl<'a> Request<'a> {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(MAX_COMMAND);
        bytes.extend(self.line);
        put_slice(&mut bytes, self.command);
        put_slice(&mut bytes, self.option);
        bytes
    }

    pub(crate) fn decode(mut bytes: &'a [u8]) -> Option<Self> {
        let bytes = &mut bytes;
        Some(Self { line: take(bytes)?, command: take_slice(bytes)?, option: take_slice(bytes)? })
    }
}

#[derive(Debug, Default)]
pub(crate) struct Reply {
    pub(crate) errno: i32,
    /// No event waits any more, so the caller must take a byte from the channel.
    pub(crate) drained: bool,
    /// The same, for the channel that an ID migrated from.
    pub(crate) source_drained: bool,
    /// What the device would write to the command's response address.
    pub(crate) response: Vec<u8>,
    pub(crate) notes: Vec<Note>,
}

/// What the shim keeps of one ID. With it the shim can answer the queries that librdmacm makes
/// after an event, and end the ID in order if the server dies.
#[derive(Debug, Default, Clone)]
pub(crate) struct Note {
    pub(crate) id: u32,
    pub(crate) change: Change,
    /// Later notes have higher ones. Two threads can get theirs out of order.
    pub(crate) sequence: u64,
    pub(crate) uid: u64,
    pub(crate) events_reported: u32,
    pub(crate) answers: Vec<Answer>,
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

impl Reply {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(MAX_MESSAGE);
        bytes.extend(self.errno.to_ne_bytes());
        bytes.extend([u8::from(self.drained), u8::from(self.source_drained)]);
        put_slice(&mut bytes, &self.response);
        for note in &self.notes {
            bytes.extend(note.id.to_ne_bytes());
            bytes.extend(note.sequence.to_ne_bytes());
            bytes.extend(note.uid.to_ne_bytes());
            bytes.extend(note.events_reported.to_ne_bytes());
            bytes.extend([note.change as u8, note.answers.len() as u8]);
            for answer in &note.answers {
                bytes.extend([answer.command, answer.argument]);
                put_slice(&mut bytes, &answer.response);
            }
        }
        bytes
    }

    pub(crate) fn decode(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        let errno = i32::from_ne_bytes(take(bytes)?);
        let [drained, source_drained] = take(bytes)?.map(|flag: u8| flag != 0);
        let (response, mut notes) = (take_slice(bytes)?.to_vec(), Vec::new());
        while !bytes.is_empty() {
            notes.push(Note::decode(bytes)?);
        }
        Some(Self { errno, drained, source_drained, response, notes })
    }
}

impl Note {
    fn decode(bytes: &mut &[u8]) -> Option<Self> {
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
        Some(Self { id, change, sequence, uid, events_reported, answers })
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
