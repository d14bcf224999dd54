//! Something that was wrong with a connection.

/// One fault of a connection.
#[derive(Debug, Clone)]
pub struct Finding {
    /// What scripts match on: one of [`FINDINGS`].
    pub name: &'static str,
    /// The cause and the remedy.
    pub words: String,
}

/// The ways in which a connection can stand at the end of a capture.
pub const OUTCOMES: [&str; 9] = [
    "established",
    "disconnected",
    "rejected",
    "timed_out",
    "half_open",
    "unanswered",
    "resolved",
    "not_resolved",
    "unknown",
];

/// The name of every finding.
pub const FINDINGS: [&str; 45] = [
    "no_request",
    "one_direction",
    "no_rtu",
    "no_answer",
    "repeated_request",
    "slow_listener",
    "shared_guid",
    "reused_comm_id",
    "wrong_mac",
    "vlan_mismatch",
    "vlan_priority",
    "roce_version",
    "icmp",
    "lost_packets",
    "bad_icrc",
    "linux_would_drop",
    "linux_would_refuse",
    "reply_goes_elsewhere",
    "no_listener",
    "application_rejected",
    "refused",
    "gave_up",
    "stale_qpn",
    "superseded",
    "service_refused",
    "lost_rtu",
    "repeated_reply",
    "data_before_rtu",
    "psn_mismatch",
    "data_to_wrong_qpn",
    "data_bad_icrc",
    "nak",
    "never_acknowledged",
    "retransmitted",
    "rnr_stall",
    "reads_not_offered",
    "data_type",
    "data_pkey",
    "data_mtu",
    "data_traffic_class",
    "crossed_dreqs",
    "late_drep",
    "lost_drep",
    "no_drep",
    "wrong_qpn",
];
