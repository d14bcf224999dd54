//! Whole frames in and out of a network interface.
#![allow(unsafe_code, reason = "no crate in use wraps these system calls")]

use std::ffi::c_int;
use std::io::{self, ErrorKind, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use libc::{
    BPF_ABS, BPF_B, BPF_H, BPF_IND, BPF_JEQ, BPF_JMP, BPF_LD, BPF_LDX, BPF_MSH, BPF_RET, BPF_W,
};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::card::Mac;

const TAG_AT: usize = 12;
const TAG_LEN: usize = 4;

#[derive(Debug)]
pub(super) struct Interface {
    fd: OwnedFd,
    is_tap: bool,
    pub(super) mtu: usize,
}

fn succeeded(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Makes a `request` that takes an `ifreq`, and gives what it leaves there, as flags and as an MTU.
fn control(
    fd: &OwnedFd,
    request: libc::Ioctl,
    name: &str,
    flags: c_int,
) -> io::Result<(c_int, usize)> {
    // SAFETY: zeros are a value of this plain structure.
    let mut data: libc::ifreq = unsafe { std::mem::zeroed() };
    data.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    data.ifr_ifru.ifru_flags = flags as _;
    // SAFETY: the kernel uses only the structure, and any bytes of its union are a number.
    unsafe {
        succeeded(libc::ioctl(fd.as_raw_fd(), request, &raw mut data))?;
        Ok((data.ifr_ifru.ifru_flags.into(), data.ifr_ifru.ifru_mtu as usize))
    }
}

fn set_option<T>(socket: &OwnedFd, level: c_int, name: c_int, value: &T) -> io::Result<()> {
    let (pointer, len) = (std::ptr::from_ref(value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel reads `len` bytes of `value`, and of a filter the steps that it counts.
    succeeded(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, pointer, len) })
}

/// Passes ARP, ICMPv6, MLD and the packets for QP 1, so that a card's data costs us nothing. The kernel has
/// taken any VLAN tag off by then. A jump passes over so many steps if it holds, and else so many.
fn filter() -> [libc::sock_filter; 21] {
    let step = |code: u32, k: u32| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let equals =
        |k: c_int, jt, jf| libc::sock_filter { jt, jf, ..step(BPF_JMP | BPF_JEQ, k as u32) };
    [
        step(BPF_LD | BPF_H | BPF_ABS, 12),
        equals(libc::ETH_P_ARP, 17, 0),
        equals(libc::ETH_P_IP, 0, 4),
        step(BPF_LD | BPF_B | BPF_ABS, 14 + 9),
        equals(libc::IPPROTO_UDP, 0, 15),
        step(BPF_LDX | BPF_B | BPF_MSH, 14),
        step(BPF_JMP, 6),
        equals(libc::ETH_P_IPV6, 0, 12),
        step(BPF_LD | BPF_B | BPF_ABS, 14 + 6),
        equals(libc::IPPROTO_HOPOPTS, 9, 0),
        equals(libc::IPPROTO_ICMPV6, 8, 0),
        equals(libc::IPPROTO_UDP, 0, 8),
        step(BPF_LDX | BPF_W, 40),
        // The index register has the IP header's length. These are the UDP port, and the BTH's QP.
        step(BPF_LD | BPF_H | BPF_IND, 14 + 2),
        equals(rdma_mad::roce::PORT.into(), 0, 5),
        step(BPF_LD | BPF_B | BPF_IND, 14 + 8 + 5),
        equals(0, 0, 3),
        step(BPF_LD | BPF_H | BPF_IND, 14 + 8 + 6),
        equals(1, 0, 1),
        step(BPF_RET, u32::MAX),
        step(BPF_RET, 0),
    ]
}

fn attach_to_tap(name: &str) -> io::Result<OwnedFd> {
    let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let fd = rustix::fs::open("/dev/net/tun", flags, Mode::empty())?;
    control(&fd, libc::TUNSETIFF, name, libc::IFF_TAP | libc::IFF_NO_PI).and(Ok(fd))
}

fn packet_socket(index: u32, mac: Mac) -> io::Result<OwnedFd> {
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)?;
    let mut steps = filter();
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    set_option(&socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)?;
    set_option(&socket, libc::SOL_PACKET, libc::PACKET_AUXDATA, &1)?;
    let [a, b, c, d, e, f] = mac.0;
    let mr_address = [a, b, c, d, e, f, 0, 0];
    for (kind, mr_alen) in [(libc::PACKET_MR_UNICAST, 6), (libc::PACKET_MR_ALLMULTI, 0)] {
        let wanted =
            libc::packet_mreq { mr_ifindex: index as _, mr_type: kind as _, mr_alen, mr_address };
        set_option(&socket, libc::SOL_PACKET, libc::PACKET_ADD_MEMBERSHIP, &wanted)?;
    }
    // The system's limit may be lower, and is then used.
    net::sockopt::set_socket_recv_buffer_size(&socket, 4 << 20)?;
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: index as _,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the kernel reads that many bytes of the address.
    let bound = unsafe {
        libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as _)
    };
    succeeded(bound).and(Ok(socket))
}

