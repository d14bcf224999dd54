//! All that the server stands in for: the hosts, their devices, the network between them, the faults
//! and the clock. Each call leaves it settled, so that what a program does next meets the same state
//! every time.

mod calls;
mod failures;
mod telling;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufWriter};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rdma_cep::Counters;

pub(crate) use self::calls::Channel;
use self::telling::Told;
use crate::abi::protocol::ChannelKey;
use crate::faults::{Faults, Rule, Site};
use crate::log::LogEntry;
use crate::memory::system::Linux;
use crate::net::{Hop, Net, PortKey, Recording, Sending};
use crate::node::{Clock, Node, Notice, Opening, Ports, Shared};
use crate::strict::Strict;
use crate::ucma::Update;
use crate::ucma::host::AdapterKey;
use crate::verbs::{self, DeviceKey, Event, Likeness, Verbs};

/// The most packets that the software device has in flight on a real network.
const WINDOW: u64 = 256;
/// The most announcements of the kernel that one turn reads.
const NOTICES_AT_ONCE: usize = 64;
/// The most MADs that one call carries. Only rules that duplicate can make so many.
const MADS_AT_ONCE: usize = 1 << 14;

/// How a server is set up.
pub struct Settings {
    /// What it owns.
    pub ports: Ports,
    /// The type of service of a RoCE connection whose program sets none.
    pub default_tos: u8,
    /// As in `rdma_cep::Config`. A private device, faults and a time scale each turn it off.
    pub repeats_early: bool,
    /// Where packets are recorded.
    pub recording: Option<BufWriter<File>>,
    /// What is to go wrong.
    pub rules: Vec<Rule>,
    /// It decides the rules that have a chance, and the delays of `--strict`.
    pub seed: u64,
    /// Whether each step that a fault could act on is counted, as for a sweep.
    pub counts_steps: bool,
    /// How many seconds one second of the protocol's takes.
    pub time_scale: f64,
    /// Whether the software devices are as unforgiving as the rules allow, and name mistakes.
    pub is_strict: bool,
    /// Whether the log says why each call is refused, and why work fails.
    pub explains: bool,
    /// The adapter whose limits the software devices have.
    pub likeness: Likeness,
}

impl Settings {
    /// The defaults.
    pub fn of(ports: Ports) -> Self {
        Self {
            ports,
            default_tos: 0,
            repeats_early: true,
            recording: None,
            rules: Vec::new(),
            seed: 0,
            counts_steps: false,
            time_scale: 1.0,
            is_strict: false,
            explains: false,
            likeness: Likeness::default(),
        }
    }
}

/// What the server has yet to pass on to the programs.
#[derive(Default)]
pub(crate) struct News {
    pub(crate) updates: Vec<Update>,
    /// The channels that have gained an event. They may have lost it since.
    pub(crate) filled: Vec<ChannelKey>,
    /// The wires that have come, and are to be watched.
    pub(crate) wires: Vec<PortKey>,
    /// The devices that have changed, each with the events that say so once sysfs does.
    pub(crate) changes: Vec<(DeviceKey, Vec<Event>)>,
}

/// The hosts and all that is between them.
pub struct World {
    /// Host 1 is the first.
    pub(crate) nodes: Vec<Node>,
    pub(crate) verbs: Verbs,
    pub(crate) shared: Shared,
    pub(crate) news: News,
    strict: Option<Strict>,
    told: Told,
    /// Whether the devices belong to one command, and have no way to a network.
    pub(crate) is_private: bool,
    /// The hosts that have something to act on, each with its ports whose wires have just been read.
    busy: BTreeMap<u8, Vec<AdapterKey>>,
    /// Each host that has a timer, by when it is due, and the same by host.
    timers: BTreeSet<(Instant, u8)>,
    deadlines: Vec<Option<Instant>>,
    /// The ports that a fault holds down: by which rule, and until when.
    outages: Vec<(Site, Rule, Option<Duration>)>,
    /// Whether the first device's interface has its link.
    has_link: bool,
    /// The failure of a wire, which ends the server.
    failure: Option<io::Error>,
}

