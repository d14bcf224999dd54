//! Numbered codes. They are open sets: a number that has no name here is kept as it came.

use core::fmt;

use crate::Value;

macro_rules! codes {
    ($(
        $(#[$doc:meta])*
        $name:ident($int:ty, $bits:literal) { $($constant:ident = $number:literal, $text:literal;)* }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name($int);

        impl $name {
            $(
                #[doc = concat!(stringify!($number), ": ", $text, ".")]
                pub const $constant: Self = Self($number);
            )*

            /// The code with this number, of which only the bits that fit the field are kept.
            #[inline]
            pub const fn masked(number: $int) -> Self {
                Self(number & (<$int>::MAX >> (<$int>::BITS - $bits)))
            }

            /// The number.
            #[inline]
            pub const fn get(self) -> $int {
                self.0
            }

            /// The code in words, if it is a known one.
            pub const fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($number => Some($text),)*
                    _ => None,
                }
            }

            #[allow(dead_code, reason = "called only where the type is a bit field")]
            pub(crate) const fn from_bits(bits: $int) -> Self {
                Self::masked(bits)
            }

            #[allow(dead_code, reason = "called only where the type is a bit field")]
            pub(crate) const fn into_bits(self) -> $int {
                self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                Value::from(*self).fmt(f)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl From<$name> for Value<'_> {
            fn from(code: $name) -> Self {
                Value::Code(code.0.into(), code.name())
            }
        }
    )*};
}

