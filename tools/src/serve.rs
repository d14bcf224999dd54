//! Unmodified librdmacm programs on this CM.
//!
//! ```text
//! program → librdmacm → shim → Unix socket → server → device → manager → transport
//! ```
//!
//! | File | Job |
//! |---|---|
//! | [`run`], [`program`] | `cepctl run`: preloading the shim, which is in `shim/` |
//! | [`wire`] | What the shim and the server say to each other |
//! | [`server`], [`socket`], [`clients`] | `cepctl serve`: the loop, and who is connected |
//! | [`abi`], [`device`] | The kernel's device, with no I/O |
//! | [`network`] | What is under the device: a driver and a port |
//! | [`rows`], [`status`] | The log's lines, and `cepctl status` |

mod abi;
mod clients;
mod device;
mod network;
mod program;
mod rows;
pub(crate) mod run;
pub(crate) mod server;
mod socket;
pub(crate) mod status;
#[allow(dead_code, reason = "the shim uses the other half")]
pub(crate) mod wire;
