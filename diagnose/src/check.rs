//! Testing another CM, in either role, against Linux's behaviour.

mod attempt;
mod cases;
mod client_cases;
mod probe;

pub use self::cases::{CASES as LISTENER_CASES, Case};
pub use self::client_cases::CASES as CLIENT_CASES;
pub use self::probe::{Failure, Probe, Settings, random_qpn};