codes! {
    /// Why a REJ was sent.
    RejectReason(u16, 16) {
        NO_QP = 1, "no QP";
        NO_EEC = 2, "no EEC";
        NO_RESOURCES = 3, "no resources";
        TIMEOUT = 4, "timeout";
        UNSUPPORTED = 5, "unsupported request";
        INVALID_COMM_ID = 6, "invalid comm ID";
        INVALID_COMM_INSTANCE = 7, "invalid comm instance";
        INVALID_SERVICE_ID = 8, "invalid service ID";
        INVALID_TRANSPORT_TYPE = 9, "invalid transport type";
        STALE_CONNECTION = 10, "stale connection";
        NO_RDC = 11, "RDC does not exist";
        INVALID_GID = 12, "invalid GID";
        INVALID_LID = 13, "invalid LID";
        INVALID_SL = 14, "invalid SL";
        INVALID_TRAFFIC_CLASS = 15, "invalid traffic class";
        INVALID_HOP_LIMIT = 16, "invalid hop limit";
        INVALID_PACKET_RATE = 17, "invalid packet rate";
        INVALID_ALT_GID = 18, "invalid alternate GID";
        INVALID_ALT_LID = 19, "invalid alternate LID";
        INVALID_ALT_SL = 20, "invalid alternate SL";
        INVALID_ALT_TRAFFIC_CLASS = 21, "invalid alternate traffic class";
        INVALID_ALT_HOP_LIMIT = 22, "invalid alternate hop limit";
        INVALID_ALT_PACKET_RATE = 23, "invalid alternate packet rate";
        CM_REDIRECT = 24, "port and CM redirect";
        PORT_REDIRECT = 25, "port redirect";
        INVALID_MTU = 26, "invalid path MTU";
        INSUFFICIENT_RESPONDER_RESOURCES = 27, "insufficient responder resources";
        CONSUMER = 28, "consumer defined";
        INVALID_RNR_RETRY = 29, "invalid RNR retry count";
        DUPLICATE_COMM_ID = 30, "duplicate local comm ID";
        UNSUPPORTED_CLASS_VERSION = 31, "unsupported class version";
        INVALID_FLOW_LABEL = 32, "invalid flow label";
        INVALID_ALT_FLOW_LABEL = 33, "invalid alternate flow label";
        UNSUPPORTED_VENDOR_OPTION = 35, "vendor option not supported";
    }

    /// The answer to a SIDR_REQ.
    SidrStatus(u8, 8) {
        SUCCESS = 0, "success";
        UNSUPPORTED_SERVICE = 1, "service unsupported";
        REJECTED = 2, "rejected";
        NO_QP = 3, "no QP";
        REDIRECT = 4, "redirect";
        UNSUPPORTED_CLASS_VERSION = 5, "unsupported class version";
    }

    /// The answer to a LAP.
    AprStatus(u8, 8) {
        SUCCESS = 0, "success";
        INVALID_COMM_ID = 1, "invalid comm ID";
        UNSUPPORTED = 2, "unsupported";
        REJECTED = 3, "rejected";
        REDIRECT = 4, "redirect";
        ALREADY_PRIMARY = 5, "the path is already the primary";
        INVALID_QPN = 6, "invalid QPN";
        INVALID_LID = 7, "invalid LID";
        INVALID_GID = 8, "invalid GID";
        INVALID_FLOW_LABEL = 9, "invalid flow label";
        INVALID_TRAFFIC_CLASS = 10, "invalid traffic class";
        INVALID_HOP_LIMIT = 11, "invalid hop limit";
        INVALID_PACKET_RATE = 12, "invalid packet rate";
        INVALID_SL = 13, "invalid SL";
    }

    /// The message that an MRA acknowledges.
    MraSubject(u8, 2) {
        REQ = 0, "REQ";
        REP = 1, "REP";
        LAP = 2, "LAP";
    }

    /// The message that a REJ refuses.
    RejSubject(u8, 2) {
        REQ = 0, "REQ";
        REP = 1, "REP";
        OTHER = 2, "other";
    }

    /// What a REP says of the REQ's alternate path.
    Failover(u8, 2) {
        ACCEPTED = 0, "accepted";
        UNSUPPORTED = 1, "unsupported";
        REFUSED = 2, "refused";
    }

    /// The largest payload of a packet on a path.
    Mtu(u8, 4) {
        BYTES_256 = 1, "256 bytes";
        BYTES_512 = 2, "512 bytes";
        BYTES_1024 = 3, "1024 bytes";
        BYTES_2048 = 4, "2048 bytes";
        BYTES_4096 = 5, "4096 bytes";
    }

    /// What a MAD of the subnet administrator's class does.
    SaMethod(u8, 8) {
        GET = 0x01, "get";
        SET = 0x02, "set";
        GET_TABLE = 0x12, "get table";
        DELETE = 0x15, "delete";
        GET_RESPONSE = 0x81, "get response";
        GET_TABLE_RESPONSE = 0x92, "get table response";
        DELETE_RESPONSE = 0x95, "delete response";
    }

    /// The kind of a record that the subnet administrator keeps.
    SaAttribute(u16, 16) {
        CLASS_PORT_INFO = 0x01, "ClassPortInfo";
        PATH_RECORD = 0x35, "PathRecord";
        MC_MEMBER_RECORD = 0x38, "MCMemberRecord";
    }

    /// How a request to the subnet administrator fared.
    SaStatus(u16, 16) {
        SUCCESS = 0, "success";
        BUSY = 0x0001, "busy";
        REDIRECT = 0x0002, "redirect";
        UNSUPPORTED_VERSION = 0x0004, "unsupported version";
        UNSUPPORTED_METHOD = 0x0008, "unsupported method";
        UNSUPPORTED_ATTRIBUTE = 0x000c, "unsupported attribute";
        INVALID_FIELD = 0x001c, "invalid field";
        NO_RESOURCES = 0x0100, "no resources";
        INVALID_REQUEST = 0x0200, "invalid request";
        NO_RECORDS = 0x0300, "no records";
        TOO_MANY_RECORDS = 0x0400, "too many records";
        INVALID_GID = 0x0500, "invalid GID";
        TOO_FEW_COMPONENTS = 0x0600, "too few components";
        DENIED = 0x0700, "denied";
    }

    /// What a packet is. Those that are named here are of the reliable connection service.
    Opcode(u8, 8) {
        SEND_FIRST = 0x00, "send first";
        SEND_MIDDLE = 0x01, "send middle";
        SEND_LAST = 0x02, "send last";
        SEND_LAST_IMMEDIATE = 0x03, "send last immediate";
        SEND_ONLY = 0x04, "send only";
        SEND_ONLY_IMMEDIATE = 0x05, "send only immediate";
        WRITE_FIRST = 0x06, "write first";
        WRITE_MIDDLE = 0x07, "write middle";
        WRITE_LAST = 0x08, "write last";
        WRITE_LAST_IMMEDIATE = 0x09, "write last immediate";
        WRITE_ONLY = 0x0a, "write only";
        WRITE_ONLY_IMMEDIATE = 0x0b, "write only immediate";
        READ_REQUEST = 0x0c, "read request";
        READ_RESPONSE_FIRST = 0x0d, "read response first";
        READ_RESPONSE_MIDDLE = 0x0e, "read response middle";
        READ_RESPONSE_LAST = 0x0f, "read response last";
        READ_RESPONSE_ONLY = 0x10, "read response only";
        ACKNOWLEDGE = 0x11, "acknowledge";
        ATOMIC_ACKNOWLEDGE = 0x12, "atomic acknowledge";
        COMPARE_SWAP = 0x13, "compare swap";
        FETCH_ADD = 0x14, "fetch add";
        SEND_LAST_INVALIDATE = 0x16, "send last invalidate";
        SEND_ONLY_INVALIDATE = 0x17, "send only invalidate";
    }
}

impl SaStatus {
    /// Whether the same request may succeed a little later.
    pub const fn is_temporary(self) -> bool {
        self.0 & Self::BUSY.0 != 0 || self.0 == Self::NO_RESOURCES.0
    }
}

impl Mtu {
    /// Its size, if it is a known one.
    pub const fn bytes(self) -> Option<usize> {
        if self.name().is_some() { Some(128 << self.0) } else { None }
    }

    /// The one of this size, if there is one.
    pub fn of_bytes(bytes: usize) -> Option<Self> {
        (1..=5).map(Self).find(|mtu| mtu.bytes() == Some(bytes))
    }

    /// The largest that a RoCEv2 interface carries, by its IP MTU. As in Linux, 96 bytes are left
    /// for the headers. It is never below the smallest.
    pub fn for_ip_mtu(ip_mtu: usize) -> Self {
        let fits = |mtu: &Self| mtu.bytes() <= ip_mtu.checked_sub(96);
        (1..=5).map(Self).rfind(fits).unwrap_or(Self::BYTES_256)
    }
}
