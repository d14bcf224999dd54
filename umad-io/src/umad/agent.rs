//! The umad ABI, version 5: one ioctl, `read` and `write`.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rdma_mad::{Gid, Lid, MAD_LEN};
use rustix::io::Errno;
use rustix::ioctl::{self, Opcode, Updater, opcode};
use zerocopy::network_endian::U32;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Port, owner};

/// `ib_user_mad_reg_req2`. As a descriptor's first registration, it selects the 64-byte header.
#[derive(FromZeros)]
#[repr(C)]
struct Registration {
    id: u32,
    qpn: u32,
    class: u8,
    class_version: u8,
    reserved: u16,
    flags: u32,
    method_mask: [u64; 2],
    oui: u32,
    rmpp_version: [u8; 4],
}

const REGISTER_AGENT2: Opcode = opcode::read_write::<Registration>(0x1b, 4);
const CM_CLASS: u8 = 7;
const SA_CLASS: u8 = 3;
/// OpenSM drops a query that has waited this long.
const ANSWER_WITHIN_MS: u32 = 10_000;
/// A repeat stops waiting before the next is due. Linux holds further sends back while 16 wait.
const REPEAT_ANSWER_WITHIN_MS: u32 = 900;
const METHOD_SEND: u64 = 1 << 3;
/// Omni-Path's. The kernel fails every read until one has room for the MAD that is first in line.
const LONGEST_MAD: usize = 2048;

/// `ib_user_mad_hdr`. For a CM message the timeout stays 0: the kernel would wait for a response,
/// and no CM message counts as one.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Header {
    agent: u32,
    status: u32,
    timeout_ms: u32,
    retries: u32,
    length: u32,
    qpn: U32,
    qkey: U32,
    pub(super) lid: Lid,
    pub(super) service_level: u8,
    pub(super) path_bits: u8,
    pub(super) grh_present: u8,
    pub(super) gid_index: u8,
    pub(super) hop_limit: u8,
    pub(super) traffic_class: u8,
    pub(super) gid: Gid,
    pub(super) flow_label: U32,
    pub(super) pkey_index: u16,
    reserved: [u8; 6],
}

const _: () = assert!(size_of::<Registration>() == 40 && size_of::<Header>() == 64);

#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Record {
    pub(super) header: Header,
    pub(super) mad: [u8; MAD_LEN],
}

