//! The packets that this host's IP and UDP layers drop, which no socket sees.

use std::fs;

/// Each counter's file under `/proc/net`, its group and name there, and what a packet that it counts has.
const COUNTERS: [(&str, &str, &str, &str); 6] = [
    ("netstat", "IpExt:", "InCsumErrors", "a wrong IPv4 header checksum"),
    ("netstat", "IpExt:", "InTruncatedPkts", "an IP length that is too large"),
    ("snmp", "Udp:", "InCsumErrors", "a wrong UDP checksum"),
    ("snmp6", "", "Udp6InCsumErrors", "a wrong UDP checksum"),
    ("snmp6", "", "Ip6InTruncatedPkts", "an IP length that is too large"),
    ("snmp", "Ip:", "InHdrErrors", "a wrong IP version or header length"),
];

/// The counters as they were last read. They are the whole host's, so they only give a hint.
pub(super) struct Drops([Option<u64>; COUNTERS.len()]);

impl Drops {
    pub(super) fn new() -> Self {
        Self(COUNTERS.map(|(file, group, name, _)| read(file, group, name)))
    }

    /// What was wrong with a packet that has been dropped since the last call, if one has.
    pub(super) fn newly_dropped(&mut self) -> Option<&'static str> {
        let before = std::mem::replace(self, Self::new());
        let index = before.0.iter().zip(&self.0).position(|(before, now)| before < now)?;
        Some(COUNTERS[index].3)
    }
}

/// A group has a line of names and a line of values. With no group, each line has a name and a value.
fn read(file: &str, group: &str, name: &str) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/net/{file}")).ok()?;
    if group.is_empty() {
        return text.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());
    }
    let mut lines = text.lines().filter_map(|line| line.strip_prefix(group));
    let column = lines.next()?.split_whitespace().position(|it| it == name)?;
    lines.next()?.split_whitespace().nth(column)?.parse().ok()
}
