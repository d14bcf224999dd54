//! How a case ended.

use std::fmt;

/// How a case went wrong.
#[derive(Debug, Clone)]
pub struct Failure {
    /// What the case had sent.
    pub sent: String,
    /// What Linux would have done.
    pub expected: String,
    /// What came instead.
    pub got: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sent {}; expected {}; got {}", self.sent, self.expected, self.got)
    }
}

/// How a case ended.
#[derive(Debug, Clone)]
pub enum Verdict {
    /// The peer did as Linux does.
    Pass,
    /// It did not.
    Fail(Failure),
    /// The case could prove nothing, for this reason.
    Skip(&'static str),
}

impl Verdict {
    /// `pass`, `fail` or `skip`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Fail(_) => "fail",
            Self::Skip(_) => "skip",
        }
    }
}
