//! An InfiniBand and RoCE connection manager (CM) that runs in user mode, and connects to
//! unmodified Linux hosts. It settles QP numbers, PSNs and private data; the QPs are yours.
//!
//! ```
//! # #[cfg(feature = "std")] {
//! use rdma_cep::transport::UdpOptions;
//! use rdma_cep::{AcceptParams, ConnectParams, Endpoint, Qpn};
//!
//! let endpoint = Endpoint::open(UdpOptions::new().port(0).bind("127.0.0.1".parse()?)?)?;
//! let listener = endpoint.listen("127.0.0.1:7471".parse()?)?;
//! let connecting = endpoint.connect(listener.local_addr(), &ConnectParams::new(Qpn::new(17)?));
//!
//! let request = listener.request().wait()?;
//! let _server = request.accept(&AcceptParams::new(Qpn::new(18)?).pdata(b"welcome")).wait()?;
//! assert!(connecting.wait()?.pdata().data().starts_with(b"welcome"));
//! # }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | Layer | Start at | Feature |
//! |---|---|---|
//! | Connections with QPs and memory in software, blocking or async | `Device` | `stack` |
//! | The same with no I/O | `stack::Stack` | `stack` |
//! | Listen and connect by address, blocking or async | `Endpoint` | `std`, the default |
//! | A manager joined to a transport, on your thread | `Driver` | `std` |
//! | The protocol alone: no I/O, no clock, no lock | [`Manager`] | none: `no_std` with `alloc` |
//! | Wire formats | [`mad`] | none |
//!
//! The features `tokio`, `verbs`, `sim` and `spin` add an endpoint that runs as a task, QP
//! attributes applied through libibverbs, a simulated network, and a manager behind a spin lock.
#![no_std]
#![cfg_attr(not(feature = "verbs"), forbid(unsafe_code))]

extern crate alloc;
#[cfg(any(feature = "std", test))]
extern crate std;

#[macro_use]
mod values;

mod connection;
mod manager;
mod path;
pub mod rdma_cm;

#[cfg(feature = "stack")]
pub mod device;
#[cfg(feature = "std")]
mod driver;
#[cfg(feature = "std")]
mod endpoint;
#[cfg(feature = "sim")]
pub mod sim;
#[cfg(feature = "spin")]
mod spin_lock;
#[cfg(feature = "stack")]
pub mod stack;
#[cfg(feature = "verbs")]
pub mod verbs;

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use endpoint::fuzz_socket_codec;
pub use manager::Manager;
pub use path::PathClient;
pub use rdma_mad::{self as mad, Qpn};
#[cfg(feature = "spin")]
pub use spin_lock::SharedManager;
pub use values::cid::Cid;
pub use values::config::Config;
pub use values::counters::{Counter, Counters};
pub use values::error::CallError;
pub use values::event::{Event, EventKind, State};
pub use values::flat_qp::FlatQpAttrs;
pub use values::outcome::{DisconnectReason, Outcome};
pub use values::params::{
    AcceptParams, AnswerParams, ConnectParams, ListenParams, RejectParams, ResolveParams,
};
pub use values::path_error::PathError;
pub use values::pdata::PrivateData;
pub use values::qp::{QpAttrs, QpStage};
pub use values::target::Target;
pub use values::time::Instant;
#[cfg(feature = "stack")]
pub use {device::Device, values::work_error::WorkError};
#[cfg(feature = "std")]
pub use {
    driver::{CLOSE_LIMIT, Driver},
    endpoint::{
        Canceller, Connection, DatagramPeer, Ending, Endpoint, Error, Listener, Lookup,
        LookupListener, Notifier, Provider, Refused, Reply, Request, SocketCm, Wait,
    },
    umad_io as transport,
};
