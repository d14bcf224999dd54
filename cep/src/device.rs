//! A [`Stack`](crate::stack::Stack) with a UDP socket, a clock and a thread round it: RDMA with no adapter
//! and no root.
//!
//! | File | Job |
//! |---|---|
//! | `inbox` | The packets of one read of the socket |
//! | `state` | All that is under the lock, and one turn of it |
//! | `core` | The lock, and whose thread reads the socket |
//! | `wait` | A result to block on or to await |
//! | `region`, `link`, `listener` | The handles |

mod core;
mod inbox;
mod link;
mod listener;
mod region;
mod state;
mod wait;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use std::vec::Vec;

use rdma_mad::RnrTimer;
use umad_io::Udp;

use self::core::Owner;
pub use self::link::Link;
pub use self::listener::{Listener, Request};
pub use self::region::Region;
pub use self::wait::Wait;
use crate::stack::{Access, Limits};
use crate::{Config, ConnectParams, Counters, Error};

/// An RDMA device in this process. It speaks RoCEv2 from a UDP socket, to Linux or to another of its kind.
///
/// Each call that takes time gives a [`Wait`], to block on or to await under any executor. The device
/// closes when it and all its handles are dropped.
///
/// ```
/// use rdma_cep::stack::{Access, Remote};
/// use rdma_cep::transport::UdpOptions;
/// use rdma_cep::{AcceptParams, ConnectParams, Device};
///
/// let udp = UdpOptions::new().port(0).bind("127.0.0.1".parse()?)?;
/// let device = Device::with_config(udp, Device::default_config())?;
/// let region = device.register("hello", Access::REMOTE_READ)?;
/// let listener = device.listen("127.0.0.1:7471".parse()?)?;
///
/// let connecting = device.connect(listener.local_addr(), &ConnectParams::default());
/// let _server = listener.request().wait()?.accept(&AcceptParams::default()).wait()?;
/// let link = connecting.wait()?;
/// assert_eq!(link.read(Remote { address: 0, key: region.key() }, 5).wait()?, b"hello");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
pub struct Device(Arc<Owner>);

impl Device {
    /// Opens UDP port 4791 of a local address, which may be a wildcard.
    pub fn open(ip: IpAddr) -> io::Result<Self> {
        Self::with_config(Udp::bind(ip)?, Self::default_config())
    }

    /// The manager's defaults, but that an RNR NAK asks for a pause of 0.64 ms, and not 655.
    pub fn default_config() -> Config {
        Config { min_rnr_timer: RnrTimer::masked(12), ..Config::default() }
    }

    /// Opens a device on a socket and with settings of your choice.
    pub fn with_config(udp: Udp, config: Config) -> io::Result<Self> {
        Owner::start(udp, config).map(Self)
    }

    /// Replaces the default limits of each link.
    pub fn set_limits(&self, limits: Limits) -> Result<(), Error> {
        self.0.call(|state, _| {
            state.stack.set_limits(limits);
            Ok(())
        })
    }

    /// Listens on an address, which may be a wildcard. Port 0 takes a free port.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener, Error> {
        Listener::open(&self.0, address)
    }

    /// Connects a new QP. With `ConnectParams::default()`, the device chooses its number. Dropping the
    /// wait withdraws the request.
    pub fn connect(&self, peer: SocketAddr, params: &ConnectParams<'_>) -> Wait<Link> {
        let connecting = self.0.call(|state, now| {
            let route = state.route(peer.ip())?;
            let target = state.stack.manager_mut().target_along(&route, 0, peer.port());
            Ok(state.stack.connect(now, &target, params)?)
        });
        Link::once_up(&self.0, connecting.map(|id| link::Held::new(&self.0, id)))
    }

    /// Lets the peer of every link use `bytes` as `access` allows, until the region is dropped. With
    /// `Access::empty()`, a peer reaches only what [`Link::expose`] opens to it.
    pub fn register(&self, bytes: impl Into<Vec<u8>>, access: Access) -> Result<Region, Error> {
        Region::new(&self.0, bytes.into(), access)
    }

    /// The manager's counters, with the packets that the socket has dropped.
    pub fn counters(&self) -> Counters {
        self.0.inspect(|state| Ok(state.counters())).unwrap_or_default()
    }

    /// Rejects or disconnects everything, blocks for up to `limit` until the peers have answered, and
    /// frees the port. Every wait then fails, but regions can still be read.
    pub fn close(&self, limit: Duration) {
        self.0.close(limit);
    }
}
