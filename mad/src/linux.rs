//! What Linux holds against a RoCEv2 packet, from its EtherType to its CM message.
//!
//! Our own CM takes more than Linux does. A tool that signs a design off must not, so every such
//! tool asks here. The reference is Soft-RoCE, and each function tests in Linux's own order.
//!
//! ```
//! use rdma_mad::roce::Flow;
//! use rdma_mad::{Mad, Rtu, linux};
//!
//! let flow = Flow::new("192.0.2.1:49152".parse()?, "192.0.2.2:4791".parse()?)?;
//! let mut packet = flow.packet(Mad::new(1, &Rtu::default()).as_bytes(), 0).as_bytes().to_vec();
//! assert!(linux::receive(&packet).is_ok());
//!
//! packet[10] ^= 1;
//! assert!(linux::receive(&packet).unwrap_err().to_string().contains("IPv4 header's checksum"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod messages;
mod objection;
mod packet;

pub use self::messages::{against_reply, against_request};
pub use self::objection::{Fate, Objection};
pub use self::packet::{Arrival, Checksums, check_ether_type, check_headers, receive};