impl Record {
    pub(super) fn new(header: Header, mad: &[u8; MAD_LEN]) -> Self {
        let (qpn, qkey) = (U32::new(1), U32::new(rdma_mad::QKey::MANAGEMENT.get()));
        Self { header: Header { qpn, qkey, ..header }, mad: *mad }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Duty {
    /// Owns the port's CM messages.
    Receive,
    /// Only sends, which any number of agents may.
    Send,
}

#[allow(clippy::large_enum_variant, reason = "it is matched at once, and a box would allocate")]
pub(super) enum Reading {
    Mad(Record),
    OtherSize,
    /// The kernel has stopped waiting for the answer to a query.
    Unanswered,
    Nothing,
}

pub(super) enum WriteError {
    /// The address is bad, or an earlier send with this TID on this descriptor has not completed.
    Invalid,
    /// This MAD cannot be sent, as to a peer whose MAC address is not found.
    Refused,
    /// The device was removed.
    Gone,
}

#[derive(Debug)]
pub(super) struct Agent {
    file: File,
    id: u32,
    /// Our agent for the subnet administrator's class, on InfiniBand.
    sa_id: Option<u32>,
}

impl Agent {
    pub(super) fn open(port: &Port, duty: Duty) -> io::Result<Self> {
        let mut options = File::options();
        let file = options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open(port.node());
        let file = file.map_err(|error| {
            let remedy = match error.kind() {
                ErrorKind::PermissionDenied => "run as root, or give this user access to it",
                ErrorKind::NotFound => "in a container, pass the device in",
                _ => "check `rdma link`",
            };
            let why = format!("cannot open {}: {error}: {remedy}", port.node().display());
            io::Error::new(error.kind(), why)
        })?;
        let registered =
            register(&file, CM_CLASS, if duty == Duty::Receive { METHOD_SEND } else { 0 });
        let id = registered.map_err(|errno| match errno {
            Errno::INVAL => io::Error::new(
                ErrorKind::AddrInUse,
                format!(
                    "ib_cm, or another program, owns the CM messages of {port}: \
                     unload it (`{}`), or use UDP or the socket CM",
                    owner::unload_command(Path::new("/sys/module"))
                ),
            ),
            _ => io::Error::new(errno.kind(), format!("cannot register on {port}: {errno}")),
        })?;
        // Answers find their agent by its TID, so this one asks for no methods.
        let sa = (duty == Duty::Receive && !port.is_roce()).then(|| register(&file, SA_CLASS, 0));
        Ok(Self { sa_id: sa.transpose()?, file, id })
    }

    #[cfg(test)]
    pub(super) fn on(descriptor: std::os::fd::OwnedFd) -> Self {
        Self { file: descriptor.into(), id: 0, sa_id: None }
    }

    /// On RoCE this blocks for a second if the peer's MAC address has to be asked for in vain.
    pub(super) fn write(&self, mut record: Record) -> Result<(), WriteError> {
        record.header.agent = self.id;
        self.write_record(&record)
    }

    /// Sends to the subnet administrator. The kernel drops an answer that no send waits for.
    pub(super) fn write_query(
        &self,
        mut record: Record,
        is_repeat: bool,
    ) -> Result<(), WriteError> {
        record.header.agent = self.sa_id.ok_or(WriteError::Invalid)?;
        record.header.timeout_ms =
            if is_repeat { REPEAT_ANSWER_WITHIN_MS } else { ANSWER_WITHIN_MS };
        self.write_record(&record)
    }

    fn write_record(&self, record: &Record) -> Result<(), WriteError> {
        match rustix::io::retry_on_intr(|| rustix::io::write(&self.file, record.as_bytes())) {
            Ok(_) => Ok(()),
            Err(Errno::INVAL) => Err(WriteError::Invalid),
            Err(Errno::IO) => Err(WriteError::Gone),
            Err(_) => Err(WriteError::Refused),
        }
    }

    /// What is next in the queue. It fails once the device is removed.
    pub(super) fn read(&self) -> Result<Reading, Errno> {
        let mut buffer = [MaybeUninit::uninit(); size_of::<Header>() + LONGEST_MAD];
        match rustix::io::read(&self.file, &mut buffer) {
            Ok((bytes, _)) => Ok(match Header::read_from_prefix(bytes) {
                Ok((header, _)) if header.status == libc::ETIMEDOUT as u32 => Reading::Unanswered,
                _ => Record::read_from_bytes(bytes).map_or(Reading::OtherSize, Reading::Mad),
            }),
            Err(Errno::AGAIN | Errno::INTR) => Ok(Reading::Nothing),
            Err(errno) => Err(errno),
        }
    }
}

/// Gives the new agent's ID.
fn register(file: &File, class: u8, methods: u64) -> Result<u32, Errno> {
    let (method_mask, zeros) = ([methods, 0], Registration::new_zeroed());
    let mut registration = Registration { qpn: 1, class, class_version: 2, method_mask, ..zeros };
    #[allow(unsafe_code)]
    // SAFETY: this ioctl reads and writes one `ib_user_mad_reg_req2`, which has this layout.
    unsafe { ioctl::ioctl(file, Updater::<REGISTER_AGENT2, _>::new(&mut registration)) }?;
    Ok(registration.id)
}

impl AsFd for Agent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    fn a_mad_of_another_size_is_passed_over() {
        let (kernel, ours) = UnixDatagram::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let agent = Agent::on(ours.into());
        for len in [LONGEST_MAD, MAD_LEN + 1, MAD_LEN - 1] {
            kernel.send(&vec![1; size_of::<Header>() + len]).unwrap();
            assert!(matches!(agent.read(), Ok(Reading::OtherSize)));
        }
        kernel.send(&[7; size_of::<Record>()]).unwrap();
        assert!(matches!(agent.read(), Ok(Reading::Mad(record)) if record.mad == [7; MAD_LEN]));
        assert!(matches!(agent.read(), Ok(Reading::Nothing)));
    }
}
