//! A program's calls to the two devices.

use rustix::io::Errno;

use super::World;
use crate::abi::protocol::{ChannelKey, Deed, Origin, Queue};
use crate::allowance::Owner;
use crate::faults::{Call, Site, Subject};
use crate::log::Note;
use crate::net::Sending;
use crate::node::Shared;
use crate::refusal::{Refusal, Result};
use crate::ucma;
use crate::verbs::{self, Attached, Command};

/// An open channel.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Channel {
    pub(crate) key: ChannelKey,
    /// Its host, and for a verbs channel its device.
    pub(crate) site: Site,
    pub(crate) owner: Owner,
}

impl World {
    /// Says who is making the calls that follow.
    pub(crate) fn note_origin(&mut self, channel: Channel, origin: &Origin) {
        if let Some(strict) = &mut self.strict {
            strict.begin_call(channel.owner.pid, origin);
        }
    }

    pub(crate) fn open_cm(&mut self, Channel { key, site, owner }: Channel) {
        self.nodes[usize::from(site.host) - 1].cm.open(key, owner);
    }

    pub(crate) fn has_events(&self, Channel { key, site, .. }: Channel) -> bool {
        self.node(site.host).is_some_and(|node| node.cm.has_events(key))
    }

    pub(crate) fn write_cm(
        &mut self,
        channel: Channel,
        command: &[u8],
        option: &[u8],
    ) -> Result<Vec<u8>> {
        let result = self.with_cm(channel.site.host, |cm| cm.write(channel.key, command, option));
        self.settle();
        result
    }

    /// Allows an ID to be migrated to the channel `to`.
    pub(crate) fn release(&mut self, channel: Channel, id: u32, to: ChannelKey) -> Result<()> {
        self.with_cm(channel.site.host, |cm| cm.release(channel.key, id, to))
    }

    pub(crate) fn write_verbs(
        &mut self,
        channel: Channel,
        bytes: &[u8],
        attached: Attached,
    ) -> Result<Vec<u8>> {
        let command = Command::parse(bytes)?;
        let faults = &mut self.shared.faults;
        let call = faults.are_counted().then(|| Call::of(verbs::function_of(bytes))).flatten();
        if call.is_some_and(|call| {
            !faults.fire(Subject::Call(call), [Some(channel.site), None]).is_empty()
        }) {
            return Err(Refusal::new(Errno::NOMEM, "a fault was asked for"));
        }
        if self.strict.is_some() && matches!(command, Command::ArmCq(..)) {
            self.verbs.hurry(self.shared.clock.now());
            self.settle();
        }
        let Shared { net, faults, clock, .. } = &mut self.shared;
        let result = self.verbs.write(
            clock.now(),
            channel.key,
            &command,
            attached,
            &mut Sending { net, faults },
        );
        // Run the QPs before replying. Once woken, the caller may spin on our core, and delay the
        // completion that it waits for.
        self.settle();
        result
    }

    /// Takes note of something that the shim has seen a program do.
    pub(crate) fn tell(&mut self, channel: Channel, deed: Deed) {
        let result = self.verbs.tell(channel.key, deed);
        if let (Deed::FailsToPost { queue, .. }, Err(refusal)) = (deed, result) {
            let function = match queue {
                Queue::Send => "ibv_post_send",
                Queue::Receive => "ibv_post_recv",
                Queue::SharedReceive => "ibv_post_srq_recv",
            };
            self.explain(channel.owner, function, &refusal);
        }
        self.take_happenings();
    }

    /// Destroys all that a channel has.
    pub(crate) fn close(&mut self, channel: Channel) {
        self.note(Note::Closed);
        if let Some(strict) = &mut self.strict {
            strict.note_leaving(self.shared.clock.now(), channel.owner.pid);
        }
        self.with_cm(channel.site.host, |cm| cm.close(channel.key));
        self.verbs.close(channel.key);
        self.settle();
    }

    /// Does something with a host's rdma_cm device, which then has something to act on.
    pub(super) fn with_cm<T>(
        &mut self,
        host: u8,
        work: impl FnOnce(&mut ucma::Cm<'_, crate::node::CmHost<'_>>) -> T,
    ) -> T {
        self.busy.entry(host).or_default();
        self.nodes[usize::from(host) - 1].with_cm(&mut self.shared, work)
    }
}
