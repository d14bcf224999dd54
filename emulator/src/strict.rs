//! `--strict`: watching what happens in the devices, and naming the programs' mistakes. It changes nothing.
//!
//! | File | Job |
//! |---|---|
//! | `finding` | The kinds of mistake |
//! | `callers`, `report` | Where in a program a call was made, and giving each finding once |
//! | `buffers`, `sends` | Buffers in use, fences, full send queues, and peers that have no receive |
//! | `leaks` | Objects that pile up |

mod buffers;
mod callers;
mod finding;
mod leaks;
mod report;
mod sends;

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use rdma_cep::Qpn;

use self::callers::{Caller, Sleep};
pub use self::finding::{Finding, Kind};
use self::leaks::{Leaks, Object};
use self::report::Report;
use self::sends::Sends;
use crate::abi::protocol::{Origin, Queue};
use crate::ucma::Life;
use crate::verbs::{CqKey, Happening, Verbs};

/// A thread that has slept this long, where it should have gone on, waits for what will not come.
const LONG_SLEEP: Duration = Duration::from_secs(1);
/// While anything is suspect, it is looked at this often.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// An object of libibverbs or librdmacm has its condition variable within this many bytes.
const OBJECT_LEN: u64 = 1024;
/// This many of the latest deregistrations are remembered, for the receives that may still name them.
const DEREGISTRATIONS_KEPT: usize = 1024;

/// A destroy that waits until its object's events are acknowledged.
struct Destroy {
    since: Duration,
    caller: Caller,
    object: &'static str,
    name: u64,
    events: u32,
}

/// What is known of the programs.
#[derive(Default)]
pub struct Strict {
    report: Report,
    /// The maker of the call that is being carried out.
    caller: Caller,
    sends: Sends,
    leaks: Leaks,
    /// Who has made each CQ.
    cqs: HashMap<CqKey, Caller>,
    /// The CQs that held a completion when they were armed: when, after which poll, and by whom.
    armed_late: HashMap<CqKey, (Duration, u64, Caller)>,
    /// Each thread's last call, if that was a destroy that may wait.
    destroys: HashMap<u32, Destroy>,
    deregistered: VecDeque<(u32, Caller)>,
    next_check: Option<Duration>,
}

impl Strict {
    /// What happens next is the work of this call, on a channel that the process `opener` has opened.
    pub fn begin_call(&mut self, opener: i32, origin: &Origin) {
        self.caller = self.report.callers.find(opener, origin);
        self.destroys.remove(&self.caller.thread);
    }

    fn suspect(&mut self, now: Duration) {
        self.next_check.get_or_insert(now + CHECK_INTERVAL);
    }

    /// The caller that a QP's trouble is blamed on, if it is of the process `pid`.
    fn blame(&mut self, qpn: Qpn, pid: i32) -> (&'static str, Caller) {
        let poster = self.sends.poster(qpn).map(|it| ("The request was posted", it));
        let maker = self.leaks.maker(Object::Qp(qpn.get())).map(|it| ("The QP was made", it));
        match poster.into_iter().chain(maker).find(|(_, caller)| caller.pid == pid) {
            Some((deed, caller)) => (deed, caller.clone()),
            None => ("", self.report.callers.find(pid, &Origin::default())),
        }
    }

