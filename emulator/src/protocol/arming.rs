//! Arming a CQ with no call, as a program does by writing to a register of an adapter.
//!
//! The program must either find a completion when it polls after arming, or get an event for it. So
//! the server holds a CQ's register while it adds a completion. If the shim finds the register held,
//! it sends `REQ_NOTIFY_CQ` instead, which the server handles once the completion can be polled.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::ChannelKey;
use super::area::{Area, Wide};

/// Which completion raises the next event on a CQ's channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arming {
    /// No completion does.
    None,
    /// One that has failed, or whose sender asked for an event.
    Solicited,
    /// Any completion does.
    Any,
}

impl Arming {
    /// What `REQ_NOTIFY_CQ` asks for.
    pub fn requested(solicited_only: u32) -> Self {
        if solicited_only == 0 { Self::Any } else { Self::Solicited }
    }
}

/// The value of a register while the server holds it.
const HELD: u32 = u32::MAX;

/// The arming of one CQ.
#[repr(C)]
pub struct Register {
    /// The verbs channel of the CQ, or 0 while the register is free.
    channel: Wide,
    value: AtomicU32,
}

impl Register {
    /// Gives `false` if the server holds the register.
    pub fn arm(&self, arming: Arming) -> bool {
        let raise = |old: u32| (old != HELD).then(|| old.max(arming as u32));
        self.value.fetch_update(AcqRel, Acquire, raise).is_ok()
    }

    /// Takes the arming out of the register and passes it to `work`. Meanwhile [`arm`](Self::arm) fails.
    pub fn hold<T>(&self, work: impl FnOnce(Arming) -> T) -> T {
        let value = self.value.swap(HELD, AcqRel);
        let known = [Arming::Solicited, Arming::Any].into_iter().find(|it| *it as u32 == value);
        let result = work(known.unwrap_or(Arming::None));
        self.value.store(Arming::None as u32, Release);
        result
    }

    /// Lets another CQ have the register.
    pub fn release(&self) {
        self.channel.set(0);
    }
}

impl Area {
    /// A channel's CQs take consecutive registers, from one that its key picks. So no two of them
    /// collide, and a register need only name its channel. Handles past the table's size get none.
    fn place_of(&self, channel: ChannelKey, cq: u32) -> Option<&Register> {
        let count = self.registers.len();
        let first = channel as usize % count;
        ((cq as usize) < count).then(|| &self.registers[(first + cq as usize) % count])
    }

    /// Gives a new CQ a register, unless a CQ of another channel has that place.
    pub fn claim_register(&self, channel: ChannelKey, cq: u32) {
        if let Some(register) = self.place_of(channel, cq).filter(|it| it.channel.get() == 0) {
            register.value.store(Arming::None as u32, Release);
            register.channel.set(channel);
        }
    }

    /// The register of a CQ. One that has none is armed by a call.
    pub fn register(&self, channel: ChannelKey, cq: u32) -> Option<&Register> {
        self.place_of(channel, cq).filter(|register| register.channel.get() == channel)
    }
}
