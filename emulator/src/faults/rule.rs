//! `ACTION:WHAT[@WHEN]`.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use rdma_cep::mad::{Kind, RejectReason};

const MAX_DELAY: Duration = Duration::from_secs(3600);

/// What a fault does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    /// The packet is lost.
    Drop,
    /// The packet arrives twice.
    Duplicate,
    /// The packet arrives this much later.
    Delay(Duration),
    /// The message is answered with a REJ, and never reaches its recipient.
    Reject(RejectReason),
    /// The step fails.
    Fail,
    /// Each end is told that the other has ended the connection.
    Disconnect,
    /// The adapter is unplugged.
    RemoveDevice,
    /// The adapter's bond fails over.
    ChangeAddress,
}

/// What a fault acts on, or the moment at which it does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    /// An ID begins to listen.
    Listening,
    /// An address is resolved.
    Address,
    /// A route is resolved.
    Route,
    /// A CM message of this kind.
    Message(Kind),
    /// Any CM message.
    AnyMessage,
    /// A program takes a request.
    Requested,
    /// One end of a connection is established.
    Established,
    /// A packet of a QP.
    Data,
    /// A message needs a receive.
    Rnr,
    /// A peer asks for memory.
    Access,
}

/// Which of its subject's occurrences a fault strikes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum When {
    /// Each.
    Always,
    /// This one, counting from 1.
    Nth(u64),
    /// Each, with this chance.
    Percent(f64),
}

/// One `--fault`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rule {
    /// What it does.
    pub action: Action,
    /// To what.
    pub subject: Subject,
    /// When.
    pub when: When,
}

const SUBJECTS: [(&str, Subject); 18] = {
    use Subject::*;
    [
        ("req", Message(Kind::Req)),
        ("rep", Message(Kind::Rep)),
        ("rtu", Message(Kind::Rtu)),
        ("rej", Message(Kind::Rej)),
        ("mra", Message(Kind::Mra)),
        ("dreq", Message(Kind::Dreq)),
        ("drep", Message(Kind::Drep)),
        ("sidr_req", Message(Kind::SidrReq)),
        ("sidr_rep", Message(Kind::SidrRep)),
        ("cm", AnyMessage),
        ("addr", Address),
        ("route", Route),
        ("rnr", Rnr),
        ("access", Access),
        ("listening", Listening),
        ("requested", Requested),
        ("established", Established),
        ("data", Data),
    ]
};

impl Action {
    /// Whether the pair means anything.
    pub(super) fn suits(self, subject: Subject) -> bool {
        use Subject::*;
        match self {
            Self::Drop | Self::Duplicate | Self::Delay(_) => {
                matches!(subject, Message(_) | AnyMessage | Data)
            }
            Self::Reject(_) => matches!(subject, Message(Kind::Req | Kind::Rep)),
            Self::Fail => matches!(subject, Address | Route | Rnr | Access),
            Self::Disconnect => matches!(subject, Requested | Established | Data),
            Self::RemoveDevice | Self::ChangeAddress => {
                matches!(subject, Listening | Requested | Established | Data)
            }
        }
    }
}

impl Rule {
    /// Whether it acts on QPs, which are ours only on the software device.
    pub fn needs_soft_device(&self) -> bool {
        matches!(self.subject, Subject::Data | Subject::Rnr | Subject::Access)
    }
}

impl FromStr for Action {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match text.split_once('=').unwrap_or((text, "")) {
            ("delay", time) => {
                let time = humantime::parse_duration(time).ok().filter(|time| *time <= MAX_DELAY);
                Self::Delay(time.ok_or("a delay takes a time of up to an hour, as in delay=50ms")?)
            }
            ("reject", reason) => {
                let words = reason.replace(['-', '_'], " ");
                let named = (1..100).find(|&number| RejectReason::masked(number).name().is_some_and(|it| it.eq_ignore_ascii_case(&words)));
                let number = named.or(reason.parse().ok()).filter(|number| *number > 0);
                Self::Reject(RejectReason::masked(number.ok_or("a reject takes its reason, from 1 to 65535, as in reject=28 for the consumer's, or reject=8 for no listener")?))
            }
            _ => [Self::Drop, Self::Duplicate, Self::Fail, Self::Disconnect, Self::RemoveDevice, Self::ChangeAddress]
                .into_iter()
                .find(|action| action.to_string() == text)
                .ok_or(format!(
                    "{text:?} is no action: use drop, duplicate, delay=TIME, reject=REASON, fail, disconnect, remove-device or change-address"
                ))?,
        })
    }
}

impl FromStr for When {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let when = match text.strip_suffix('%') {
            Some(percent) => {
                percent.parse().ok().filter(|it| *it > 0.0 && *it <= 100.0).map(Self::Percent)
            }
            None => text.parse().ok().filter(|nth| *nth > 0).map(Self::Nth),
        };
        when.ok_or(format!("{text:?} is no time to strike: write @3 for the third time, @5% for a chance, or nothing for every time"))
    }
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_lowercase();
        let (name, rest) = text
            .split_once(':')
            .ok_or("write ACTION:WHAT[@WHEN], as in drop:rtu or reject=28:req@3")?;
        let (what, when) =
            rest.split_once('@').map_or((rest, None), |(what, when)| (what, Some(when)));
        let action: Action = name.parse()?;
        let suitable = SUBJECTS.iter().filter(|(_, subject)| action.suits(*subject));
        let &(_, subject) = suitable
            .clone()
            .find(|(name, _)| *name == what.replace('-', "_"))
            .ok_or_else(|| {
                let names: Vec<_> = suitable.map(|(name, _)| *name).collect();
                format!("{name} does not act on {what:?}: use one of {}", names.join(", "))
            })?;
        Ok(Self { action, subject, when: when.map_or(Ok(When::Always), str::parse)? })
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Delay(time) => {
                return write!(
                    f,
                    "delay={}",
                    humantime::format_duration(*time).to_string().replace(' ', "")
                );
            }
            Self::Reject(reason) => return write!(f, "reject={}", reason.get()),
            Self::Drop => "drop",
            Self::Duplicate => "duplicate",
            Self::Fail => "fail",
            Self::Disconnect => "disconnect",
            Self::RemoveDevice => "remove-device",
            Self::ChangeAddress => "change-address",
        })
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            SUBJECTS.iter().find(|(_, subject)| subject == self).map_or("cm", |(name, _)| name),
        )
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.action, self.subject)?;
        match self.when {
            When::Always => Ok(()),
            When::Nth(nth) => write!(f, "@{nth}"),
            When::Percent(percent) => write!(f, "@{percent}%"),
        }
    }
}
