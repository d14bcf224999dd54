//! RoCEv2 framing: a MAD in a UDP datagram, or in a whole IP packet. For a data path, the headers
//! and the ICRC of any other packet: see [`DataPacket`].
//!
//! ```
//! use rdma_mad::roce::{Flow, Packet};
//! use rdma_mad::{Mad, Rtu};
//!
//! let mad = Mad::new(1, &Rtu::default());
//! let flow = Flow::new("192.0.2.1:49152".parse()?, "192.0.2.2:4791".parse()?)?;
//! let wire = flow.packet(mad.as_bytes(), 0);
//!
//! let packet = Packet::parse(wire.as_bytes())?;
//! packet.verify()?;
//! assert_eq!(packet.frame().mad(), mad.as_bytes());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod data;
mod flow;
mod frame;
mod icrc;
mod ip;
pub(crate) mod network;
#[cfg(any(test, all(feature = "small", not(feature = "std"))))]
mod small_crc;

#[cfg(not(all(feature = "small", not(feature = "std"))))]
use crc32fast::Hasher;

#[cfg(all(feature = "small", not(feature = "std")))]
use self::small_crc::Hasher;
pub use crate::code::Opcode;
pub use data::{Aeth, Bth, DataPacket, Reth};
pub use flow::Flow;
pub use frame::{FRAME_LEN, Frame, FrameError};
pub use icrc::{Hidden, SenderHabit};
pub use ip::{Packet, PacketBuf, receive_data, seal, seal_icrc, verify_icrc};

/// The UDP destination port of RoCEv2, in both directions.
pub const PORT: u16 = 4791;
