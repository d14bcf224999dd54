//! Sorting a capture's packets into connections, and saying how each went.
//!
//! | File | Job |
//! |---|---|
//! | `merge`, `clocks` | Reading several files as one, and finding how far their clocks are apart |
//! | `copies`, `twins` | Packets that were captured twice: at one place, or at both ends |
//! | `stories`, `story`, `unannounced` | The connections, and the QPs that had no handshake |
//! | `traffic` | Following one connection's data |
//! | `diagnosis`, `lint`, `network`, `paths` | What went wrong |
//! | `selection`, `report` | What to show |

mod clocks;
mod copies;
mod diagnosis;
mod finding;
pub mod lint;
mod merge;
mod network;
mod paths;
mod report;
mod selection;
mod side;
mod stories;
mod story;
mod traffic;
mod twins;
mod unannounced;

pub use self::finding::{Fault, Finding, Outcome, UnknownName};
pub use self::merge::{Options, read};
pub use self::report::{NoSuchConnection, Report};
pub use self::selection::Filter;
pub use self::stories::Stories;
pub use self::story::Story;
