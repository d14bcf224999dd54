//! Holding timers back until what arrived before them has been read.

use crate::Instant;

/// A flood never lets the queue run dry, so this many packets count as all that it held. That is
/// several times what a socket's buffer takes by default, and a few hundredths of a second's work.
const MAX_BACKLOG: usize = 1 << 16;

/// The time up to which input has been read, which is as far as timers may run.
///
/// After a stall, such as SIGSTOP or a slow tap, many timers are overdue while their answers sit in
/// the receive queue.
#[derive(Debug, Default)]
pub(crate) struct CatchUp {
    read_until: Instant,
    /// When the queue was first found not to be empty, and how many packets it has given since.
    backlog: Option<(Instant, usize)>,
}

impl CatchUp {
    /// A read that began at `began` took `packets`. With none, it found the queue empty.
    pub(crate) fn note_read(&mut self, began: Instant, packets: usize) {
        let (since, earlier) = self.backlog.take().unwrap_or((began, 0));
        if packets == 0 {
            self.read_until = began;
        } else if earlier + packets >= MAX_BACKLOG {
            self.read_until = since;
        } else {
            self.backlog = Some((since, earlier + packets));
        }
    }

    pub(crate) fn read_until(&self) -> Instant {
        self.read_until
    }
}

#[cfg(test)]
mod tests {
    use core::time::Duration;

    use super::*;

    #[test]
    fn a_flood_holds_timers_back_for_a_bounded_number_of_packets() {
        let (mut catch_up, at) = (CatchUp::default(), |s| Instant::ORIGIN + Duration::from_secs(s));
        let reads =
            [(1, 0), (2, 1), (3, MAX_BACKLOG - 2), (4, 1), (5, 9), (6, MAX_BACKLOG), (7, 0)];
        let read_until = reads.map(|(began, packets)| {
            catch_up.note_read(at(began), packets);
            catch_up.read_until()
        });
        assert_eq!(read_until, [1, 1, 1, 2, 2, 5, 7].map(at));
    }
}
