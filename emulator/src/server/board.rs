//! The server's half of a call: replies and rows in a program's shared area, and the signals that
//! keep a channel readable. It does no I/O.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rustix::io::Errno;

use crate::protocol::Request;
use crate::protocol::area::{Area, Response, Row};
use crate::ucma::Update;
use crate::ucma::abi::IdKey;

/// Keeps a channel readable exactly while events wait. Each signal has the next number.
#[derive(Debug, Default)]
pub(crate) struct Signal {
    last: u64,
    /// Whether the last signal stands for events that wait now.
    is_raised: bool,
}

impl Signal {
    /// Events wait. Gives the signal to send, unless one is there already.
    pub(crate) fn raise(&mut self) -> Option<u64> {
        (!std::mem::replace(&mut self.is_raised, true)).then(|| {
            self.last += 1;
            self.last
        })
    }

    /// What goes with the reply to `request`: a signal to send first, and the newest signal that the
    /// caller is to take off the channel, or 0.
    pub(crate) fn after_call<T>(
        &mut self,
        has_events: bool,
        request: Request<'_>,
        result: &Result<T, Errno>,
    ) -> (Option<u64>, u64) {
        // Such a caller has taken a signal that it should have left, or was woken by a stale one.
        let is_misled = request == Request::Resignal || matches!(result, Err(Errno::AGAIN));
        if has_events {
            self.is_raised &= request != Request::Resignal;
            return (self.raise(), 0);
        }
        (None, if std::mem::take(&mut self.is_raised) || is_misled { self.last } else { 0 })
    }
}

/// Which row of an area each ID has. The program can write to the area, so this is kept outside it.
#[derive(Debug, Default)]
pub(crate) struct Rows {
    of_id: HashMap<IdKey, usize>,
    free: Vec<usize>,
}

impl Rows {
    pub(crate) fn apply(&mut self, area: &Area, Update { channel, key, state, answers }: Update) {
        let answers: Vec<_> =
            answers.iter().map(|(question, bytes)| (*question, Response::new(bytes))).collect();
        area.set_answers(channel, key, &answers);
        let Some((uid, events_taken)) = state else {
            if let Some(index) = self.of_id.remove(&key) {
                area.rows[index].state.store(Row::FREE, Release);
                self.free.push(index);
            }
            return;
        };
        // An area is of one user, so it has a row for each ID.
        let unused = self.of_id.len();
        let row =
            &area.rows[*self.of_id.entry(key).or_insert_with(|| self.free.pop().unwrap_or(unused))];
        row.id.store(key, Relaxed);
        row.channel.set(channel);
        row.uid.set(uid);
        row.events_taken.store(events_taken, Relaxed);
        row.state.store(Row::LIVE, Release);
        area.rows_used.store((self.of_id.len() + self.free.len()) as u32, Release);
    }
}