impl World {
    /// Claims the ports, and makes the hosts.
    pub fn open(settings: Settings) -> anyhow::Result<Self> {
        let Settings { ports, rules, seed, time_scale, is_strict, .. } = settings;
        let (is_private, explains) =
            (matches!(ports, Ports::Private(_)), settings.explains || is_strict);
        let options = verbs::Options {
            strict: is_strict.then_some(seed),
            explains,
            window: (!is_private).then_some(WINDOW),
            time_scale,
        };
        let (mut verbs, mut net, mut log) =
            (Verbs::new(options, Box::new(Linux)), Net::default(), Vec::new());
        let mut hosts = Opening {
            net: &mut net,
            verbs: &mut verbs,
            likeness: &settings.likeness,
            log: &mut log,
        }
        .open(ports)?;
        if let Some(file) = settings.recording {
            let is_infiniband =
                hosts.iter_mut().flat_map(|(_, ports)| ports).all(|port| port.is_on_infiniband());
            net.recording = Recording::start(file, is_infiniband)?;
        }
        let mut shared = Shared {
            net,
            faults: Faults::new(seed, settings.counts_steps),
            clock: Clock::start(time_scale),
            log,
            is_strict,
            default_tos: settings.default_tos,
            // A fault is to show what Linux would, and a step of a test must not come twice by chance.
            repeats_early: settings.repeats_early
                && !is_private
                && rules.is_empty()
                && time_scale == 1.0,
        };
        let (mut nodes, mut news) = (Vec::new(), News::default());
        for (machine, ports) in hosts {
            let mut node = Node::new(machine);
            for port in ports {
                news.wires
                    .extend(Some(node.add_port(port, &mut shared)?).filter(|key| key.is_wired));
            }
            nodes.push(node);
        }
        let mut world = Self {
            deadlines: vec![None; nodes.len()],
            nodes,
            verbs,
            shared,
            news,
            strict: is_strict.then(Strict::default),
            told: Told::new(explains),
            is_private,
            busy: BTreeMap::from([(1, Vec::new())]),
            timers: BTreeSet::new(),
            outages: Vec::new(),
            has_link: true,
            failure: None,
        };
        world.follow_machine();
        world.inject(&rules).map_err(anyhow::Error::msg)?;
        Ok(world)
    }

    pub(crate) fn node(&self, host: u8) -> Option<&Node> {
        self.nodes.get(usize::from(host).checked_sub(1)?)
    }

    /// The software device at `site`, unless it has been removed.
    pub(crate) fn device_at(&self, site: Site) -> Option<DeviceKey> {
        let key = self.node(site.host)?.machine.devices.get(usize::from(site.device))?.key;
        self.verbs.description(key).map(|_| key)
    }

    pub(crate) fn has_soft_devices(&self) -> bool {
        !self.shared.net.sites.is_empty()
    }

    /// The names of the ports.
    pub fn port_names(&self) -> Vec<&str> {
        self.nodes
            .iter()
            .flat_map(|node| node.machine.ports.values())
            .map(|port| &*port.name)
            .collect()
    }

    /// The umad devices of the ports.
    pub fn umad_nodes(&self) -> Vec<PathBuf> {
        self.nodes.iter().flat_map(Node::umad_nodes).collect()
    }

    /// The sum over all ports, past ones too.
    pub fn counters(&self) -> Counters {
        self.nodes.iter().fold(Counters::default(), |sum, node| sum + &node.counters())
    }

    /// The rules in force, and what has been counted.
    pub fn faults(&self) -> &Faults {
        &self.shared.faults
    }

    /// Whether any QP has moved a message.
    pub fn has_moved_data(&self) -> bool {
        self.verbs.has_moved_data()
    }

    /// Whether a fault has struck a packet of a QP that is not RC.
    pub(crate) fn has_struck_unreliable_packet(&self) -> bool {
        self.shared.net.has_struck_unreliable
    }

    /// Why the recording has ended early, if it has.
    pub fn recording_failure(&self) -> Option<&io::Error> {
        self.shared.net.recording.failure.as_ref()
    }

    /// What has happened since the last call.
    pub fn take_log(&mut self) -> Vec<LogEntry> {
        self.shared.log.extend(self.shared.faults.take_fired().into_iter().map(LogEntry::Fault));
        std::mem::take(&mut self.shared.log)
    }

