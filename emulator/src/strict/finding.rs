//! The kinds of mistake, and one that has been found.

use std::fmt;
use std::str::FromStr;

use serde_json::{Value, json};

macro_rules! kinds {
    ($($variant:ident: $name:literal, $remedy:literal;)*) => {
        /// A kind of mistake.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Kind { $(#[doc = $name] $variant),* }

        impl Kind {
            /// Each kind.
            pub const ALL: [Self; [$($name),*].len()] = [$(Self::$variant),*];

            /// Its name in JSON, and for `--allow`.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            pub(super) fn remedy(self) -> &'static str {
                match self { $(Self::$variant => $remedy),* }
            }
        }
    };
}

kinds! {
    BufferInUse: "buffer_in_use", "Leave a buffer alone until its completion, or a later one of its QP, has been polled, or send it inline.";
    RegionGone: "region_gone", "Deregister a region before its memory is freed or unmapped, and register new memory afresh.";
    SendQueueOverrun: "send_queue_overrun", "Signal some requests, and post no more than max_send_wr before their completions are polled.";
    CqOverrun: "cq_overrun", "Give the CQ an entry for every request and receive that can be outstanding on its QPs.";
    MissedCompletion: "missed_completion", "Poll the CQ once more after arming it, and sleep only if it is empty then.";
    UnacknowledgedEvent: "unacknowledged_event", "Acknowledge each event that was taken, with ibv_ack_cq_events, ibv_ack_async_event or rdma_ack_cm_event.";
    MissingFence: "missing_fence", "Set IBV_SEND_FENCE on the later request, or poll the completion of the earlier one first.";
    NoReceive: "no_receive", "Post receives before the peer can send, and again after each completion and each reset.";
    Leak: "leak", "Destroy each one when its connection has ended.";
}

impl FromStr for Kind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL
            .into_iter()
            .find(|kind| kind.name() == text.to_ascii_lowercase().replace('-', "_"));
        found.ok_or_else(|| format!("use one of {}", Self::ALL.map(Self::name).join(", ")))
    }
}

/// A mistake of a program.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Finding {
    /// Its kind.
    pub kind: Kind,
    /// What has happened, where in the program, and the remedy.
    pub text: String,
    /// Where in the program it was made, if that is known. The text says this too.
    pub place: Option<String>,
    /// The process that has made it.
    pub pid: i32,
    /// That process's name.
    pub process: String,
}

impl Finding {
    /// The object that `--findings` writes.
    pub fn to_json(&self) -> Value {
        json!({ "finding": self.kind.name(), "text": self.text, "pid": self.pid, "process": self.process })
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} in {} (pid {}): {}",
            self.kind.name(),
            self.process.escape_debug(),
            self.pid,
            self.text
        )
    }
}
