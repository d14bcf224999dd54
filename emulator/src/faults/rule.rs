//! The words of a fault: `ACTION:WHAT[@WHEN][/WHERE]`.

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
    /// The port goes down, for this long or until the rule is cleared.
    PortDown(Option<Duration>),
}

/// The calls that an adapter can refuse, each by what follows `ibv_` in its name.
const CALLS: [&str; 14] = [
    "open_device",
    "alloc_pd",
    "reg_mr",
    "alloc_mw",
    "create_ah",
    "create_comp_channel",
    "create_cq",
    "resize_cq",
    "create_srq",
    "modify_srq",
    "create_qp",
    "modify_qp",
    "attach_mcast",
    "query_port",
];

/// A call that an adapter can refuse.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call(usize);

impl Call {
    /// The call that libibverbs knows as `function`.
    pub fn of(function: &str) -> Option<Self> {
        CALLS.iter().position(|name| function.strip_prefix("ibv_") == Some(name)).map(Self)
    }
}

/// One device of one host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Site {
    /// The host, counted from 1.
    pub host: u8,
    /// The device, counted from 0.
    pub device: u8,
}

/// Where a fault acts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Place {
    /// Wherever its subject comes up.
    #[default]
    Anywhere,
    /// On any device of this host.
    Host(u8),
    /// On this device.
    Device(Site),
    /// On the way between these two hosts, in either direction.
    Between(u8, u8),
}

impl Place {
    /// Whether this place has what happens between `sites`.
    pub fn has(self, sites: [Option<Site>; 2]) -> bool {
        let hosts = sites.map(|site| site.map(|site| site.host));
        match self {
            Self::Anywhere => true,
            Self::Host(host) => hosts.contains(&Some(host)),
            Self::Device(site) => sites.contains(&Some(site)),
            Self::Between(one, other) => {
                hosts == [Some(one), Some(other)] || hosts == [Some(other), Some(one)]
            }
        }
    }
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
    /// A program makes this call.
    Call(Call),
    /// The rule is put in force.
    Now,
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
    /// Where.
    pub place: Place,
}

const SUBJECTS: [(&str, Subject); 19] = {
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
        ("now", Now),
    ]
};

fn subjects() -> impl Iterator<Item = (&'static str, Subject)> + Clone {
    let calls =
        CALLS.into_iter().enumerate().map(|(index, name)| (name, Subject::Call(Call(index))));
    SUBJECTS.into_iter().chain(calls)
}

impl Action {
    /// Whether the pair means anything.
    pub(crate) fn suits(self, subject: Subject) -> bool {
        use Subject::*;
        match self {
            Self::Drop | Self::Duplicate | Self::Delay(_) => {
                matches!(subject, Message(_) | AnyMessage | Data)
            }
            Self::Reject(_) => matches!(subject, Message(Kind::Req | Kind::Rep)),
            Self::Fail => matches!(subject, Address | Route | Rnr | Access | Call(_)),
            Self::Disconnect => matches!(subject, Requested | Established | Data | Now),
            Self::RemoveDevice | Self::ChangeAddress | Self::PortDown(_) => {
                matches!(subject, Listening | Requested | Established | Data | Now)
            }
        }
    }
}

impl Rule {
    /// A rule that acts wherever its subject comes up.
    pub fn anywhere(action: Action, subject: Subject, when: When) -> Self {
        Self { action, subject, when, place: Place::Anywhere }
    }

    /// Whether it acts on QPs or on their device, which are ours only on the software device.
    pub fn needs_soft_device(&self) -> bool {
        matches!(self.subject, Subject::Data | Subject::Rnr | Subject::Access | Subject::Call(_))
            || matches!(self.action, Action::PortDown(_))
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
            ("port-down", "") => Self::PortDown(None),
            ("port-down", time) => {
                let time = humantime::parse_duration(time).ok().filter(|time| *time <= MAX_DELAY);
                Self::PortDown(Some(time.ok_or("a port stays down for up to an hour, as in port-down=300ms, or with no time for good")?))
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
                    "{text:?} is no action: use drop, duplicate, delay=TIME, reject=REASON, fail, disconnect, remove-device, change-address or port-down[=TIME]"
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

impl FromStr for Place {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let host = |text: &str| text.parse().ok().filter(|host| *host > 0);
        let place = || match (text.split_once('-'), text.split_once(".rxe")) {
            (Some((one, other)), _) => Some(Self::Between(host(one)?, host(other)?)),
            (_, Some((own, device))) => {
                Some(Self::Device(Site { host: host(own)?, device: device.parse().ok()? }))
            }
            _ => host(text).map(Self::Host),
        };
        place().ok_or(format!("{text:?} is no place: write /2 for a host, /2.rxe1 for a device, or /1-2 for the way between two hosts"))
    }
}

fn split(text: &str, mark: char) -> (&str, Option<&str>) {
    text.split_once(mark).map_or((text, None), |(before, after)| (before, Some(after)))
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_lowercase();
        let (name, rest) = text
            .split_once(':')
            .ok_or("write ACTION:WHAT[@WHEN][/WHERE], as in drop:rtu or reject=28:req@3")?;
        let (rest, place) = split(rest, '/');
        let (what, when) = split(rest, '@');
        let (action, wanted): (Action, _) = (name.parse()?, what.replace('-', "_"));
        let suitable = subjects().filter(|(_, subject)| action.suits(*subject));
        let (_, subject) = suitable
            .clone()
            .find(|(name, _)| *name == wanted.trim_start_matches("ibv_"))
            .ok_or_else(|| {
                let names: Vec<_> = suitable.map(|(name, _)| name).collect();
                format!("{name} does not act on {what:?}: use one of {}", names.join(", "))
            })?;
        let (when, place) = (
            when.map_or(Ok(When::Always), str::parse)?,
            place.map_or(Ok(Place::Anywhere), str::parse)?,
        );
        let is_of_two = matches!(
            action,
            Action::Drop
                | Action::Duplicate
                | Action::Delay(_)
                | Action::Reject(_)
                | Action::Disconnect
        );
        if subject == Subject::Now && when != When::Always {
            return Err("`now` comes only once: leave out the part after @".into());
        } else if matches!(place, Place::Between(..)) && !is_of_two {
            return Err(format!(
                "{name} acts in one place: name a host, as in /2, or a device, as in /2.rxe1"
            ));
        }
        Ok(Self { action, subject, when, place })
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = |time: &Duration| humantime::format_duration(*time).to_string().replace(' ', "");
        f.write_str(match self {
            Self::Delay(time) => return write!(f, "delay={}", word(time)),
            Self::PortDown(Some(time)) => return write!(f, "port-down={}", word(time)),
            Self::Reject(reason) => return write!(f, "reject={}", reason.get()),
            Self::Drop => "drop",
            Self::Duplicate => "duplicate",
            Self::Fail => "fail",
            Self::Disconnect => "disconnect",
            Self::RemoveDevice => "remove-device",
            Self::ChangeAddress => "change-address",
            Self::PortDown(None) => "port-down",
        })
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(subjects().find(|(_, subject)| subject == self).map_or("cm", |(name, _)| name))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.action, self.subject)?;
        match self.when {
            When::Always => {}
            When::Nth(nth) => write!(f, "@{nth}")?,
            When::Percent(percent) => write!(f, "@{percent}%")?,
        }
        match self.place {
            Place::Anywhere => Ok(()),
            Place::Host(host) => write!(f, "/{host}"),
            Place::Device(Site { host, device }) => write!(f, "/{host}.rxe{device}"),
            Place::Between(one, other) => write!(f, "/{one}-{other}"),
        }
    }
}
