//! How long a CEP waits: for an answer, in timewait, and for the repeats of a peer that it refused.

use core::time::Duration;

use rdma_mad::TimeExponent;

use super::machine::Role;
use super::machine::calls::Expiry;
use super::record::Cep;
use crate::{Config, Counter, Counters, Instant};

/// The shortest wait that a peer can ask for, as in Linux. An exponent can name 4 µs.
const MIN_WAIT: Duration = Duration::from_millis(1);

/// How often a shutdown tries to tell each peer. At 10% loss, one in a hundred million stays untold.
pub(crate) const SHUTDOWN_TRIES: u8 = 8;

/// Bounds a time that a peer had a say in.
fn capped(time: Duration, config: &Config, counters: &mut Counters) -> Duration {
    if time > config.max_peer_timeout {
        counters.count(Counter::TimeoutCapped);
        return config.max_peer_timeout.max(MIN_WAIT);
    }
    time.max(MIN_WAIT)
}

impl Cep {
    /// Sets the limit of the wait for one answer: the caller's `timeout`, or `max_wait` if sooner.
    pub(crate) fn set_deadline(
        &mut self,
        now: Instant,
        timeout: Option<Duration>,
        config: &Config,
    ) {
        let timeout = timeout.filter(|&timeout| timeout <= config.max_wait);
        self.times.deadline = now + timeout.unwrap_or(config.max_wait);
        self.times.deadline_is_callers = timeout.is_some();
    }

    /// What a timer that fires at `now` means. It matters only while an answer is awaited.
    pub(crate) fn expiry(&self, now: Instant) -> Expiry {
        match (now >= self.times.deadline, self.times.deadline_is_callers) {
            (false, _) => Expiry::Interval,
            (true, true) => Expiry::Deadline,
            (true, false) => Expiry::MaxWait,
        }
    }

    /// When to repeat the message that is sent `now`. `random` is drawn only for a backoff.
    #[inline]
    pub(crate) fn repeat_at(
        &self,
        now: Instant,
        config: &Config,
        counters: &mut Counters,
        random: impl FnOnce() -> u8,
    ) -> Instant {
        let timeout = self.times.our_timeout.duration();
        let mut due = match self.machine.role() {
            Role::Passive => now + capped(timeout, config, counters),
            Role::Active => now + timeout + self.times.packet_life.doubled().duration(),
            Role::Resolver | Role::Answerer => now + timeout,
        };
        if let Some(ceiling) = config.backoff {
            let first = due.duration_since(now);
            let interval = (first * (1 << self.machine.retries())).min(ceiling).max(first);
            due = now + interval + interval / 1024 * random().into();
        }
        due.min(self.times.deadline)
    }

    /// When to repeat the message that is sent `now`, so that the rest of its [`SHUTDOWN_TRIES`] are
    /// evenly spread before `end`. It is `None` if no try or no time is left.
    pub(crate) fn repeat_before(&self, now: Instant, end: Instant) -> Option<Instant> {
        let repeats = self.machine.max_retries().min(SHUTDOWN_TRIES - 1);
        let left =
            repeats.checked_sub(self.machine.retries()).filter(|&left| left > 0 && now < end)?;
        Some(now + (end.duration_since(now) / (u32::from(left) + 1)).max(MIN_WAIT))
    }

    /// Until when to wait, given an MRA that asks for `service_timeout`.
    pub(crate) fn extended_until(
        &self,
        now: Instant,
        service_timeout: TimeExponent,
        config: &Config,
        counters: &mut Counters,
    ) -> Instant {
        let asked = service_timeout.duration() + self.times.ack_timeout.duration();
        (now + capped(asked, config, counters)).min(self.times.deadline)
    }

    pub(crate) fn timewait(&self, config: &Config, counters: &mut Counters) -> Duration {
        capped(self.times.ack_timeout.duration(), config, counters)
    }

    /// How long the peer may go on repeating a message whose answer it never gets.
    pub(crate) fn peers_retries(&self, config: &Config, counters: &mut Counters) -> Duration {
        // After an MRA, Linux repeats at the MRA's interval, which outlasts any sane `max_wait`.
        if self.machine.has_sent_mra() {
            return config.max_wait;
        }
        // The ACK timeout covers the two packet lives that Linux adds to each interval.
        let interval = self.times.peers_timeout.duration() + self.times.ack_timeout.duration();
        let transmissions = u32::from(self.machine.max_retries()) + 1;
        (capped(interval, config, counters) * transmissions).min(config.max_wait)
    }
}
