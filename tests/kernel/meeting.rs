//! Our manager and a kernel's CM, facing each other.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU16, AtomicU32, Ordering};

use rdma_cep_tests::lab::{Line, Process};

use crate::Scene;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Via {
    Udp4,
    Udp6,
    Umad,
}

/// Which side is ours.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Active,
    Passive,
}

/// No case reuses a port or a QPN, so that nothing is left over from another.
pub(crate) fn fresh_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(7000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The first of a thousand.
pub(crate) fn fresh_qpn() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0x1000);
    NEXT.fetch_add(1000, Ordering::Relaxed)
}

/// `len` bytes in hex, all different and none zero.
pub(crate) fn pattern(len: u8, first: u8) -> String {
    const_hex::encode((0..len).map(|index| first + index).collect::<Vec<_>>())
}

pub(crate) struct Meeting {
    pub(crate) scene: Scene,
    pub(crate) role: Role,
    pub(crate) active: Process,
    pub(crate) passive: Process,
    /// The active side's address, then the passive side's.
    pub(crate) ips: [IpAddr; 2],
    pub(crate) port: u16,
}

impl Meeting {
    pub(crate) fn new(scene: Scene, via: Via, role: Role) -> Self {
        Self::with_flags(scene, via, role, "")
    }

    /// `flags` are for our side.
    pub(crate) fn with_flags(scene: Scene, via: Via, role: Role, flags: &str) -> Self {
        let (machine, transport, ips) = match via {
            Via::Udp4 => (scene.host, "udp", [scene.host.ipv4, scene.kernel.ipv4]),
            Via::Udp6 => (scene.host, "udp", [scene.host.ipv6, scene.kernel.ipv6]),
            Via::Umad => (scene.other, "umad", [scene.other.ipv4, scene.kernel.ipv4]),
        };
        if via == Via::Umad {
            machine.set_kernel_cm(false);
        }
        let (mut ours, mut theirs) = (
            machine.spawn(&format!("cep-peer {transport} {} {flags}", ips[0])),
            scene.kernel.spawn("rdmacm-peer"),
        );
        ours.expect("ready");
        theirs.expect("ready");
        let (active, passive, ips) = if role == Role::Active {
            (ours, theirs, ips)
        } else {
            (theirs, ours, [ips[1], ips[0]])
        };
        Self { scene, role, active, passive, ips, port: fresh_port() }
    }

    pub(crate) fn ours(&mut self) -> &mut Process {
        if self.role == Role::Active { &mut self.active } else { &mut self.passive }
    }

    /// The passive side's address, as the commands take it.
    pub(crate) fn address(&self) -> String {
        format!("{} {}", self.ips[1], self.port)
    }

    pub(crate) fn listen(&mut self) {
        let command = format!("listen {}", self.address());
        self.passive.say(&command).expect("listening");
    }

    pub(crate) fn connect(&mut self, qpn: u32) {
        let command = format!("connect {} {qpn} {}", self.address(), pattern(56, 0x41));
        self.active.say(&command);
    }

    /// REQ, with full private data.
    pub(crate) fn request(&mut self, qpn: u32) -> Line {
        self.connect(qpn);
        let request = self.passive.expect("request");
        assert_eq!(request.get("pdata"), pattern(56, 0x41));
        request
    }

    /// REP, with full private data.
    pub(crate) fn reply(&mut self, qpn: u32) -> Line {
        self.passive.say(&format!("accept {qpn} {}", pattern(196, 0x30)));
        let reply = self.active.expect("reply");
        assert_eq!(reply.get("pdata"), pattern(196, 0x30));
        reply
    }

    /// RTU.
    pub(crate) fn confirm(&mut self) {
        self.active.say("confirm").expect("established");
        self.passive.expect("established");
    }

    pub(crate) fn establish(&mut self, active_qpn: u32) {
        self.request(active_qpn);
        self.reply(fresh_qpn());
        self.confirm();
    }

    /// DREQ and DREP. A side whose DREQ went unanswered would report the same, so that is ruled out.
    pub(crate) fn expect_disconnected(&mut self) {
        assert_eq!(self.active.expect("disconnected").get("reason"), "0");
        assert_eq!(self.passive.expect("disconnected").get("reason"), "0");
        assert_eq!(self.ours().say("counters").expect("counters").get("timeout.dreq"), "0");
    }
}
