//! How a connection stands, and what was wrong with it.

use std::fmt;
use std::str::FromStr;

/// Declares an enum whose variants scripts know by name.
macro_rules! named {
    ($(#[$doc:meta])* $type:ident { $($variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $type {
            $(#[doc = concat!("`", $name, "`.")] $variant,)*
        }

        impl $type {
            /// The names of all of them.
            pub const NAMES: &[&str] = &[$($name),*];

            /// What scripts match on.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }

        impl FromStr for $type {
            type Err = UnknownName;

            fn from_str(name: &str) -> Result<Self, UnknownName> {
                match name {
                    $($name => Ok(Self::$variant),)*
                    _ => Err(UnknownName(Self::NAMES)),
                }
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.name())
            }
        }
    };
}

/// A name is none of these.
#[derive(Debug, thiserror::Error)]
#[error("choose from {}", .0.join(", "))]
pub struct UnknownName(&'static [&'static str]);

/// One fault of a connection.
#[derive(Debug, Clone)]
pub struct Finding {
    /// Which kind it is.
    pub fault: Fault,
    /// The cause and the remedy.
    pub words: String,
}

named! {
    /// The ways in which a connection can stand at the end of a capture.
    Outcome {
        Established = "established",
        Disconnected = "disconnected",
        Rejected = "rejected",
        TimedOut = "timed_out",
        HalfOpen = "half_open",
        Unanswered = "unanswered",
        Resolved = "resolved",
        NotResolved = "not_resolved",
        Unknown = "unknown",
    }
}

named! {
    /// The kinds of finding.
    Fault {
        NoRequest = "no_request",
        OneDirection = "one_direction",
        NoRtu = "no_rtu",
        NoAnswer = "no_answer",
        RepeatedRequest = "repeated_request",
        SlowListener = "slow_listener",
        SharedGuid = "shared_guid",
        ReusedCommId = "reused_comm_id",
        WrongMac = "wrong_mac",
        VlanMismatch = "vlan_mismatch",
        VlanPriority = "vlan_priority",
        RoceVersion = "roce_version",
        Icmp = "icmp",
        LostPackets = "lost_packets",
        BadIcrc = "bad_icrc",
        LinuxWouldDrop = "linux_would_drop",
        LinuxWouldRefuse = "linux_would_refuse",
        ReplyGoesElsewhere = "reply_goes_elsewhere",
        NoListener = "no_listener",
        ApplicationRejected = "application_rejected",
        Refused = "refused",
        GaveUp = "gave_up",
        StaleQpn = "stale_qpn",
        Superseded = "superseded",
        ServiceRefused = "service_refused",
        LostRtu = "lost_rtu",
        RepeatedReply = "repeated_reply",
        DataBeforeRtu = "data_before_rtu",
        PsnMismatch = "psn_mismatch",
        DataToWrongQpn = "data_to_wrong_qpn",
        DataBadIcrc = "data_bad_icrc",
        Nak = "nak",
        NeverAcknowledged = "never_acknowledged",
        Retransmitted = "retransmitted",
        PsnReused = "psn_reused",
        RnrStall = "rnr_stall",
        ReadsNotOffered = "reads_not_offered",
        DataType = "data_type",
        DataPkey = "data_pkey",
        DataMtu = "data_mtu",
        DataTrafficClass = "data_traffic_class",
        CrossedDreqs = "crossed_dreqs",
        LostDreq = "lost_dreq",
        LateDrep = "late_drep",
        LostDrep = "lost_drep",
        NoDrep = "no_drep",
        WrongQpn = "wrong_qpn",
    }
}