impl Interface {
    /// On a TAP that no other program holds, we are the far end of the cable, and the host is our
    /// neighbour. On any other interface we stand beside the host.
    pub(super) fn open(name: &str, mac: Mac) -> io::Result<Self> {
        let index = nix::net::if_::if_nametoindex(name).map_err(|_| {
            io::Error::new(
                ErrorKind::NotFound,
                format!("there is no interface {name:?}: see `ip link`"),
            )
        })?;
        let any_socket =
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let (_, mtu) = control(&any_socket, libc::SIOCGIFMTU as _, name, 0)?;
        let (flags, _) = control(&any_socket, libc::SIOCGIFFLAGS as _, name, 0)?;
        if flags & libc::IFF_UP == 0 {
            let why = format!("{name} is down: run `ip link set {name} up`");
            return Err(io::Error::new(ErrorKind::NetworkDown, why));
        }
        if let Ok(fd) = attach_to_tap(name) {
            return Ok(Self { fd, is_tap: true, mtu });
        }
        let fd = packet_socket(index, mac).map_err(|error| {
            let remedy = "that takes root or CAP_NET_RAW, or a TAP that belongs to this user";
            io::Error::new(
                error.kind(),
                format!("cannot send frames on {name} ({error}): {remedy}"),
            )
        })?;
        Ok(Self { fd, is_tap: false, mtu })
    }

    /// Whether the frame has left.
    pub(super) fn send(&self, frame: &[u8]) -> bool {
        rustix::io::write(&self.fd, frame).is_ok()
    }

    /// The next frame, with its tag as on the wire. A link that is down only has none.
    pub(super) fn receive<'a>(&self, buffer: &'a mut [u8]) -> io::Result<Option<&'a [u8]>> {
        let received = match self.is_tap {
            true => rustix::io::read(&self.fd, &mut buffer[TAG_LEN..]).map(|len| (len, None)),
            false => self.receive_untagged(&mut buffer[TAG_LEN..]),
        };
        match received {
            Ok((len, None)) => Ok(Some(&buffer[TAG_LEN..][..len])),
            Ok((len, Some(tag))) => {
                buffer.copy_within(TAG_LEN..TAG_LEN + TAG_AT, 0);
                buffer[TAG_AT..][..TAG_LEN]
                    .copy_from_slice(tag.map(u16::to_be_bytes).as_flattened());
                Ok(Some(&buffer[..TAG_LEN + len]))
            }
            Err(Errno::AGAIN | Errno::INTR | Errno::NETDOWN) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Gives the frame's length, and the tag that the kernel has taken off it.
    fn receive_untagged(&self, buffer: &mut [u8]) -> Result<(usize, Option<[u16; 2]>), Errno> {
        let (mut parts, mut extra) = ([IoSliceMut::new(buffer)], [0; 64]);
        let message =
            recvmsg::<()>(self.fd.as_raw_fd(), &mut parts, Some(&mut extra), MsgFlags::empty())
                .map_err(|errno| Errno::from_raw_os_error(errno as i32))?;
        let tag = message.cmsgs().into_iter().flatten().find_map(|it| {
            let ControlMessageOwned::Unknown(it) = it else { return None };
            // A `tpacket_auxdata` begins with its status, and ends with the tag's value and type.
            let (status, [a, b, c, d]) =
                (*it.data_bytes.first_chunk()?, *it.data_bytes.last_chunk()?);
            let has_tag = u32::from_ne_bytes(status) & libc::TP_STATUS_VLAN_VALID != 0;
            has_tag.then_some([[c, d], [a, b]].map(u16::from_ne_bytes))
        });
        Ok((message.bytes, tag))
    }
}

impl AsFd for Interface {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