    /// When [`turn`](Self::turn) has work, if nothing comes first.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        let net = &self.shared.net;
        // The QPs wait while a socket is full.
        let of_qps = self.verbs.deadline().filter(|_| net.full_sockets().next().is_none());
        let of_outages = self.outages.iter().filter_map(|(.., until)| *until).min();
        let of_busy = (!self.busy.is_empty()).then_some(Duration::ZERO);
        let times = [
            of_qps,
            net.deadline(),
            of_outages,
            of_busy,
            self.strict.as_ref().and_then(Strict::deadline),
        ];
        let of_hosts = self.timers.first().map(|(due, _)| *due);
        times.into_iter().flatten().map(|time| self.shared.clock.at(time)).chain(of_hosts).min()
    }

    /// Reads the wires of the first host that have input, and does all that is due. An error ends the server.
    pub(crate) fn turn(&mut self, has_input: &[AdapterKey], has_notices: bool) -> io::Result<()> {
        if has_notices {
            self.read_notices();
        }
        // A call leaves the world settled, so most turns find nothing to do here.
        if !has_input.is_empty() || self.deadline().is_some_and(|due| due <= Instant::now()) {
            self.catch_up(has_input)?;
        }
        self.shared.net.recording.flush();
        self.tell_of_recording();
        self.failure.take().map_or(Ok(()), Err)
    }

    fn catch_up(&mut self, has_input: &[AdapterKey]) -> io::Result<()> {
        let now = Instant::now();
        let due = self.timers.iter().take_while(|(due, _)| *due <= now).map(|(_, host)| *host);
        let hosts: BTreeSet<_> = due.chain(has_input.first().map(|_| 1)).collect();
        for host in hosts {
            let node = &mut self.nodes[usize::from(host) - 1];
            self.news.wires.extend(node.claim_new_ports(&mut self.shared)?);
            let read = node.read_wires(has_input, &mut self.shared)?;
            self.busy.entry(host).or_default().extend(read);
        }
        self.end_outages();
        self.settle();
        if let Some(strict) = &mut self.strict {
            strict.check(self.shared.clock.now(), &self.verbs);
        }
        self.take_happenings();
        Ok(())
    }

    /// Runs the QPs for a turn, and carries MADs until no host has anything to act on.
    fn settle(&mut self) {
        let Shared { net, faults, clock, .. } = &mut self.shared;
        Sending { net, faults }.turn(clock.now(), &mut self.verbs);
        self.carry_out_triggered();
        let mut carried = 0;
        while carried < MADS_AT_ONCE {
            while let Some((hop, datagram)) = self.shared.net.poll_mad() {
                let (Hop::In(key) | Hop::Out(key)) = hop;
                if let Some(port) =
                    self.nodes[usize::from(key.site.host) - 1].machine.ports.get_mut(&key.adapter)
                {
                    port.take(hop, datagram, self.shared.clock);
                    self.busy.entry(key.site.host).or_default();
                }
                carried += 1;
            }
            let Some((host, read)) = self.busy.pop_first() else { break };
            self.serve_host(host, &read);
        }
        if self.shared.net.is_quiet() {
            self.verbs.lend_idle_qps();
        }
        self.take_happenings();
    }

    fn serve_host(&mut self, host: u8, read: &[AdapterKey]) {
        let index = usize::from(host) - 1;
        let node = &mut self.nodes[index];
        if let Err(error) = node.serve(read, &mut self.shared) {
            self.failure = Some(error);
        }
        self.news.updates.extend(node.cm.take_updates());
        self.news.filled.extend(std::iter::from_fn(|| node.cm.poll_filled()));
        let due = node.deadline(self.shared.clock);
        let old = std::mem::replace(&mut self.deadlines[index], due);
        if old != due {
            if let Some(old) = old {
                self.timers.remove(&(old, host));
            }
            self.timers.extend(due.map(|due| (due, host)));
        }
        if let Some(strict) = &mut self.strict {
            for life in node.cm.take_lives() {
                strict.watch_id(self.shared.clock.now(), host, life);
            }
        }
        for (milestone, entry) in node.cm.take_milestones() {
            self.fire_at(host, milestone, &entry);
            self.shared.log.push(LogEntry::Id(milestone, entry.into()));
        }
    }

    fn read_notices(&mut self) {
        let notices = std::iter::from_fn(|| self.nodes[0].take_notice(&mut self.shared));
        if notices
            .take(NOTICES_AT_ONCE)
            .filter(|notice| matches!(notice, Notice::Interface))
            .count()
            > 0
        {
            self.follow_machine();
        }
        self.busy.entry(1).or_default();
    }

    /// Gives the first device the machine's addresses and the state of its link, as they are now.
    fn follow_machine(&mut self) {
        if let Some(has_link) = self.nodes[0].follow_machine(&mut self.shared.net) {
            self.has_link = has_link;
        }
        self.update_device(Site { host: 1, device: 0 });
    }

    /// Begins to end every wire's connections, whose peers get up to `limit` to acknowledge that.
    pub(crate) fn begin_shutdown(&mut self, limit: Duration) {
        let limit = limit.div_f64(self.shared.clock.scale);
        for port in self.nodes[0].machine.ports.values_mut() {
            port.begin_shutdown(limit);
        }
        self.busy.entry(1).or_default();
    }

    pub(crate) fn is_shut_down(&self) -> bool {
        self.nodes
            .iter()
            .flat_map(|node| node.machine.ports.values())
            .all(|port| port.is_shut_down())
    }
}
