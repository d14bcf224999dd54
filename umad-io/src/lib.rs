//! MADs in and out of a Linux process. This crate knows nothing of connections.
//!
//! [`Udp`] speaks RoCEv2 from an ordinary socket, and needs no RDMA device and no privilege.
//! [`Umad`] uses QP 1 of a real port. [`Ethernet`] speaks for an address that the host does not have.
//! [`Tap`] records any of them to a pcap file.
//!
//! ```
//! use rdma_mad::{Datagram, Mad, Rtu};
//! use umad_io::{Transport, UdpOptions};
//!
//! let here = "127.0.0.1".parse()?;
//! let mut udp = UdpOptions::new().port(0).bind(here)?;
//! let mad = Mad::new(1, &Rtu::default());
//! let route = udp.route(here)?;
//! udp.send(&[Datagram::new(route, mad.as_bytes())])?;
//!
//! udp.wait(None)?;
//! let taken = udp.receive(&mut |_route, bytes| assert_eq!(bytes, mad.as_bytes()))?;
//! assert_eq!(taken, 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod ethernet;
mod mtu;
mod open;
mod output_file;
mod source;
mod tap;
mod transport;
mod udp;
mod umad;

pub use ethernet::{Card, Ethernet, Ignored, Mac, Neighbours, Station};
pub use open::Via;
pub use output_file::OutputFile;
pub use tap::{Recorder, Tap};
pub use transport::{Deliver, Location, Stats, Transport};
pub use udp::{DataSender, Udp, UdpOptions};
pub use umad::{Port, Umad};
