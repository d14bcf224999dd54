//! Sorting a capture's packets into connections, and saying how each went.

mod copies;
mod diagnosis;
mod finding;
pub mod lint;
mod paths;
mod report;
mod selection;
mod stories;
mod story;
mod traffic;

pub use self::finding::{FINDINGS, Finding, OUTCOMES};
pub use self::report::{NoSuchConnection, Report};
pub use self::selection::Filter;
pub use self::stories::Stories;
pub use self::story::Story;
