//! The turn: give the manager a batch of packets, run the timers that this allows, go on with a
//! shutdown, and give memory back. A `Driver` and an `Endpoint` differ only in who calls it.

use std::io;
use std::time::{self, Duration};

use umad_io::Transport;

use super::catch_up::CatchUp;
use super::clock::Clock;
use super::input::Input;
use super::trim::Trim;
use crate::manager::shutdown::Shutdown;
use crate::{Config, Instant, Manager};

#[derive(Debug)]
pub(crate) struct Engine {
    pub(crate) manager: Manager,
    pub(crate) clock: Clock,
    catch_up: CatchUp,
    trim: Trim,
    shutdown: Option<Shutdown>,
}

/// Makes a manager with the transport's GUID, and a seed from the operating system.
pub(crate) fn new_manager(
    transport: &mut impl Transport,
    mut config: Config,
) -> io::Result<Manager> {
    // The first call starts the reports, before there is a packet to report on.
    transport.poll_unreachable();
    let mut seed = [0; 16];
    getrandom::fill(&mut seed)?;
    config.ca_guid = config.ca_guid.or(transport.ca_guid());
    let mut manager = Manager::new(config, u128::from_ne_bytes(seed));
    transport.subnet().into_iter().for_each(|subnet| manager.set_subnet(subnet));
    Ok(manager)
}

impl Engine {
    pub(crate) fn for_transport(
        transport: &mut impl Transport,
        config: Config,
    ) -> io::Result<Self> {
        let manager = new_manager(transport, config)?;
        let (catch_up, trim, shutdown) = Default::default();
        Ok(Self { manager, clock: Clock::new(), catch_up, trim, shutdown })
    }

    /// Gives the manager a batch whose reading `began` at or before `now`. Returns its number of packets.
    pub(crate) fn read(
        &mut self,
        began: Instant,
        now: Instant,
        input: impl Input,
    ) -> io::Result<usize> {
        let packets = input.give(&mut self.manager, now)?;
        self.catch_up.note_read(began, packets);
        Ok(packets)
    }

    /// Whether a timer is due, but cannot run until a read has found the receive queue empty.
    pub(crate) fn is_held_back(&self) -> bool {
        let is_held = |due| self.catch_up.read_until() < due && due <= self.clock.now();
        self.deadline().is_some_and(is_held)
    }

    /// Runs the timers that the reads so far allow. Returns whether it also gave memory back.
    pub(crate) fn run_timers(&mut self) -> bool {
        self.manager.handle_timeout(self.catch_up.read_until());
        self.trim.run_if_due(&mut self.manager, self.catch_up.read_until())
    }

    /// When the timers or the shutdown next have work.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        if self.shutdown.as_ref().is_some_and(|shutdown| shutdown.has_more(&self.manager)) {
            return Some(Instant::ORIGIN);
        }
        self.trim.or_timer(&self.manager)
    }

    pub(crate) fn system_deadline(&self) -> Option<time::Instant> {
        self.clock.to_system(self.deadline()?)
    }

    /// Prepares to end everything within `limit`. Called again, it starts over with the new limit.
    pub(crate) fn begin_shutdown(&mut self, limit: Duration) {
        self.shutdown = Some(Shutdown::begin(&mut self.manager, self.clock.now(), limit));
    }

    /// Ends a bounded number of connections and look-ups, and says whether any are left.
    pub(crate) fn continue_shutdown(&mut self) -> bool {
        let Some(shutdown) = &mut self.shutdown else { return false };
        shutdown.step(&mut self.manager, self.clock.now())
    }

    pub(crate) fn is_shut_down(&self) -> bool {
        let has_visited_all = |shutdown: &Shutdown| !shutdown.has_more(&self.manager);
        self.shutdown.as_ref().is_some_and(has_visited_all) && self.manager.unanswered_dreqs() == 0
    }
}
