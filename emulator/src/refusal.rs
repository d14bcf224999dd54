//! Why a device refuses a call.

use std::fmt;

use rustix::io::Errno;

/// The error that the program gets, and its cause in words.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refusal {
    /// What the program's call fails with.
    pub errno: Errno,
    /// Which field is wrong, and what would be right.
    pub why: String,
    /// Whether the cause is a limit of the server, which no adapter would have.
    pub is_limit: bool,
}

/// The result of a call to a device.
pub type Result<T> = std::result::Result<T, Refusal>;

/// Makes a [`Refusal`] from the name of an [`Errno`] and the arguments of `format!`.
macro_rules! refusal {
    ($errno:ident, $($why:tt)+) => {
        $crate::refusal::Refusal::new(rustix::io::Errno::$errno, format!($($why)+))
    };
}

/// Refuses the call with EINVAL unless the condition holds.
macro_rules! require {
    ($holds:expr, $($why:tt)+) => {
        if !$holds {
            return Err($crate::refusal::refusal!(INVAL, $($why)+));
        }
    };
}

pub(crate) use {refusal, require};

impl Refusal {
    /// A refusal that an adapter, or Linux, would give too.
    pub fn new(errno: Errno, why: impl Into<String>) -> Self {
        Self { errno, why: why.into(), is_limit: false }
    }

    /// A refusal for a limit of the server.
    pub fn at_limit(errno: Errno, why: impl Into<String>) -> Self {
        Self { is_limit: true, ..Self::new(errno, why) }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let errno = nix::errno::Errno::from_raw(self.errno.raw_os_error());
        write!(f, "{errno:?}, since {}", self.why)
    }
}
