//! Finding out, from the start of a capture, whether it has both ends' packets, and how far the two
//! clocks are apart.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Read;
use std::ops::RangeInclusive;
use std::time::Duration;

use rdma_cep::mad::Req;

use super::copies::identity;
use crate::capture::{self, Address, Content, Item};

/// A time or a difference of two, in nanoseconds.
pub(super) type Nanos = i128;
/// A packet's source and destination.
pub(super) type Way = [Address; 2];

/// How much a packet's time on the way may vary.
pub(super) const JITTER: Nanos = 10_000_000;
const MAX_PACKETS: usize = 4096;
const MAX_SIGHTINGS: usize = 8;
/// Repeats can double a request and its answer, but hardly a third kind of packet at the same distance.
const CONVINCING_KINDS: usize = 3;

/// A negative time becomes zero.
pub(super) fn duration(time: Nanos) -> Duration {
    Duration::from_nanos(time.clamp(0, u64::MAX.into()) as u64)
}

struct Packet {
    way: Way,
    /// Its attribute ID, or its opcode.
    kind: u16,
    times: Vec<Nanos>,
}

/// The first packets of one file.
#[derive(Default)]
pub(super) struct Sample {
    /// The CM's messages, and the data. Each is by its identity.
    packets: [BTreeMap<u64, Packet>; 2],
    /// The intervals at which REQs say that messages are repeated.
    intervals: BTreeSet<Nanos>,
    pub(super) span: Option<RangeInclusive<Nanos>>,
}

/// A distance at which some packets of one way are seen again.
struct Echo {
    distance: Nanos,
    packets: usize,
    kinds: BTreeSet<u16>,
}

impl Sample {
    /// `start` may end anywhere.
    pub(super) fn of(start: impl Read, limit: u64, udp_port: u16) -> Self {
        let mut sample = Self::default();
        let _ = capture::read(start, udp_port, &mut |item| {
            sample.take(&item);
            // A compressed start can hold any number of frames.
            if item.number < limit { Ok(()) } else { Err(std::io::ErrorKind::Interrupted.into()) }
        });
        sample
    }

    fn take(&mut self, item: &Item<'_>) {
        let Some((time, packet)) = item.time.map(|it| it.as_nanos() as Nanos).zip(identity(item))
        else {
            return;
        };
        let (first, last) = self.span.take().map_or((time, time), RangeInclusive::into_inner);
        self.span = Some(first.min(time)..=last.max(time));
        let (table, kind) = match &item.content {
            Content::Message(seen) => {
                let interval =
                    seen.mad.get::<Req>().map(|req| req.remote_response_timeout().duration());
                self.intervals.extend(interval.map(|it| it.as_nanos() as Nanos));
                (&mut self.packets[0], seen.mad.kind() as u16)
            }
            Content::Data(data) => (&mut self.packets[1], data.bytes[0].into()),
            _ => return,
        };
        if table.len() < MAX_PACKETS || table.contains_key(&packet) {
            let way = [item.source, item.destination];
            let times =
                &mut table.entry(packet).or_insert(Packet { way, kind, times: Vec::new() }).times;
            times.extend((times.len() < MAX_SIGHTINGS).then_some(time));
        }
    }

    /// If this file alone has each packet twice: how far apart the two are, for each way.
    pub(super) fn doubling(&self) -> Option<HashMap<Way, Nanos>> {
        let packets = self.packets.iter().find(|it| !it.is_empty())?;
        let echoes = echoes(packets.values().map(|packet| {
            let times = &packet.times;
            let later = |(index, first): (usize, &Nanos)| {
                let first = *first;
                times[index + 1..].iter().map(move |it: &Nanos| (it - first).abs())
            };
            (packet, times.iter().enumerate().flat_map(later).collect())
        }));
        let is_interval = |echo: &Echo| {
            self.intervals.iter().any(|it| (it * 4 / 5..it * 13 / 10).contains(&echo.distance))
        };
        let is_common =
            5 * echoes.values().map(|it| it.packets).sum::<usize>() >= 3 * packets.len();
        (is_convincing(&echoes) && is_common && !echoes.values().all(is_interval))
            .then(|| echoes.into_iter().map(|(way, echo)| (way, echo.distance)).collect())
    }

    /// If `other` has the same packets as this: how far its clock is ahead.
    pub(super) fn lead_of(&self, other: &Self) -> Option<Nanos> {
        let shared = self.packets.iter().zip(&other.packets).flat_map(|(ours, theirs)| {
            ours.iter().filter_map(|(identity, packet)| Some((packet, theirs.get(identity)?)))
        });
        let echoes = echoes(shared.map(|(ours, theirs)| {
            (
                ours,
                ours.times
                    .iter()
                    .flat_map(|own| theirs.times.iter().map(move |it| it - own))
                    .collect(),
            )
        }));
        let (ours, theirs) = (self.span.as_ref()?, other.span.as_ref()?);
        // The parts of a ring buffer follow each other, and share only what was repeated.
        let overlap =
            ours.start() <= &(theirs.end() + JITTER) && theirs.start() <= &(ours.end() + JITTER);
        // A packet's time on the way adds in one direction, and takes away in the other.
        let sum: Nanos = echoes.values().map(|echo| echo.distance).sum();
        sum.checked_div(echoes.len() as Nanos).filter(|_| overlap || is_convincing(&echoes))
    }
}

fn is_convincing(echoes: &HashMap<Way, Echo>) -> bool {
    let kinds: BTreeSet<_> = echoes.values().flat_map(|echo| &echo.kinds).collect();
    kinds.len() >= CONVINCING_KINDS
        && echoes.keys().any(|&[from, to]| echoes.contains_key(&[to, from]))
}

/// For each way, the distance that most of its packets have among theirs. Of equals, the shortest wins.
fn echoes<'a>(packets: impl Iterator<Item = (&'a Packet, Vec<Nanos>)>) -> HashMap<Way, Echo> {
    let mut votes: HashMap<Way, Vec<(Nanos, usize, u16)>> = HashMap::new();
    for (index, (packet, distances)) in packets.enumerate() {
        votes
            .entry(packet.way)
            .or_default()
            .extend(distances.into_iter().map(|it| (it, index, packet.kind)));
    }
    let best = |(way, mut votes): (Way, Vec<(Nanos, usize, u16)>)| {
        votes.sort_unstable();
        let echo = |group: &[(Nanos, usize, u16)]| Echo {
            distance: group[group.len() / 2].0,
            packets: group.iter().map(|vote| vote.1).collect::<BTreeSet<_>>().len(),
            kinds: group.iter().map(|vote| vote.2).collect(),
        };
        let groups =
            votes.chunk_by(|a, b| b.0 - a.0 < JITTER / 10).map(|group| (echo(group), group.len()));
        Some((
            way,
            groups.max_by_key(|(echo, votes)| (echo.packets, *votes, -echo.distance.abs()))?.0,
        ))
    };
    votes.into_iter().filter_map(best).collect()
}
