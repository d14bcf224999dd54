//! Error codes and their texts.

#[cfg(feature = "linux")]
use core::cell::{Cell, RefCell};
use core::ffi::{CStr, c_char, c_int};

use rdma_cep::CallError;
use rdma_cep::mad::RangeError;
use rdma_cep::mad::roce::FrameError;

/// A pointer is null.
pub const RCEP_ERR_NULL: c_int = -1;
/// A buffer or a structure is too small.
pub const RCEP_ERR_SHORT_BUFFER: c_int = -2;
/// The cid was never given out, or has been destroyed.
pub const RCEP_ERR_UNKNOWN_CID: c_int = -3;
/// The connection's state does not allow the call.
pub const RCEP_ERR_WRONG_STATE: c_int = -4;
/// The private data does not fit the message.
pub const RCEP_ERR_TOO_LONG: c_int = -5;
/// A limit is reached.
pub const RCEP_ERR_NO_ROOM: c_int = -6;
/// The port or the service has a listener.
pub const RCEP_ERR_IN_USE: c_int = -7;
/// A value is out of range, or makes no sense.
pub const RCEP_ERR_INVALID: c_int = -8;
/// The packet is not a MAD for QP 1. It may be for your data path.
pub const RCEP_ERR_NOT_CM: c_int = -9;
/// The packet's ICRC is wrong.
pub const RCEP_ERR_BAD_ICRC: c_int = -10;
/// The system refused, or the transport is dead.
pub const RCEP_ERR_IO: c_int = -11;
/// A fault in this library. The manager can only be closed.
pub const RCEP_ERR_INTERNAL: c_int = -12;

/// Declares the fields of the header's structures that have a range.
macro_rules! fields {
    ($($name:ident)*) => {
        /// It is no string, so that firmware which never asks for an error's words holds none of them.
        #[derive(Debug, Clone, Copy, PartialEq)]
        pub(crate) enum Field { $($name,)* }

        impl Field {
            pub(crate) fn name(self) -> &'static str {
                match self { $(Self::$name => stringify!($name),)* }
            }
        }
    };
}
fields!(qpn psn retry_count rnr_retry_count service_level flow_label ack_timeout packet_life
    response_timeout max_cm_retries min_rnr_timer service_timeout ca_ack_delay);

impl Field {
    /// Blames this field if its value is out of range.
    pub(crate) fn fits<T>(self, value: core::result::Result<T, RangeError>) -> Result<T> {
        value.map_err(|error| Error::Range(self, error))
    }
}

/// A failure, kept so that its words can be asked for later.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Error {
    Code(c_int),
    Call(CallError),
    /// The field with this name is out of range.
    Range(Field, RangeError),
}

pub(crate) type Result<T> = core::result::Result<T, Error>;

impl Error {
    /// Gives the code of a failure to make a manager. On Linux, the thread keeps the failure.
    pub(crate) fn without_manager(self) -> c_int {
        #[cfg(feature = "linux")]
        LAST_ERROR.set(self);
        self.code()
    }

    pub(crate) fn code(self) -> c_int {
        match self {
            Self::Code(code) => code,
            Self::Call(CallError::UnknownCid(_)) => RCEP_ERR_UNKNOWN_CID,
            Self::Call(CallError::WrongState { .. }) => RCEP_ERR_WRONG_STATE,
            Self::Call(CallError::TooLong(_)) => RCEP_ERR_TOO_LONG,
            Self::Call(CallError::Busy(_)) => RCEP_ERR_NO_ROOM,
            Self::Call(CallError::ServiceInUse(_)) => RCEP_ERR_IN_USE,
            Self::Call(_) | Self::Range(..) => RCEP_ERR_INVALID,
        }
    }
}

#[cfg(feature = "linux")]
std::thread_local! {
    /// A C string. It has no destructor, so it can still be used while the process exits.
    pub(crate) static LAST_IO_ERROR: RefCell<[u8; 1024]> = const { RefCell::new([0; 1024]) };
    /// The last failure that was the system's, or had no manager to keep it.
    pub(crate) static LAST_ERROR: Cell<Error> = const { Cell::new(Error::Code(RCEP_ERR_IO)) };
}

#[cfg(feature = "linux")]
impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        use core::fmt::Write;
        let _ =
            LAST_IO_ERROR.with_borrow_mut(|text| write!(crate::text::Text::over(text), "{error}"));
        LAST_ERROR.set(Self::Code(RCEP_ERR_IO));
        Self::Code(RCEP_ERR_IO)
    }
}

pub(crate) fn invalid(why: &'static str) -> Error {
    Error::Call(CallError::Invalid(why))
}

impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        Self::Call(error)
    }
}

impl From<FrameError> for Error {
    fn from(error: FrameError) -> Self {
        let is_damaged = matches!(error, FrameError::Icrc { .. });
        Self::Code(if is_damaged { RCEP_ERR_BAD_ICRC } else { RCEP_ERR_NOT_CM })
    }
}

pub(crate) fn text(code: c_int) -> &'static CStr {
    match code {
        0.. => c"success",
        RCEP_ERR_NULL => c"a pointer is null",
        RCEP_ERR_SHORT_BUFFER => {
            c"a buffer or a structure is too small: see rdma_cep.h for its size"
        }
        RCEP_ERR_UNKNOWN_CID => c"the cid is unknown, or was destroyed",
        RCEP_ERR_WRONG_STATE => c"the connection's state does not allow that: follow its events",
        RCEP_ERR_TOO_LONG => c"the private data does not fit the message",
        RCEP_ERR_NO_ROOM => {
            c"a limit is reached: take the packets and events, and destroy what has ended"
        }
        RCEP_ERR_IN_USE => c"the port has a listener: choose another",
        RCEP_ERR_INVALID => c"a value is out of range, or makes no sense",
        RCEP_ERR_NOT_CM => c"the packet is not a MAD for QP 1",
        RCEP_ERR_BAD_ICRC => c"the packet's ICRC is wrong",
        RCEP_ERR_IO => c"the system refused: see rcep_last_error",
        RCEP_ERR_INTERNAL => c"a fault in the library: close the manager, and report it",
        _ => c"an unknown error code",
    }
}

/// The text of an error code. It is never null, and never freed.
#[unsafe(no_mangle)]
pub extern "C" fn rcep_strerror(code: c_int) -> *const c_char {
    text(code).as_ptr()
}
