//! Holding timers back until what arrived before them has been read.

use core::time::Duration;

use crate::Instant;

/// A flood never lets the queue run dry, so this many packets count as all that it held. That is
/// several times what a socket's buffer takes by default, and a few hundredths of a second's work.
const MAX_BACKLOG: usize = 1 << 16;
/// A data path's handler can make each packet slow, so this much reading counts as all of it too.
const MAX_READING: Duration = Duration::from_secs(5);
/// The most of that which one read uses up. What takes longer is a stall.
const MAX_FOR_ONE_READ: Duration = Duration::from_millis(50);

/// The reads since the queue was last found empty.
#[derive(Debug)]
struct Backlog {
    first_read: Instant,
    last_read: Instant,
    packets: usize,
    reading: Duration,
}

/// The time up to which input has been read, which is as far as timers may run.
///
/// After a stall, such as SIGSTOP or a slow tap, many timers are overdue while their answers sit in
/// the receive queue.
#[derive(Debug, Default)]
pub(crate) struct CatchUp {
    read_until: Instant,
    backlog: Option<Backlog>,
}

impl CatchUp {
    /// A read that began at `began` took `packets`. With none, it found the queue empty.
    pub(crate) fn note_read(&mut self, began: Instant, packets: usize) {
        if packets == 0 {
            (self.read_until, self.backlog) = (began, None);
            return;
        }
        let new =
            Backlog { first_read: began, last_read: began, packets: 0, reading: Duration::ZERO };
        let backlog = self.backlog.get_or_insert(new);
        backlog.packets += packets;
        backlog.reading += began.duration_since(backlog.last_read).min(MAX_FOR_ONE_READ);
        backlog.last_read = began;
        if backlog.packets >= MAX_BACKLOG || backlog.reading >= MAX_READING {
            (self.read_until, self.backlog) = (backlog.first_read, None);
        }
    }

    pub(crate) fn read_until(&self) -> Instant {
        self.read_until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_packets_hold_timers_back_for_a_bounded_time() {
        let (mut catch_up, at) =
            (CatchUp::default(), |read| Instant::ORIGIN + MAX_FOR_ONE_READ * read);
        (1..=100).for_each(|read| catch_up.note_read(at(read), 1));
        assert_eq!(catch_up.read_until(), Instant::ORIGIN);
        catch_up.note_read(at(101), 1);
        assert_eq!(catch_up.read_until(), at(1));
    }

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