    /// Takes something that has happened in the verbs devices.
    pub fn watch(&mut self, now: Duration, happening: Happening) {
        let (caller, report) = (&self.caller, &mut self.report);
        match happening {
            Happening::Posted(qpn, posted) => self.sends.post(qpn, posted, caller, report),
            Happening::Completed(qpn, status) => self.sends.complete(qpn, status, report),
            Happening::Reaped { qpn, count } => self.sends.reap(qpn, count, report),
            Happening::Wrote(bytes) => self.sends.note_write(&bytes),
            Happening::Freed(bytes) => self.sends.note_free(&bytes, caller, report),
            Happening::Deregistered(key) => {
                self.sends.note_deregistration(key, caller, report);
                self.deregistered.truncate(DEREGISTRATIONS_KEPT - 1);
                self.deregistered.push_front((key, caller.clone()));
            }
            Happening::ReceiveLacksRegion { qpn, key } => {
                if let Some((_, caller)) = self.deregistered.iter().find(|(own, _)| *own == key) {
                    let what = format!(
                        "The region with the key {key:#x} was deregistered while a receive of QP {qpn} named it, and a message has come for that."
                    );
                    report.add(Kind::BufferInUse, &what, "That was done", caller);
                }
            }
            Happening::QueueFull { queue: Queue::Send, qpn: Some(qpn), capacity } => {
                self.sends.refuse(qpn, capacity, caller, report)
            }
            Happening::PeerNotReady { qpn, peer } => {
                self.sends.note_stall(now, qpn, peer);
                self.suspect(now);
            }
            Happening::RegionGone { qpn, pid, key, start, len } => {
                let what = format!(
                    "Work on QP {qpn} uses the key {key:#x}, whose {len} bytes at {start:#x} have been unmapped since they were registered."
                );
                let (deed, caller) = self.blame(qpn, pid);
                self.report.add(Kind::RegionGone, &what, deed, &caller);
            }
            Happening::CqOverrun { qpn, cq, capacity, .. } => {
                let what = format!(
                    "A completion of QP {qpn} is lost, since its CQ holds all of the {capacity} entries that were asked for."
                );
                report.add(
                    Kind::CqOverrun,
                    &what,
                    "The CQ was made",
                    self.cqs.get(&cq).unwrap_or(caller),
                );
            }
            Happening::CqCreated(cq) => _ = self.cqs.insert(cq, caller.clone()),
            Happening::CqDestroyed(cq) => {
                self.cqs.remove(&cq);
                self.armed_late.remove(&cq);
            }
            Happening::ArmedLate { cq, polls } => {
                self.armed_late.insert(cq, (now, polls, caller.clone()));
                self.suspect(now);
            }
            Happening::AwaitsEvents { object, name, count } => {
                self.await_events(now, object, name, count)
            }
            Happening::QpCreated(qpn) => self.leaks.begin(Object::Qp(qpn.get()), caller.clone()),
            Happening::QpFailed(qpn) => {
                self.leaks.end(now, Object::Qp(qpn.get()));
                self.suspect(now);
            }
            Happening::QpCleared { qpn, is_destroyed } => {
                self.sends.clear(qpn, report);
                self.leaks.clear(Object::Qp(qpn.get()), !is_destroyed);
            }
            Happening::Failed { .. }
            | Happening::QueueFull { .. }
            | Happening::DirectPathForbidden { .. } => {}
        }
    }

    /// Takes a step in the life of an ID of the host `host`.
    pub fn watch_id(&mut self, now: Duration, host: u8, life: Life) {
        match life {
            Life::Begun(key, None) => self.leaks.begin(Object::Id(host, key), self.caller.clone()),
            Life::Begun(key, Some(listener)) => {
                if let Some(maker) = self.leaks.maker(Object::Id(host, listener)) {
                    self.leaks.begin(Object::Id(host, key), maker.clone());
                }
            }
            Life::Ended(key) => {
                self.leaks.end(now, Object::Id(host, key));
                self.suspect(now);
            }
            Life::Destroyed(key) => self.leaks.clear(Object::Id(host, key), false),
            Life::AwaitsEvents { uid, count } => self.await_events(now, "ID", uid, count),
        }
    }

    fn await_events(&mut self, now: Duration, object: &'static str, name: u64, events: u32) {
        let destroy = Destroy { since: now, caller: self.caller.clone(), object, name, events };
        self.destroys.insert(self.caller.thread, destroy);
        self.suspect(now);
    }

    /// A channel of the process `pid` is about to close, which destroys all that it has.
    pub fn note_leaving(&mut self, now: Duration, pid: i32) {
        self.leaks.check(now, Some(pid), &mut self.report);
    }

    /// When [`check`](Self::check) is due.
    pub fn deadline(&self) -> Option<Duration> {
        self.next_check
    }

    /// Names the mistakes that show only in that nothing happens.
    pub fn check(&mut self, now: Duration, verbs: &Verbs) {
        if self.next_check.take_if(|due| *due <= now).is_none() {
            return;
        }
        let report = &mut self.report;
        self.sends.check_stalls(now, report);
        self.leaks.check(now, None, report);
        for (cq, (_, polls, caller)) in
            self.armed_late.extract_if(|_, (since, ..)| *since + LONG_SLEEP <= now)
        {
            let is_unpolled = verbs
                .polls_of(cq)
                .is_some_and(|(polls_now, count)| polls_now == polls && count > 0);
            if is_unpolled && caller.sleep() == Some(Sleep::Descriptor) {
                let what = "A CQ held a completion when it was armed, and that raises no event. The program has slept since, and has not polled.";
                report.add(Kind::MissedCompletion, what, "The CQ was armed", &caller);
            }
        }
        for (_, Destroy { caller, object, name, events, .. }) in
            self.destroys.extract_if(|_, it| it.since + LONG_SLEEP <= now)
        {
            if matches!(caller.sleep(), Some(Sleep::Futex(address)) if address.wrapping_sub(name) < OBJECT_LEN)
            {
                let what = format!(
                    "The destroy of the {object} at {name:#x} waits, since not all of its {events} events are acknowledged."
                );
                report.add(Kind::UnacknowledgedEvent, &what, "It was called", &caller);
            }
        }
        if self.sends.has_stalls()
            || self.leaks.has_piles()
            || !self.armed_late.is_empty()
            || !self.destroys.is_empty()
        {
            self.suspect(now);
        }
    }

    /// The findings since the last call.
    pub fn take_findings(&mut self) -> Vec<Finding> {
        std::mem::take(&mut self.report.findings)
    }
}
