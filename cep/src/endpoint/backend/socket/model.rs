//! An exhaustive model check of the socket CM's real transitions.
//!
//! Two links are joined by TCP, which delivers in order and then tells of the close. The connect
//! may fail, either socket may be reset, the timers may fire and the applications may make any
//! call, at any time. They are a connection, or a look-up.

use std::collections::VecDeque;
use std::vec;
use std::vec::Vec;

use rdma_mad::{RejectReason, SidrStatus};
use stateright::{Checker, Model, Property};

use super::machine::{Hangup, Input, Machine, Outgoing, Phase, Step};
use crate::connection::machine::calls::Call;
use crate::{EventKind, Outcome};

const ACTIVE: usize = 0;
const PASSIVE: usize = 1;

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
struct End {
    /// The passive side has none until TCP is connected.
    machine: Option<Machine>,
    /// What the other end has written, and this one has yet to read.
    unread: VecDeque<Outgoing>,
    events: Vec<EventKind>,
    /// It raised an event while the application had no cid for it.
    babbled: bool,
    /// A message came that its phase has no place for.
    surprised: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct World {
    is_lookup: bool,
    ends: [End; 2],
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Action {
    Call(Call),
    /// Reads the next message. If that is a REQ, this says whether a listener takes it.
    Read(bool),
    Socket(Input),
}

/// Breaks a rule on purpose: it may change the step that an action gave in a phase.
type Sabotage = fn(Phase, Action, &mut Step);

struct Protocol(Sabotage);

fn is_closed(end: &End) -> bool {
    end.machine.is_none_or(|machine| machine.phase() == Phase::Closed)
}

fn finals(end: &End) -> usize {
    end.events.iter().filter(|event| matches!(event, EventKind::Ended(_))).count()
}

impl Protocol {
    fn act(&self, world: &World, side: usize, action: Action) -> Option<World> {
        let mut next = world.clone();
        let end = &mut next.ends[side];
        let machine = end.machine.as_mut()?;
        let phase = machine.phase();
        let mut step = match action {
            Action::Call(call) => machine.is_held().then(|| machine.call(call).ok())??,
            Action::Socket(input) => machine.receive(input),
            Action::Read(wanted) => {
                let message = end.unread.pop_front();
                let step = machine.receive(match message {
                    Some(Outgoing::Req) if wanted => Input::Req { is_lookup: world.is_lookup },
                    Some(Outgoing::Req) => Input::UnwantedReq,
                    Some(Outgoing::Rep) => Input::Rep,
                    Some(Outgoing::Rej(refuser)) => Input::Rej(refuser),
                    Some(Outgoing::Rtu) => Input::Rtu,
                    Some(Outgoing::Dreq | Outgoing::Drep) => Input::Hangup(Hangup::Orderly),
                    None => is_closed(&world.ends[1 - side])
                        .then_some(Input::Hangup(Hangup::Orderly))?,
                });
                end.surprised |=
                    message.is_some() && step.event == Some(EventKind::Ended(Outcome::Broken));
                step
            }
        };
        self.0(phase, action, &mut step);
        end.babbled |= step.event.is_some() && !machine.is_held();
        end.events.extend(step.event);
        next.ends[1 - side].unread.extend(step.send);
        if action == Action::Socket(Input::Connected) {
            next.ends[PASSIVE].machine = Some(Machine::INCOMING);
        }
        Some(next)
    }

    /// Whether an end awaits a message that is not on its way, from a peer that owes it none.
    fn is_waiting_in_vain(world: &World, side: usize) -> bool {
        let [end, other] = [side, 1 - side].map(|side| &world.ends[side]);
        let awaits = |end: &End| end.machine.is_some_and(|machine| machine.awaits_peer());
        let is_up =
            |end: &End| end.machine.is_some_and(|machine| machine.phase() == Phase::Established);
        awaits(end)
            && (awaits(other) || is_up(other))
            && end.unread.is_empty()
            && other.unread.is_empty()
    }
}

impl Model for Protocol {
    type State = World;
    type Action = (usize, Action);

    fn init_states(&self) -> Vec<World> {
        let connecting = |is_lookup| {
            let active = End { machine: Some(Machine::outgoing(is_lookup)), ..End::default() };
            World { is_lookup, ends: [active, End::default()] }
        };
        vec![connecting(false), connecting(true)]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Self::Action>) {
        use Call::*;
        let calls = [
            Accept,
            Confirm,
            Reject(RejectReason::CONSUMER),
            Reject(RejectReason::UNSUPPORTED),
            Answer(SidrStatus::SUCCESS),
            Answer(SidrStatus::REJECTED),
            NotifyEstablished,
            Disconnect,
            Close,
            Destroy,
        ];
        for (side, machine) in
            [ACTIVE, PASSIVE].into_iter().filter_map(|side| Some((side, world.ends[side].machine?)))
        {
            let mut own = Vec::from(calls.map(Action::Call));
            let hangups = [Hangup::Reset, Hangup::Failed].map(Input::Hangup).map(Action::Socket);
            match machine.phase() {
                Phase::Closed => {}
                Phase::Connecting => {
                    own.extend(
                        [Input::Connected, Input::Hangup(Hangup::Refused)].map(Action::Socket),
                    );
                    own.extend(hangups);
                }
                _ => own.extend(
                    [Action::Read(true), Action::Read(false), Action::Socket(Input::Garbage)]
                        .into_iter()
                        .chain(hangups),
                ),
            }
            own.extend(
                machine
                    .awaits_peer()
                    .then_some(Action::Socket(Input::Timeout(Outcome::Unreachable))),
            );
            actions.extend(own.into_iter().map(|action| (side, action)));
        }
    }

    fn next_state(&self, world: &World, (side, action): Self::Action) -> Option<World> {
        self.act(world, side, action)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        type P = Property<Protocol>;
        fn has(end: &End, event: EventKind) -> bool {
            end.events.contains(&event)
        }
        vec![
            P::always("exactly one final event, which is the last", |_, world| {
                world.ends.iter().all(|end| {
                    let is_owed =
                        is_closed(end) && end.machine.is_some_and(|machine| machine.is_held());
                    let ends_last = matches!(end.events.last(), Some(EventKind::Ended(_)));
                    finals(end) == usize::from(ends_last) && (ends_last || !is_owed)
                })
            }),
            P::always("no event comes without a cid", |_, world| {
                world.ends.iter().all(|end| !end.babbled)
            }),
            P::always("each message has its place", |_, world| {
                world.ends.iter().all(|end| !end.surprised)
            }),
            P::always("the passive side is up only after the active one", |_, world| {
                !has(&world.ends[PASSIVE], EventKind::Established)
                    || has(&world.ends[ACTIVE], EventKind::Established)
            }),
            P::always("no side waits for what will not be sent", |_, world| {
                ![ACTIVE, PASSIVE].into_iter().any(|side| Protocol::is_waiting_in_vain(world, side))
            }),
            P::always("what is destroyed closes, or has a timer", |_, world| {
                let machines = world.ends.iter().filter_map(|end| end.machine);
                machines
                    .filter(|machine| !machine.is_held())
                    .all(|machine| machine.phase() == Phase::Closed || machine.awaits_peer())
            }),
            P::sometimes("both sides connect and close", |_, world| {
                let closed = EventKind::Ended(Outcome::Disconnected);
                world.ends.iter().all(|end| has(end, EventKind::Established) && has(end, closed))
            }),
            P::sometimes("a look-up is resolved", |_, world| {
                world
                    .ends
                    .iter()
                    .all(|end| is_closed(end) && has(end, EventKind::Ended(Outcome::Resolved)))
            }),
        ]
    }
}

#[test]
fn no_invariant_breaks() {
    let checker = Protocol(|_, _, _| {}).checker().spawn_dfs().join();
    checker.assert_properties();
    std::println!("{} states", checker.unique_state_count());
}

#[test]
fn a_rule_that_is_broken_on_purpose_is_caught() {
    let faults: [(&str, Sabotage); 4] = [
        ("exactly one final event, which is the last", |phase, action, step| {
            if (phase, action) == (Phase::RepSent, Action::Read(true)) {
                step.event = step.event.or(Some(EventKind::Ended(Outcome::Resolved)));
            }
        }),
        ("no event comes without a cid", |phase, _, step| {
            if phase == Phase::Silent {
                step.event = step.event.or(Some(EventKind::Request));
            }
        }),
        ("each message has its place", |_, action, step| {
            if action == Action::Call(Call::Accept) {
                step.send = Some(Outgoing::Rtu);
            }
        }),
        ("no side waits for what will not be sent", |_, action, step| {
            if action == Action::Call(Call::Confirm) {
                step.send = None;
            }
        }),
    ];
    for (property, sabotage) in faults {
        let checker = Protocol(sabotage).checker().spawn_bfs().join();
        assert!(checker.discovery(property).is_some(), "{property}");
    }
}
