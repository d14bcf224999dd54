//! Packet loss on the lab's network, made with nftables.

use rdma_cep::mad::Kind;

use super::Host;

/// Where packets are lost.
#[derive(Debug, Clone, Copy)]
pub enum Link {
    /// Between two programs on the lab's own machine.
    Loopback,
    /// Between the lab's own machine and a guest, in both directions.
    HostAndGuest,
    /// Between two guests, in both directions.
    Guests,
}

impl Link {
    /// The family of nftables that sees these packets, and its hooks. The first hook sees those that arrive.
    fn hooks(self) -> (&'static str, &'static [&'static str]) {
        match self {
            Self::Loopback => ("inet", &["input"]),
            Self::HostAndGuest => ("bridge", &["input", "output"]),
            Self::Guests => ("bridge", &["forward"]),
        }
    }
}

/// Loses some RoCE packets, until it is dropped.
#[derive(Debug)]
pub struct Loss<'a> {
    host: &'a Host,
    link: Link,
}

impl<'a> Loss<'a> {
    /// Loses each packet with a chance of `percent` in a hundred.
    pub fn random(host: &'a Host, link: Link, percent: u8) -> Self {
        Self::new(host, link, &format!("numgen random mod 100 <= {}", percent - 1))
    }

    /// Loses the first CM message of one kind.
    pub fn first(host: &'a Host, link: Link, kind: Kind) -> Self {
        Self::new(host, link, &format!("{} numgen inc mod 1000 0", is_message(kind)))
    }

    fn new(host: &'a Host, link: Link, condition: &str) -> Self {
        let (family, hooks) = link.hooks();
        let mut script = format!("add table {family} loss");
        for hook in hooks {
            script += &format!(
                "; add chain {family} loss {hook} {{ type filter hook {hook} priority 0; }}\
                 ; add rule {family} loss {hook} udp dport 4791 {condition} counter drop"
            );
        }
        host.run(&format!("nft '{script}'"));
        Self { host, link }
    }

    /// Lets every message of one kind reach the lab's own machine.
    pub fn spare_arriving(&self, kind: Kind) {
        let (family, hooks) = self.link.hooks();
        let rule = format!("udp dport 4791 {} accept", is_message(kind));
        self.host.run(&format!("nft insert rule {family} loss {} {rule}", hooks[0]));
    }

    /// Whether a packet has been lost at each hook.
    pub fn has_struck(&self) -> bool {
        let (family, _) = self.link.hooks();
        !self.host.run(&format!("nft list table {family} loss")).contains("packets 0 ")
    }
}

impl Drop for Loss<'_> {
    fn drop(&mut self) {
        let (family, _) = self.link.hooks();
        self.host.spawn(&format!("nft delete table {family} loss")).finish();
    }
}

/// Matches a CM message by its attribute ID, which follows the UDP header, the BTH, the DETH and 16 bytes of the MAD.
fn is_message(kind: Kind) -> String {
    format!("@th,{},16 {}", (8 + 12 + 8 + 16) * 8, kind as u8)
}
