//! Testing another CM, in either role, against Linux's behaviour.
//!
//! A [`Check`] does no I/O and reads no clock, so it runs as well on simulated time. Each case is an
//! `async fn`, only so that it reads as a conversation: the check itself polls it.
//!
//! | File | Job |
//! |---|---|
//! | `settings`, `case`, `verdict` | What a check takes and gives |
//! | `cases`, `client_cases` | The cases for a listener, and for a client |
//! | `probe`, `attempt` | The steps that cases are made of |
//! | `mailbox` | What passes between a waiting case and the check's owner |

mod attempt;
mod case;
mod cases;
mod client_cases;
mod mailbox;
mod probe;
mod settings;
mod verdict;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rdma_cep::mad::linux::{self, Arrival, Objection};
use rdma_cep::mad::roce::Packet;
use rdma_cep::mad::{IpCmHeader, Kind, MAD_LEN, Route, TooLong};

pub use self::attempt::random_qpn;
pub use self::case::Case;
use self::case::Task;
use self::mailbox::Mailbox;
pub use self::mailbox::Transmit;
use self::probe::Probe;
pub use self::settings::{Settings, SettingsError};
pub use self::verdict::{Failure, Verdict};

/// The cases for a listener or for a client, in the order in which they run.
pub fn cases(of_client: bool) -> &'static [Case] {
    if of_client { client_cases::CASES } else { cases::CASES }
}

/// A run of cases. Times are given as the time since any fixed moment.
///
/// While there is a [`next_case`](Self::next_case), reset the design if you can, and
/// [`begin`](Self::begin) it. Then carry packets both ways, and serve the
/// [`deadline`](Self::deadline), for as long as there is one.
pub struct Check {
    mailbox: Rc<RefCell<Mailbox>>,
    upcoming: VecDeque<&'static Case>,
    /// The running case has it meanwhile.
    probe: Option<Probe>,
    running: Option<(&'static Case, Task<'static, (Probe, Verdict)>)>,
    verdicts: VecDeque<(&'static Case, Verdict)>,
}

impl Check {
    /// Why the cases after a failed handshake are skipped.
    pub const NO_HANDSHAKE: &str = "it needs a handshake";
    /// Why the cases after the design's death are skipped.
    pub const DESIGN_DIED: &str = "the design has stopped answering";

    /// It sends nothing yet.
    pub fn new(settings: Settings) -> Result<Self, SettingsError> {
        let (all, wanted) = (cases(settings.route.is_none()), &settings.cases);
        if let Some(name) = wanted.iter().find(|name| all.iter().all(|case| case.name != *name)) {
            let names: Vec<_> = all.iter().map(|case| case.name).collect();
            return Err(SettingsError::UnknownCase(name.clone(), names.join(", ")));
        }
        if !(1e-9..=1e6).contains(&settings.time_scale) {
            return Err(SettingsError::TimeScale);
        }
        let (kind, header) =
            settings.route.map_or((Kind::Rep, 0), |_| (Kind::Req, IpCmHeader::LEN));
        TooLong::check_pdata(kind, &settings.pdata, kind.pdata_len() - header)?;
        let is_wanted =
            |case: &&Case| wanted.is_empty() || wanted.iter().any(|name| name == case.name);
        let (upcoming, mailbox) = (all.iter().filter(is_wanted).collect(), Rc::default());
        let probe = Some(Probe::new(settings, Rc::clone(&mailbox)));
        Ok(Self { mailbox, upcoming, probe, running: None, verdicts: VecDeque::new() })
    }

    /// The case that would begin now. It is `None` while one runs, and once all have.
    pub fn next_case(&self) -> Option<&'static Case> {
        self.probe.as_ref().and(self.upcoming.front().copied())
    }

    /// Begins the next case. If the design `was_reset`, what it sent before is forgotten.
    pub fn begin(&mut self, now: Duration, was_reset: bool) {
        let Some((case, mut probe)) =
            self.next_case().and_then(|it| Some((it, self.probe.take()?)))
        else {
            return;
        };
        self.upcoming.pop_front();
        let task = async move {
            probe.begin_case(was_reset);
            let result = (case.run)(&mut probe).await;
            let verdict = probe.end_case(result).await;
            (probe, verdict)
        };
        self.running = Some((case, Box::pin(task)));
        self.handle_timeout(now);
    }

    /// Takes a MAD whose packet has been checked.
    pub fn handle_mad(&mut self, now: Duration, route: &Route, mad: &[u8; MAD_LEN]) {
        self.mailbox.borrow_mut().deliver(route, mad);
        self.handle_timeout(now);
    }

    /// Takes an IP packet, if Linux would.
    pub fn handle_packet(&mut self, now: Duration, packet: &[u8]) {
        match linux::receive(packet) {
            Ok((route, Arrival::Message(mad))) => self.handle_mad(now, &route, mad.as_bytes()),
            Ok((_, Arrival::Data(data))) => {
                self.note_dropped(format_args!("it is for QP {}, not QP 1", data.bth().dest_qpn()))
            }
            Err(objection) => {
                self.note_dropped(objection);
                // A case can still tell whom a MAD with a wrong header answers.
                if let (Objection::Mad(_), Ok(packet)) = (objection, Packet::receive(packet)) {
                    self.handle_mad(now, &packet.route(), packet.frame().mad());
                }
            }
        }
    }

    /// Notes why a packet or a frame was dropped on its way here, which may explain a missing answer.
    pub fn note_dropped(&mut self, why: impl fmt::Display) {
        self.mailbox.borrow_mut().dropped = Some(why.to_string());
    }

    /// Lets the running case go on.
    pub fn handle_timeout(&mut self, now: Duration) {
        self.mailbox.borrow_mut().now = now;
        let Some((case, task)) = &mut self.running else { return };
        let Poll::Ready((probe, verdict)) =
            task.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        else {
            return;
        };
        // Every other case begins with a handshake, and would only fail in the same way.
        let hopeless = match verdict {
            Verdict::Fail(_) if case.name.ends_with("handshake") => Some(Self::NO_HANDSHAKE),
            _ => probe.is_design_dead().then_some(Self::DESIGN_DIED),
        };
        self.verdicts.push_back((case, verdict));
        if let Some(why) = hopeless {
            self.verdicts.extend(self.upcoming.drain(..).map(|case| (case, Verdict::Skip(why))));
        }
        (self.probe, self.running) = (Some(probe), None);
    }

    /// When to call [`handle_timeout`](Self::handle_timeout). There is one exactly while a case runs.
    pub fn deadline(&self) -> Option<Duration> {
        self.running.as_ref().map(|_| self.mailbox.borrow().deadline)
    }

    /// The next MAD to send.
    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.mailbox.borrow_mut().outgoing.pop_front()
    }

    /// The next case that has ended.
    pub fn poll_verdict(&mut self) -> Option<(&'static Case, Verdict)> {
        self.verdicts.pop_front()
    }
}

impl fmt::Debug for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Check").field("upcoming", &self.upcoming).finish_non_exhaustive()
    }
}
